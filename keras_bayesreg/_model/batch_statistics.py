"""Freezing a `BatchNormalization` layer at the statistics of one batch."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model import hooks
from keras_bayesreg._model.check_cache import run_cached_check
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.autodiff import compute_relative_error
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, upcast_to_float32

_TOLERANCE = 0.02  # Above the rounding error of bfloat16.


def freeze_statistics(layer: keras.Layer, call: Callable, batch: Tensor, kwargs: dict) -> Callable:
    """Return a `fn(call, inputs)` that normalizes `inputs` with the statistics of `batch`."""
    if not kwargs.get("training"):
        return lambda call, inputs: call(inputs, training=False)
    ndim = len(batch.shape)
    if run_cached_check(layer, ("momentum", ndim), lambda: _can_freeze_by_momentum(layer, ndim)):
        return _freeze_by_momentum(layer, call, batch, kwargs)
    return _freeze_by_affine_fit(layer, call, batch, kwargs)


def _freeze_by_momentum(
    layer: keras.Layer, call: Callable, batch: Tensor, kwargs: dict
) -> Callable:
    """Run with a momentum of 0, which sets the moving statistics to those of `batch`."""
    with make_stateless_scope(layer), hooks.override_attributes([(layer, "momentum", 0.0)]):
        call(batch, **kwargs)
        statistics = [(v, v.value) for v in (layer.moving_mean, layer.moving_variance)]

    def normalize_inputs(call: Callable, inputs: Tensor) -> Tensor:
        with make_stateless_scope(layer, statistics):
            return call(inputs, training=False)

    return normalize_inputs


def _freeze_by_affine_fit(
    layer: keras.Layer, call: Callable, batch: Tensor, kwargs: dict
) -> Callable:
    """Fit each channel's affine map to two appended examples, μ ± σ, which preserve μ and σ."""
    x, mask = upcast_to_float32(batch), kwargs.get("mask")
    weights = ops.ones_like(x) * (1.0 if mask is None else cast_like(mask, x)[..., None])
    axes = tuple(axis for axis in range(len(x.shape)) if axis != layer.axis % len(x.shape))

    def compute_mean(values: Tensor) -> Tensor:
        return ops.sum(weights * values, axes, True) / ops.sum(weights, axes, True)

    mean = compute_mean(x)
    stddev = ops.sqrt(compute_mean(ops.square(x - mean)) + layer.epsilon / 1000)
    points = [ops.zeros_like(x[:1]) + mean + sign * stddev for sign in (1, -1)]
    if mask is not None:
        mask = ops.concatenate([mask, *[ops.ones_like(mask[:1])] * 2])
    with make_stateless_scope(layer):
        y = upcast_to_float32(call(ops.concatenate([x, *points]), training=True, mask=mask))
    offset, gain = (y[-2:-1] + y[-1:]) / 2, (y[-2:-1] - y[-1:]) / (2 * stddev)
    return lambda _, inputs: cast_like(offset + gain * (upcast_to_float32(inputs) - mean), inputs)


def _can_freeze_by_momentum(layer: keras.Layer, ndim: int) -> bool:
    """Test `_freeze_by_momentum` on random data. It fails for renormalization and subclasses."""
    rng, axis = np.random.default_rng(0), layer.axis % ndim
    num_channels = layer.moving_mean.shape[0]
    x = append_axes(ops.array(rng.normal(2, 3, (4, num_channels)), layer.compute_dtype), ndim)
    x = ops.moveaxis(x, 1, axis) if axis else x
    state = [(v, cast_like(rng.uniform(0.5, 1.5, v.shape), v)) for v in layer.variables]
    call = hooks.resolve_attribute(layer, "call")
    with keras.StatelessScope(state):  # JAX empties the variables during `fit`.
        actual = _freeze_by_momentum(layer, call, x, {"training": True})(call, x)
        return compute_relative_error([actual], [call(x, training=True)]) < _TOLERANCE
