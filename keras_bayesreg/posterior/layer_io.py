"""Per-example weight Jacobians of common layers, from one batched backward pass.

A collector records a layer's input a, and the gradient g at its pre-activation s. Each example's
derivatives in the layer's weights are products of the two.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.layout import Layout
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32


class LayerIOCollector:
    """One layer with T positions. a is (batch, T, inputs), and g is (batch, C, T, units)."""

    layer_types: tuple[Any, ...]

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.weights = [w for w in traversal.get_own_weights(layer) if w.trainable]

    @classmethod
    def supports_layer(cls, layer: keras.Layer) -> bool:
        has_builtin_call = any(type(layer).call is t.call for t in cls.layer_types)
        return has_builtin_call and layer.built and not getattr(layer, "lora_enabled", False)

    @property
    def channel_axis(self) -> int:
        return Layout(getattr(self.layer, "data_format", "channels_last")).channel_axis

    def call_layer(self, call: Callable, perturb: Callable, inputs: Tensor, **kwargs: Any) -> Any:
        """Call the layer, with s replaced by `perturb(recorded_input, s)`."""
        activation = hooks.resolve_attribute(self.layer, "activation")
        override = self.layer, "activation", lambda s: activation(perturb(inputs, s))
        with hooks.override_attributes([override]):
            return call(inputs, **kwargs)

    def extract_inputs(self, recorded_input: Tensor) -> Tensor:
        """Return a."""
        return _flatten_positions(self._move_channels_last(recorded_input))

    def stack_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return g, given the gradient at s for each of the C outputs."""
        g = ops.reshape(ops.stack(gradients, axis=1), (-1, *gradients[0].shape[1:]))
        g = _flatten_positions(self._move_channels_last(g))
        return ops.reshape(g, (-1, len(gradients), *g.shape[1:]))

    def compute_jacobians(self, a: Tensor, g: Tensor) -> list[Tensor]:
        """Return the derivatives in each weight, with shape (batch, C, size)."""
        raise NotImplementedError

    def compute_gradients(self, a: Tensor, g: Tensor) -> list[Tensor]:
        """Return the Jacobians summed over the batch and the outputs, without forming them."""
        a, g = ops.reshape(a, (1, -1, *a.shape[2:])), ops.sum(g, axis=1)
        return [j[0, 0] for j in self.compute_jacobians(a, ops.reshape(g, (1, 1, -1, g.shape[-1])))]

    def _move_channels_last(self, tensor: Tensor) -> Tensor:
        tensor, axis = upcast_to_float32(tensor), self.channel_axis
        return tensor if axis == -1 else ops.moveaxis(tensor, axis, -1)


class LinearCollector(LayerIOCollector):
    """s = aW + b, at one position or at each patch of a convolution."""

    layer_types: tuple[Any, ...] = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)

    @classmethod
    def supports_layer(cls, layer: keras.Layer) -> bool:
        is_trainable = all(weight.trainable for weight in traversal.get_own_weights(layer))
        return super().supports_layer(layer) and getattr(layer, "groups", 1) == 1 and is_trainable

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The shape of W: (inputs, units)."""
        return math.prod(self.weights[0].shape[:-1]), self.weights[0].shape[-1]

    def extract_inputs(self, recorded_input: Tensor) -> Tensor:
        a = self._move_channels_last(recorded_input)
        for axis in range(len(getattr(self.layer, "kernel_size", ())), 0, -1):
            a = _extract_windows(a, self.layer, axis)
        return _flatten_positions(a)

    def compute_kernel_jacobian(self, a: Tensor, g: Tensor) -> Tensor:
        """Return ∂z/∂W, with shape (batch, C, inputs, units)."""
        return ops.matmul(ops.swapaxes(a, 1, 2)[:, None], g)

    def compute_jacobians(self, a: Tensor, g: Tensor) -> list[Tensor]:
        kernel = flatten_weight_axes(self.compute_kernel_jacobian(a, g))
        return [kernel, ops.sum(g, axis=2)][: len(self.weights)]


class DepthwiseCollector(LinearCollector):
    """A convolution that filters each channel separately."""

    layer_types = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)

    def compute_kernel_jacobian(self, a: Tensor, g: Tensor) -> Tensor:
        offsets = ops.split(a, math.prod(self.layer.kernel_size), axis=2)
        repeated = (ops.repeat(part, self.layer.depth_multiplier, axis=2) for part in offsets)
        return ops.stack([ops.sum(part[:, None] * g, axis=2) for part in repeated], axis=2)


class NormalizationCollector(LayerIOCollector):
    """s = γ a + β, where a is the normalized input."""

    layer_types = (layers.BatchNormalization, layers.LayerNormalization, layers.GroupNormalization)

    @classmethod
    def supports_layer(cls, layer: keras.Layer) -> bool:
        return super().supports_layer(layer) and np.size(layer.axis) == 1

    @property
    def channel_axis(self) -> int:
        return int(np.ravel(self.layer.axis)[0])

    def call_layer(self, call: Callable, perturb: Callable, inputs: Tensor, **kwargs: Any) -> Any:
        no_affine = {"scale": False, "center": False, "gamma": None, "beta": None}
        with hooks.override_attributes((self.layer, *item) for item in no_affine.items()):
            normalized = call(ops.stop_gradient(inputs), **kwargs)
        return perturb(normalized, call(inputs, **kwargs))

    def compute_jacobians(self, a: Tensor, g: Tensor) -> list[Tensor]:
        return [ops.sum(a[:, None] * g if w.name == "gamma" else g, axis=2) for w in self.weights]


class EmbeddingCollector(LayerIOCollector):
    """s = W[a], where a holds indices and has shape (batch, T)."""

    layer_types = (layers.Embedding,)

    def call_layer(self, call: Callable, perturb: Callable, inputs: Tensor, **kwargs: Any) -> Any:
        return perturb(ops.cast(inputs, "int32"), call(inputs, **kwargs))

    def extract_inputs(self, recorded_input: Tensor) -> Tensor:
        return ops.reshape(recorded_input, (-1, math.prod(ops.shape(recorded_input)[1:])))

    def compute_row_jacobians(self, a: Tensor, g: Tensor) -> Tensor:
        """Return the derivatives in each position's row of W, divided by √(its multiplicity)."""
        is_same_row = cast_like(a[:, :, None] == a[:, None], g)
        multiplicity = ops.sum(is_same_row, axis=2, keepdims=True)
        return ops.matmul((is_same_row * ops.rsqrt(multiplicity))[:, None], g)

    def compute_gradients(self, a: Tensor, g: Tensor) -> list[Tensor]:
        rows = ops.reshape(ops.sum(g, axis=1), (-1, g.shape[-1]))
        return [ops.ravel(ops.segment_sum(rows, ops.ravel(a), self.layer.input_dim))]

    def compute_jacobians(self, a: Tensor, g: Tensor) -> list[Tensor]:
        one_hot = ops.arange(self.layer.input_dim, dtype="int32")[:, None] == a[:, None]
        return [flatten_weight_axes(ops.matmul(cast_like(one_hot, g)[:, None], g))]


def make_collector(layer: keras.Layer) -> LayerIOCollector | None:
    """Return a collector for `layer`, or None if no collector supports it."""
    classes = LinearCollector, DepthwiseCollector, NormalizationCollector, EmbeddingCollector
    return next((cls(layer) for cls in classes if cls.supports_layer(layer)), None)


def flatten_weight_axes(jacobian: Tensor) -> Tensor:
    """Reshape (batch, C, ...) to (batch, C, size)."""
    return ops.reshape(jacobian, (-1, jacobian.shape[1], math.prod(jacobian.shape[2:])))


def _flatten_positions(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1, math.prod(ops.shape(tensor)[1:-1]), tensor.shape[-1]))


def _extract_windows(a: Tensor, conv: keras.Layer, axis: int) -> Tensor:
    """Concatenate the receptive field of `conv` along one spatial `axis` into the channels."""
    stride, dilation = conv.strides[axis - 1], conv.dilation_rate[axis - 1]
    span = dilation * (conv.kernel_size[axis - 1] - 1)
    total = span if stride == 1 else max(0, span - (a.shape[axis] - 1) % stride)
    paddings = {"same": (total // 2, total - total // 2), "causal": (span, 0), "valid": (0, 0)}
    if any(padding := paddings[conv.padding]):
        a = ops.pad(a, [padding if i == axis else (0, 0) for i in range(len(a.shape))])
    if (span, stride) == (0, 1):
        return a
    windows = [slice(start, start - span or None, stride) for start in range(0, span + 1, dilation)]
    return ops.concatenate([a[(*[slice(None)] * axis, window)] for window in windows], axis=-1)
