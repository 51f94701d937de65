"""Reverse-mode autodiff that emits only forward-pass operations, which every runtime has.

TensorFlow's own gradients use kernels such as `ReluGrad`, which LiteRT and ONNX lack. Only the
batch size may be unknown, and convolution kernels are constants.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_bayesreg._types import Tensor

type Rule = Callable[[tf.Operation, int, Tensor], Tensor]  # (op, i, ∂L/∂output) ↦ ∂L/∂input[i]
_SELU_SCALE, _SELU_SCALED_ALPHA = 1.0507009873554805, 1.7580993408473768


def make_vjp(operations: list[tf.Operation], xs: list[Tensor], ys: list[Tensor]) -> Callable:
    """Return u ↦ Jᵀu, for the `operations` that were traced from `xs` to `ys`."""
    dependent = {x.ref() for x in xs}
    for op in operations:
        if op.type != "StopGradient" and any(x.ref() in dependent for x in op.inputs):
            outputs = (y for y in op.outputs if not (y.dtype.is_integer or y.dtype.is_bool))
            dependent.update(y.ref() for y in outputs)

    def vjp_fn(cotangents: list[Tensor]) -> list[Tensor]:
        gradients = {y.ref(): u for y, u in zip(ys, cotangents, strict=True)}
        for op in reversed(operations):
            if not any(y.ref() in dependent and y.ref() in gradients for y in op.outputs):
                continue
            if op.type not in _RULES:
                raise ValueError(
                    f"The error bars need a gradient through '{op.name}' ({op.type}), which this "
                    'format cannot hold. Export a SavedModel, or use `weights="last_layer"`.'
                )
            for i, x in enumerate(op.inputs[:1] if op.type == "IdentityN" else op.inputs):
                if x.ref() in dependent:
                    g = _sum_to_shape(_RULES[op.type](op, i, gradients[op.outputs[0].ref()]), x)
                    gradients[x.ref()] = gradients[x.ref()] + g if x.ref() in gradients else g
        return [gradients[x.ref()] if x.ref() in gradients else tf.zeros_like(x) for x in xs]

    return vjp_fn


def _sum_to_shape(g: Tensor, x: Tensor) -> Tensor:
    """Sum the gradient `g` over the axes along which `x` was broadcast."""
    axes = [axis for axis, n in enumerate(x.shape) if n == 1 and g.shape[axis] != 1 and axis]
    return tf.reduce_sum(g, axes, keepdims=True) if axes else g


def _make_rule(derivative: Callable[[Tensor, Tensor], Any]) -> Rule:
    """Return the rule of an elementwise y = f(x), from `derivative(x, y)`."""
    return lambda op, i, g: g * derivative(op.inputs[0], op.outputs[0])


def _cast_mask(condition: Tensor, like: Tensor) -> Tensor:
    return tf.cast(condition, like.dtype)


def _backprop_reshape(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    return tf.reshape(g, [-1 if n is None else n for n in op.inputs[0].shape])


def _backprop_matmul(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    (a, b), (transpose_a, transpose_b) = op.inputs, map(op.get_attr, names)
    g = tf.matmul(a, g, not transpose_a) if i else tf.matmul(g, b, transpose_b=not transpose_b)
    return tf.linalg.matrix_transpose(g) if (transpose_a, transpose_b)[i] else g


def _backprop_reduction(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    x, y = op.inputs[0], op.outputs[0]
    axes = sorted(np.ravel(tf.get_static_value(op.inputs[1])) % len(x.shape))
    for axis in () if op.get_attr("keep_dims") else axes:
        g, y = tf.expand_dims(g, axis), tf.expand_dims(y, axis)
    if op.type == "Max":
        is_maximum = _cast_mask(tf.equal(x, y), x)
        return g * is_maximum / tf.reduce_sum(is_maximum, axes, keepdims=True)
    return tf.zeros_like(x) + g / (1 if op.type == "Sum" else math.prod(x.shape[a] for a in axes))


def _backprop_concat(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    axis = int(tf.get_static_value(op.inputs[-1])) % len(g.shape)
    start = sum(x.shape[axis] for x in op.inputs[:i])
    return g[(*[slice(None)] * axis, slice(start, start + op.inputs[i].shape[axis]))]


def _backprop_pad(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    return g[tuple(slice(a, -b or None) for a, b in tf.get_static_value(op.inputs[1]).tolist())]


def _iterate_window_offsets(op: tf.Operation, size: Any) -> Iterator[tuple[tuple, list]]:
    """Yield each offset in a window, and for both axes the input index of each output."""
    x, y, strides = op.inputs[0], op.outputs[0], op.get_attr("strides")[1:3]
    dilations = op.get_attr("dilations")[1:3] if "Conv" in op.type else (1, 1)
    if op.get_attr("data_format") != b"NHWC":
        raise ValueError(f"This format needs data_format='channels_last' in '{op.name}'.")
    for offset in itertools.product(*map(range, size)):
        indices = []
        for axis, (k, stride, dilation) in enumerate(zip(offset, strides, dilations, strict=True)):
            starts = stride * np.arange(y.shape[axis + 1])
            padding = max(0, starts[-1] + dilation * (size[axis] - 1) + 1 - x.shape[axis + 1]) // 2
            indices.append(starts + dilation * k - padding)
        yield offset, indices


def _gather_pixels(x: Tensor, indices: list[np.ndarray]) -> Tensor:
    """Gather rows and columns of `x`. An index that is out of range gives zeros."""
    rows, columns = ((s >= 0) & (s < n) for s, n in zip(indices, x.shape[1:3], strict=True))
    x = tf.gather(tf.gather(x, indices[0] * rows, axis=1), indices[1] * columns, axis=2)
    return x * np.outer(rows, columns)[..., None].astype(x.dtype.name)


def _scatter_pixels(g: Tensor, indices: list[np.ndarray], x: Tensor) -> Tensor:
    """Apply the transpose of `_gather_pixels(x, indices)` to `g`."""
    matches = (np.arange(n)[:, None] == i for n, i in zip(x.shape[1:3], indices, strict=True))
    return _gather_pixels(g, [np.where(m.any(axis=1), m.argmax(axis=1), -1) for m in matches])


def _backprop_convolution(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    x, kernel = op.inputs

    def backprop_offset(k: Tensor) -> Tensor:  # `k` has shape (input channels, filters).
        if op.type == "Conv2D":
            return tf.nn.conv2d(g, tf.transpose(k)[None, None], 1, "VALID")
        return sum(g[..., m :: k.shape[1]] * k[:, m] for m in range(k.shape[1]))

    windows = _iterate_window_offsets(op, kernel.shape[:2])
    return sum(_scatter_pixels(backprop_offset(kernel[k]), indices, x) for k, indices in windows)


def _backprop_pooling(op: tf.Operation, i: int, g: Tensor) -> Tensor:
    x, y = op.inputs[0], op.outputs[0]
    windows = [indices for _, indices in _iterate_window_offsets(op, op.get_attr("ksize")[1:3])]
    masks = [_gather_pixels(tf.ones((1, *x.shape[1:3], 1), x.dtype), window) for window in windows]
    if op.type == "AvgPool":
        return sum(_scatter_pixels(g / sum(masks), indices, x) for indices in windows)
    total = 0.0
    for indices, mask in zip(windows, masks, strict=True):  # Ties go to the first maximum.
        routed = g * mask * _cast_mask(_gather_pixels(x, indices) >= y, g)
        total, g = total + _scatter_pixels(routed, indices, x), g - routed
    return total


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "IdentityN", "AddV2", "BiasAdd"), lambda op, i, g: g),
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), _backprop_reshape),
    **dict.fromkeys(("MatMul", "BatchMatMulV2"), _backprop_matmul),
    **dict.fromkeys(("Sum", "Mean", "Max"), _backprop_reduction),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _backprop_convolution),
    **dict.fromkeys(("MaxPool", "AvgPool"), _backprop_pooling),
    "ConcatV2": _backprop_concat,
    "Pad": _backprop_pad,
    "Transpose": lambda op, i, g: tf.transpose(g, np.argsort(tf.get_static_value(op.inputs[1]))),
    "Cast": lambda op, i, g: tf.cast(g, op.inputs[0].dtype),
    "Sub": lambda op, i, g: -g if i else g,
    "Mul": lambda op, i, g: g * op.inputs[1 - i],
    "RealDiv": lambda op, i, g: g / op.inputs[1] * (-op.outputs[0] if i else 1),
    "SquaredDifference": lambda op, i, g: 2 * g * (op.inputs[i] - op.inputs[1 - i]),
    "Maximum": lambda op, i, g: g * (i + (1 - 2 * i) * _cast_mask(op.inputs[0] >= op.inputs[1], g)),
    "Minimum": lambda op, i, g: g * (i + (1 - 2 * i) * _cast_mask(op.inputs[0] <= op.inputs[1], g)),
    "LeakyRelu": lambda op, i, g: tf.where(op.inputs[0] > 0, g, op.get_attr("alpha") * g),
    "Neg": _make_rule(lambda x, y: -1),
    "Square": _make_rule(lambda x, y: 2 * x),
    "Rsqrt": _make_rule(lambda x, y: -0.5 * y * y * y),
    "Exp": _make_rule(lambda x, y: y),
    "Log": _make_rule(lambda x, y: 1 / x),
    "Relu": _make_rule(lambda x, y: _cast_mask(x > 0, x)),
    "Relu6": _make_rule(lambda x, y: _cast_mask(x > 0, x) * _cast_mask(x < 6, x)),
    "Elu": _make_rule(lambda x, y: tf.minimum(y, 0) + 1),
    "Selu": _make_rule(
        lambda x, y: _SELU_SCALE + _cast_mask(x < 0, x) * (y + _SELU_SCALED_ALPHA - _SELU_SCALE)
    ),
    "Tanh": _make_rule(lambda x, y: 1 - y * y),
    "Sigmoid": _make_rule(lambda x, y: y * (1 - y)),
    "Softplus": _make_rule(lambda x, y: tf.sigmoid(x)),
}
