"""Jacobian-vector products from reverse-mode autodiff and from finite differences.

Each `fn` maps a list of tensors to a list of tensors, with examples on the first axis.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, to_numpy, upcast_to_float32

type TensorFunction = Callable[[list[Tensor]], list[Tensor]]

_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def transpose_vjp(vjp_fn: TensorFunction, ys: list[Tensor]) -> TensorFunction:
    """Turn u ↦ Jᵀu into v ↦ Jv, for a function with the outputs `ys`.

    `vjp_fn` is linear in u, so its own VJP is J at any u. In a compiled step the pass at u = 0 is
    dead code, and only the product remains.
    """
    return backend.vjp(vjp_fn, [ops.zeros_like(y) for y in ys])[1]


def jvp(fn: TensorFunction, xs: list[Tensor], vs: list[Tensor]) -> list[Tensor]:
    ys, vjp_fn = backend.vjp(fn, xs)
    return transpose_vjp(vjp_fn, ys)(vs)


def get_machine_epsilon(dtypes: Sequence[str]) -> float:
    """Return the machine epsilon of the least precise float among `dtypes`."""
    return max(_EPSILONS.get(dtype, 0.0) for dtype in dtypes)


def compute_central_difference(
    fn: TensorFunction, xs: list[Tensor], vs: list[Tensor], step: float
) -> list[Tensor]:
    """Approximate Jv. Each example moves by `step` times its RMS, or less if it has an offset."""

    def compute_rms(tensors: list[Tensor]) -> Tensor:
        rows = [ops.reshape(upcast_to_float32(t), (ops.shape(t)[0], -1)) for t in tensors]
        rms = ops.sqrt(sum(ops.mean(ops.square(t), axis=1) for t in rows))
        return ops.stop_gradient(ops.where(rms > 0, rms, ops.ones_like(rms)))

    # Rounding error grows with the RMS of x, and truncation error depends on its stddev.
    rms = compute_rms(xs)
    stddev = compute_rms([x - ops.mean(x, tuple(range(1, len(x.shape))), True) for x in xs])
    h = step * rms * ops.clip(4 * stddev / rms, step, 1.0) ** 0.6 / compute_rms(vs)
    offsets = [cast_like(append_axes(h, len(v.shape)) * upcast_to_float32(v), v) for v in vs]
    forward = fn([x + offset for x, offset in zip(xs, offsets, strict=True)])
    backward = fn([x - offset for x, offset in zip(xs, offsets, strict=True)])
    return [
        _divide_difference(a, b, append_axes(2 * h, len(a.shape)))
        for a, b in zip(forward, backward, strict=True)
    ]


def compute_one_sided_differences(
    fn: TensorFunction, xs: list[Tensor], vs: list[Tensor], step: float
) -> tuple[list[Tensor], list[Tensor]]:
    """Return forward and backward differences for Jv. Kinks and rounding make them differ."""
    ys = fn(xs)

    def compute_difference(h: float) -> list[Tensor]:
        pairs = zip(xs, vs, strict=True)
        shifted_ys = fn([x + cast_like(h * upcast_to_float32(v), x) for x, v in pairs])
        return [_divide_difference(a, b, h) for a, b in zip(shifted_ys, ys, strict=True)]

    return compute_difference(step), compute_difference(-step)


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return ‖actual − expected‖ over the larger norm: 0 if both are zero, NaN if either is."""
    a, b = (np.concatenate([to_numpy(t).ravel() for t in side]) for side in (actual, expected))
    scale = np.maximum(np.linalg.norm(a), np.linalg.norm(b))
    return 0.0 if scale == 0 else float(np.linalg.norm(a - b) / scale)


def run_eagerly[T](fn: Callable[[], T]) -> T:
    """Run `fn` eagerly even during tracing, in a new thread: traces and tapes are thread-local."""
    policy = keras.config.dtype_policy()  # Thread-local too, and read by layers that `fn` builds.
    with ThreadPoolExecutor(1, "", keras.config.set_dtype_policy, (policy,)) as executor:
        return executor.submit(fn).result()


def _divide_difference(a: Tensor, b: Tensor, h: Tensor) -> Tensor:
    """Return (a − b) / h, computed in at least float32, with the dtype of `a`."""
    difference = upcast_to_float32(a) - upcast_to_float32(b)
    return cast_like(difference / cast_like(h, difference), a)
