"""Derivatives in ξ by autodiff, for a transform that has no closed form for them.

Each `transform_fn` is s(x, ξ).
"""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model.placeholders import make_probe_batch
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.autodiff import compute_relative_error, jvp
from keras_bayesreg._utils.tensor_ops import cast_like, get_dtype, upcast_to_float32

_KINK_OFFSET = 1e-3  # The distance from ξ = 0 of the two one-sided derivatives.
_MAX_VALIDATED_PARAMETERS = 16


def make_unit_vectors(scales: Tensor, x: Tensor) -> list[Tensor]:
    """Return the K unit vectors of ξ for the batch `x`, each with shape (batch, K)."""
    ones, size = ops.ones((ops.shape(x)[0], 1), get_dtype(scales)), scales.shape[0]
    return [ones * cast_like(np.eye(1, size, j), scales) for j in range(size)]


def compute_tangent(transform_fn: Callable, x: Tensor, direction: Tensor, has_kink: bool) -> Tensor:
    """Return ∂s/∂ξ · direction at ξ = 0. At a kink, average the two one-sided derivatives."""
    offsets = (_KINK_OFFSET, -_KINK_OFFSET) if has_kink else (0.0,)
    derivatives = (_differentiate_at(transform_fn, x, h * direction, direction) for h in offsets)
    return sum(derivatives) / len(offsets)


def compute_drift(transform_fn: Callable, x: Tensor, scales: Tensor) -> Tensor:
    """Return Σ_j scales_j² ∂²s/∂ξ_j² at ξ = 0."""

    def differentiate_twice(v: Tensor) -> Tensor:
        return jvp(lambda xis: [_differentiate_at(transform_fn, x, xis[0], v)], [0 * v], [v])[0]

    return sum(differentiate_twice(unit * scales) for unit in make_unit_vectors(scales, x))


def validate_and_detect_kink(transform: keras.Layer, x: Tensor) -> bool:
    """Compare autodiff with finite differences, and return whether s has a kink at ξ = 0."""
    x, transform_fn = upcast_to_float32(make_probe_batch(x)), transform.apply_to
    name, stddevs = type(transform).__name__, ops.convert_to_numpy(transform.scales(x))
    zero = cast_like(np.zeros((len(x), len(stddevs))), x)
    unchanged = transform_fn(x, zero)
    if unchanged.shape != x.shape or not compute_relative_error([unchanged], [x]) < 1e-4:
        raise ValueError(f"`{name}.transform` must return x unchanged at xi = 0, and does not.")

    def matches_difference(v: Tensor, h: float) -> bool:
        difference = (transform_fn(x, h * v) - unchanged) / h
        derivative = _differentiate_at(transform_fn, x, h / 2 * v, v)
        error = compute_relative_error([derivative], [difference])
        return bool(ops.any(difference != 0)) and error < 0.02

    has_kink = False
    for j in np.unique(np.linspace(0, len(stddevs) - 1, _MAX_VALIDATED_PARAMETERS).astype(int)):
        v = zero + cast_like(np.eye(1, len(stddevs), j) * (stddevs[j] or 1.0), x)
        if not any(matches_difference(v, h) for h in (1e-2, 1e-1, 1e-3)):
            raise ValueError(
                f"The derivative of `{name}.transform` in xi[:, {j}] is lost or zero, so its "
                "penalty would be wrong. Rounding, integer casts, `stop_gradient` and TensorFlow's "
                "`affine_transform` do this. Use differentiable operations, or override `tangent`."
            )
        right, left = (_differentiate_at(transform_fn, x, s * _KINK_OFFSET * v, v) for s in (1, -1))
        has_kink |= compute_relative_error([right], [left]) > 0.05
    return has_kink


def _differentiate_at(transform_fn: Callable, x: Tensor, xi: Tensor, direction: Tensor) -> Tensor:
    return jvp(lambda xis: [transform_fn(x, xis[0])], [xi], [direction])[0]
