"""Classifying what a call without weights does to channels, by running it on random tensors."""

import enum
import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.autodiff import compute_relative_error
from keras_bayesreg._utils.tensor_ops import cast_like, is_float
from keras_bayesreg.compression.pruning.graph import CALL_ERRORS, Node

_TOLERANCE = 2e-3  # Above the rounding error of float16.


class ChannelMap(enum.Enum):
    CHANNELWISE = "applies the same function to each channel"
    CONCATENATE = "joins the channels of its inputs"
    FLATTEN = "lists the channels of one position after another"

    def map_channels(self, inputs: list[np.ndarray], num_channels: int) -> list[np.ndarray]:
        """Map a value for each input channel to the output's channels: one array for each term."""
        if self is ChannelMap.CONCATENATE:
            return [np.concatenate(inputs)]
        broadcast: Callable = np.tile if self is ChannelMap.FLATTEN else np.repeat
        return [broadcast(values, num_channels // len(values)) for values in inputs]


def infer_channel_map(node: Node, inputs: list[Tensor]) -> ChannelMap | None:
    """Return what `node` does to the last axis of tensors like `inputs`, or None if unknown."""
    if keras.tree.is_nested(node.result) or not inputs:
        return None
    if not all(is_float(x) and len(x.shape) > 1 for x in inputs):
        return None
    keeps_width = node.result.shape[-1] == max(x.shape[-1] for x in inputs)
    if type(node.operation) is layers.Reshape and keeps_width:
        return ChannelMap.CHANNELWISE
    rng = np.random.default_rng(0)
    xs = [cast_like(3 * rng.standard_normal(x.shape, "float32"), x) for x in inputs]
    subsets = list(map(_permute_subset, xs))
    if keeps_width and _are_equal(lambda: (node(subsets), _permute_subset(node(xs)))):
        return ChannelMap.CHANNELWISE if _infers_output_width(node, subsets) else None
    if len(xs) > 1 and _are_equal(lambda: (node(subsets), ops.concatenate(subsets, -1))):
        return ChannelMap.CONCATENATE
    if len(xs[0].shape) > 2 and _are_equal(
        lambda: (node(xs), ops.reshape(xs[0], (len(xs[0]), -1)))
    ):
        return ChannelMap.FLATTEN
    return None


def resize_operation(node: Node, channel_map: ChannelMap, inputs: list[Tensor]) -> keras.Operation:
    """Return the operation of `node`, rebuilt for `inputs` if its config holds a channel count."""
    layer, num_channels = node.operation, max(x.shape[-1] for x in inputs)
    if channel_map is ChannelMap.FLATTEN:
        return layers.Flatten("channels_last", name=layer.name, dtype=inputs[0].dtype)
    if type(layer) is layers.Reshape:
        shape = (*layer.target_shape[:-1], num_channels)
        return layers.Reshape(shape, name=layer.name, dtype=layer.dtype_policy)
    if type(layer) is layers.Lambda:
        if channel_map is ChannelMap.CONCATENATE:
            num_channels = sum(x.shape[-1] for x in inputs)
        shape = (*node.result.shape[1:-1], num_channels)
        options = {"name": layer.name, "dtype": layer.dtype_policy}
        return layers.Lambda(layer.function, shape, layer.mask, layer.arguments, **options)
    if type(layer) is layers.Dropout and layer.noise_shape and layer.noise_shape[-1] != 1:
        noise_shape = (*layer.noise_shape[:-1], None)
        return layers.Dropout.from_config({**layer.get_config(), "noise_shape": noise_shape})
    return layer


def find_size_dependent_channels(node: Node, inputs: list[Tensor], y: Tensor) -> np.ndarray:
    """Return which channels of `y` change when the open axes of `inputs` are twice as long.

    A constant channel that is summed over a variable length is an example.
    """
    repeats = [[1] + [1 if size else 2 for size in x.shape[1:]] for x in node.inputs]
    if max(map(max, repeats)) == 1:
        return np.zeros(y.shape[-1], bool)
    longer = _call_or_none(lambda: node(list(map(ops.tile, inputs, repeats))))
    if longer is None:
        return np.ones(y.shape[-1], bool)
    first, second = (ops.convert_to_numpy(t).reshape(-1, t.shape[-1])[0] for t in (y, longer))
    return ~np.isclose(first, second, rtol=_TOLERANCE, atol=0)


@functools.lru_cache(32)
def is_elementwise(activation: Callable) -> bool:
    x = ops.array(3 * np.random.default_rng(0).normal(size=(2, 6)), "float32")
    return _are_equal(lambda: (activation(_permute_subset(x)), _permute_subset(activation(x))))


def _infers_output_width(node: Node, inputs: list[Tensor]) -> bool:
    """Return False for a custom layer whose `compute_output_shape` holds a fixed channel count."""
    if type(node.operation).__module__.startswith("keras."):
        return True
    specs = [
        keras.KerasTensor(tuple(x.shape), spec.dtype)
        for x, spec in zip(inputs, node.inputs, strict=True)
    ]
    y = _call_or_none(lambda: node(specs))
    return y is not None and y.shape[-1] == max(x.shape[-1] for x in inputs)


def _permute_subset(x: Tensor) -> Tensor:
    """Drop the first channel and reverse the others. A single channel stays, to be broadcast."""
    return x if x.shape[-1] == 1 else ops.flip(x[..., 1:], -1)


def _are_equal(compute_pair: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    if (pair := _call_or_none(compute_pair)) is None:
        return False
    a, b = pair
    return tuple(a.shape) == tuple(b.shape) and compute_relative_error([a], [b]) < _TOLERANCE


def _call_or_none[T](fn: Callable[[], T]) -> T | None:
    try:
        return fn()
    except CALL_ERRORS:
        return None
