"""The JAX implementation of `interface.Backend`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from keras_bayesreg._types import Nest, Tensor

SUPPORTS_FUSED_STEPS = True
NEEDS_GRADIENT_CHECKS = False
MISSING_GRADIENT_ERRORS: tuple[type[Exception], ...] = ()
SHAPE_ERRORS: tuple[type[Exception], ...] = ()
SUPPORTS_XLA_LOOP_HESSIANS = True

jit_kernel = jit_batch_kernel = compile_inference = jax.jit
take = functools.partial(keras.ops.take, axis=0)
segment_sum = keras.ops.segment_sum
use_portable_gradients = contextlib.nullcontext


def vjp(fn: Callable, xs: list[Tensor]) -> tuple[list[Tensor], Callable]:
    ys, vjp_fn = jax.vjp(fn, xs)
    return ys, lambda cotangents: vjp_fn(cotangents)[0]


def vjp_with_aux(fn: Callable, xs: list[Tensor]) -> tuple[list[Tensor], Callable, Nest]:
    ys, vjp_fn, aux = jax.vjp(fn, xs, has_aux=True)
    return ys, lambda cotangents: vjp_fn(cotangents)[0], aux


def optimize_vjp(vjp_fn: Callable, cotangents: list[Tensor]) -> Callable:
    return vjp_fn


def adapt_dataset(dataset: keras.utils.PyDataset, sample_batches: list[Nest]) -> Any:
    return dataset


def compute_gradients(fn: Callable, variables: list[keras.Variable]) -> list[Tensor]:
    def compute_total(values: list[Tensor]) -> Tensor:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return fn()

    return jax.grad(compute_total)([variable.value for variable in variables])


def disable_autograph(fn: Callable) -> Callable:
    return fn


def get_execution_mode(jit_compile: bool) -> str:
    return "xla" if jit_compile else "eager"


def compile_for_mode(fn: Callable, mode: str) -> Callable:
    return jax.jit(fn) if mode == "xla" else fn


def map_examples(fn: Callable, x: Nest, has_loops: bool) -> list[Tensor]:
    return jax.vmap(fn)(x)


def run_train_step(
    model: keras.Model, objective_fn: Callable, state: tuple, data: Nest
) -> tuple[dict[str, Any], tuple]:
    weights, non_trainable, slots, metrics = state
    groups = _list_state_variables(model)

    def compute_scaled_loss(weights: list[Tensor]) -> tuple[Tensor, tuple]:
        values = [*weights, *non_trainable, *slots, *metrics]
        mapping = zip((variable for group in groups for variable in group), values, strict=True)
        with keras.StatelessScope(list(mapping), collect_losses=True) as scope:
            loss, logs = objective_fn(data)
            loss = model.optimizer.scale_loss(loss)
        return loss, (logs, *([scope.get_current_value(v) for v in groups[i]] for i in (1, 3)))

    gradients, (logs, non_trainable, metrics) = jax.grad(compute_scaled_loss, has_aux=True)(weights)
    weights, slots = model.optimizer.stateless_apply(slots, gradients, weights)
    return logs, (weights, non_trainable, slots, metrics)


def guard_train_function(model: keras.Model, train_fn: Callable) -> Callable:
    # `fit` empties the variables before a step, and does not refill them if the first one raises.
    def run_guarded(state: tuple, iterator: Any) -> Any:
        try:
            return train_fn(state, iterator)
        except ValueError:
            for variables, values in zip(_list_state_variables(model), state, strict=True):
                for variable, value in zip(variables, values, strict=False):
                    if not value.is_deleted():  # A step that has run has donated its buffers.
                        variable.assign(value)
            raise

    return run_guarded


def _list_state_variables(model: keras.Model) -> list[list[keras.Variable]]:
    weights = [model.trainable_variables, model.non_trainable_variables]
    return [*weights, model.optimizer.variables, model.metrics_variables]


def checkpoint_rng() -> Callable:
    return contextlib.nullcontext


def get_num_replicas() -> int:
    return 1  # One program sees the whole batch, however many devices hold it.


def is_tracing_dataset() -> bool:
    return False


def get_stream_id() -> None:
    return None


@dataclasses.dataclass
class MutableArray:
    # A compiled step holds only the model's variables; any other array is a constant in it.
    value: np.ndarray

    def assign(self, value: np.ndarray) -> None:
        self.value = value

    def read(self, dtype: str) -> Tensor:
        spec = jax.ShapeDtypeStruct(self.value.shape, jax.dtypes.canonicalize_dtype(dtype))
        return jax.pure_callback(lambda: np.asarray(self.value, spec.dtype), spec)
