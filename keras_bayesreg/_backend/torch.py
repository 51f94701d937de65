"""The PyTorch implementation of `interface.Backend`."""

import contextlib
import contextvars
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from keras_bayesreg._types import Nest, Tensor

SUPPORTS_FUSED_STEPS = False
NEEDS_GRADIENT_CHECKS = True
MISSING_GRADIENT_ERRORS: tuple[type[Exception], ...] = (RuntimeError,)
SHAPE_ERRORS: tuple[type[Exception], ...] = ()
SUPPORTS_XLA_LOOP_HESSIANS = True

_CHUNK_ELEMENTS = 2**18
_lock, _attention_stack = threading.Lock(), contextlib.ExitStack()
_context = contextvars.Context()  # PyTorch resets the switch only in the context that set it.
_active_calls: list[None] = []

use_portable_gradients = contextlib.nullcontext


def vjp(fn: Callable, xs: list[Tensor]) -> tuple[list[Tensor], Callable]:
    return vjp_with_aux(lambda xs: (fn(xs), None), xs)[:2]


def vjp_with_aux(fn: Callable, xs: list[Tensor]) -> tuple[list[Tensor], Callable, Nest]:
    xs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in xs]
    # Fused attention has no second derivative, and fused layer normalization a wrong third one.
    with torch.enable_grad(), _use_unfused_attention(), _UnfusedLayerNorm():
        ys, aux = fn(xs)

    def vjp_fn(cotangents: list[Tensor]) -> list[Tensor]:
        pairs = zip(ys, cotangents, strict=True)
        differentiable = [(y, cotangent) for y, cotangent in pairs if y.requires_grad]
        if not differentiable:
            return [torch.zeros_like(x) for x in xs]
        outputs, output_gradients = zip(*differentiable, strict=True)
        options = {"create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        return list(
            torch.autograd.grad(outputs, xs, output_gradients, retain_graph=True, **options)
        )

    return ys, vjp_fn, aux


def optimize_vjp(vjp_fn: Callable, cotangents: list[Tensor]) -> Callable:
    return vjp_fn


def adapt_dataset(dataset: keras.utils.PyDataset, sample_batches: list[Nest]) -> Any:
    return dataset


def compute_gradients(fn: Callable, variables: list[keras.Variable]) -> list[Tensor]:
    with torch.enable_grad():
        total = fn()
    values = [variable.value for variable in variables]
    return list(torch.autograd.grad(total, values, materialize_grads=True))


def disable_autograph(fn: Callable) -> Callable:
    return fn


def get_execution_mode(jit_compile: bool) -> str:
    return "eager"  # See `run_train_step`.


def compile_for_mode(fn: Callable, mode: str) -> Callable:
    return fn


@contextlib.contextmanager
def _use_unfused_attention() -> Iterator[None]:
    """The setting is process-wide: the first thread to enter sets it, and the last resets it."""
    with _lock:
        _active_calls.append(None)
        if len(_active_calls) == 1:
            _context.run(_attention_stack.enter_context, sdpa_kernel(SDPBackend.MATH))
    try:
        yield
    finally:
        with _lock:
            _active_calls.pop()
            if not _active_calls:
                _context.run(_attention_stack.close)


class _UnfusedLayerNorm(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, fn: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_layer_norm if fn is torch.nn.functional.layer_norm else fn)(*args, **kwargs or {})


def _layer_norm(x: Tensor, shape: tuple, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    variance, mean = torch.var_mean(x, tuple(range(-len(shape), 0)), correction=0, keepdim=True)
    y = (x - mean) * torch.rsqrt(variance + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def jit_kernel(fn: Callable) -> Callable:
    return fn


def jit_batch_kernel(fn: Callable) -> Callable:
    # Nothing is fused, so on a CPU a large batch would spend its time on memory for temporaries.
    def run_in_chunks(x: Tensor, *others: Tensor) -> Tensor:
        if not x.is_cpu or x.numel() <= _CHUNK_ELEMENTS:
            return fn(x, *others)
        size = max(1, _CHUNK_ELEMENTS // math.prod(x.shape[1:]))
        return torch.cat(list(map(fn, *(batch.split(size) for batch in (x, *others)))))

    return run_in_chunks


def compile_inference(fn: Callable) -> Callable:
    return torch.no_grad()(fn)


def map_examples(fn: Callable, x: Nest, has_loops: bool) -> list[Tensor]:
    examples = zip(*keras.tree.flatten(x), strict=True)
    results = [fn(keras.tree.pack_sequence_as(x, example)) for example in examples]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


# Keras's own versions of these two spend most of their time on indices that are out of range.
def take(table: Tensor, indices: Tensor) -> Tensor:
    shape = (*indices.shape, *table.shape[1:])
    return (
        table.squeeze(tuple(range(1, table.ndim))).index_select(0, indices.ravel()).reshape(shape)
    )


def segment_sum(values: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    zeros = values.new_zeros(num_segments)  # Whole rows would be added one at a time.
    return torch.stack([zeros.index_add(0, segment_ids, column) for column in values.T], 1)


@torch.compiler.disable  # A compiled graph has no second derivative.
def run_train_step(model: keras.Model, objective_fn: Callable, data: Nest) -> dict[str, Any]:
    if torch.distributed.is_initialized():
        raise NotImplementedError(
            f"{type(model).__name__} does not average gradients over torch.distributed processes. "
            "Train on several devices with the TensorFlow or JAX backend."
        )
    loss, logs = objective_fn(data)
    weights = model.trainable_weights
    values = [weight.value for weight in weights]
    gradients = torch.autograd.grad(model.optimizer.scale_loss(loss), values, allow_unused=True)
    with torch.no_grad():
        model.optimizer.apply(list(gradients), weights)
    return logs


def guard_train_function(model: keras.Model, train_fn: Callable) -> Callable:
    return train_fn


def checkpoint_rng() -> Callable:
    # An unseeded Dropout draws from the generator of its device: the CPU, CUDA, Apple's or another.
    generators = {torch, torch.get_device_module(keras.ops.zeros(()).device)} - {torch.cpu}
    saved_states = {generator: generator.get_rng_state() for generator in generators}

    @contextlib.contextmanager
    def rewind_rng() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for generator, state in saved_states.items():
                undo.callback(generator.set_rng_state, generator.get_rng_state())
                generator.set_rng_state(state)
            yield

    return rewind_rng


def get_num_replicas() -> int:
    return 1


def is_tracing_dataset() -> bool:
    return False


def get_stream_id() -> int | None:
    # Each epoch's workers start from copies of the same state, but have their own seeds.
    worker = torch.utils.data.get_worker_info()
    return worker and worker.seed % 2**17


@dataclasses.dataclass
class MutableArray:
    value: np.ndarray

    def assign(self, value: np.ndarray) -> None:
        self.value = value

    def read(self, dtype: str) -> Tensor:
        return keras.ops.convert_to_tensor(self.value, dtype)
