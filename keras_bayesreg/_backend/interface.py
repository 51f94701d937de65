"""What each backend module provides: autodiff, compilation and the training step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras

from keras_bayesreg._types import Nest, Tensor


class Backend(Protocol):
    """The functions and capability flags of a backend module.

    Attributes:
        SUPPORTS_FUSED_STEPS: Whether `steps_per_execution` makes training faster.
        SUPPORTS_XLA_LOOP_HESSIANS: Whether a compiled loop can be differentiated twice.
        NEEDS_GRADIENT_CHECKS: Whether higher-order derivatives can be missing or wrong.
        MISSING_GRADIENT_ERRORS: The exceptions for an operation with no registered gradient.
        SHAPE_ERRORS: Those, beyond Python's own, for an unsupported shape or index.
        MutableArray: The class of an array outside any model. Compiled steps `read(dtype)` the
            value that was last given to `assign`.
        run_train_step: `(model, objective_fn, *step_arguments)`. Differentiates
            `objective_fn(data) -> (loss, logs)` and applies the optimizer. `step_arguments` are
            those of the backend's `Model.train_step`.
    """

    SUPPORTS_FUSED_STEPS: bool
    SUPPORTS_XLA_LOOP_HESSIANS: bool
    NEEDS_GRADIENT_CHECKS: bool
    MISSING_GRADIENT_ERRORS: tuple[type[Exception], ...]
    SHAPE_ERRORS: tuple[type[Exception], ...]

    @property
    def MutableArray(self) -> Callable: ...

    @property
    def run_train_step(self) -> Callable: ...

    def vjp(self, fn: Callable, xs: list[Tensor], /) -> tuple[list[Tensor], Callable]:
        """Return `fn(xs)` and u ↦ Jᵀu. Both map lists of tensors, and are differentiable."""

    def vjp_with_aux(self, fn: Callable, xs: list[Tensor], /) -> tuple[list, Callable, Nest]:
        """Like `vjp`, for `fn(xs) -> (ys, aux)`. `aux` is returned without being differentiated."""

    def optimize_vjp(self, vjp_fn: Callable, cotangents: list[Tensor], /) -> Callable:
        """Return `vjp_fn` with dead code eliminated, for repeated calls on such `cotangents`."""

    def compute_gradients(self, fn: Callable, variables: list[keras.Variable], /) -> list[Tensor]:
        """Differentiate the scalar `fn()` with respect to `variables`, as `fit` does."""

    def use_portable_gradients(self) -> AbstractContextManager:
        """Return a context in which traced gradients use only forward-pass operations."""

    def get_execution_mode(self, jit_compile: bool, /) -> str:
        """Return `"eager"`, `"graph"` or `"xla"`: how the calling code will be executed."""

    def compile_for_mode(self, fn: Callable, mode: str, /) -> Callable:
        """Return `fn`, compiled for a `mode` from `get_execution_mode`."""

    def compile_inference(self, fn: Callable, /) -> Callable:
        """Compile `fn` as `predict` compiles a model."""

    def disable_autograph(self, fn: Callable, /) -> Callable:
        """Return `fn`, marked so that tracing does not rewrite its source."""

    def jit_kernel(self, fn: Callable, /) -> Callable:
        """Compile `fn` separately from its caller, so that its operations are fused."""

    def jit_batch_kernel(self, fn: Callable, /) -> Callable:
        """Like `jit_kernel`, for an `fn` that processes each example of a batch independently."""

    def map_examples(self, fn: Callable, x: Nest, /, has_loops: bool) -> list[Tensor]:
        """Apply `fn` to each example of the batch `x`, and stack the results."""

    def take(self, table: Tensor, indices: Tensor, /) -> Tensor:
        """Gather along the first axis of a vector or matrix, without bounds checks."""

    def segment_sum(self, values: Tensor, segment_ids: Tensor, num_segments: int, /) -> Tensor:
        """Sum the rows of a matrix by segment, without bounds checks."""

    def adapt_dataset(self, dataset: keras.utils.PyDataset, sample_batches: list[Nest], /) -> Any:
        """Convert `dataset` to what `fit` reads fastest. `sample_batches` show the open sizes."""

    def guard_train_function(self, model: keras.Model, train_fn: Callable, /) -> Callable:
        """Wrap `model.train_function`, so that an error during tracing preserves the variables."""

    def checkpoint_rng(self) -> Callable:
        """Return a factory of contexts that rewind the random state outside Keras's variables."""

    def get_num_replicas(self) -> int:
        """Return the number of replicas that run the training step."""

    def is_tracing_dataset(self) -> bool:
        """Return whether the caller is being traced as a function of a `tf.data.Dataset`."""

    def get_stream_id(self) -> Any:
        """Return an integer that distinguishes this replica or data worker, or None."""
