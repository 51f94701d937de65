"""Counting the multiply-adds of kernels and of attention."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers

from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._types import Nest, Tensor

_ATTENTION_TYPES = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention)


@contextlib.contextmanager
def record_macs(operation: Any) -> Iterator[list[int]]:
    """Yield a list that receives the multiply-adds of each eager call in `operation`, per batch."""
    counts: list[int] = []

    def count_call(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Nest:
        result = call(*args, **kwargs)
        arguments = inspect.signature(type(layer).call).bind(layer, *args, **kwargs).arguments
        inputs = keras.tree.flatten(list(arguments.values())[1:3])
        counts.append(_count_layer_macs(layer, inputs, keras.tree.flatten(result)[0]))
        return result

    counted_layers = _find_counted_layers(operation) if isinstance(operation, keras.Layer) else []
    with hooks.intercept_calls(set(counted_layers), count_call):
        yield counts


def _find_counted_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers that multiply. A loop counts as one layer, as it may trace its body."""
    if isinstance(layer, layers.RNN | layers.TimeDistributed):
        return [layer]
    is_counted = isinstance(layer, _ATTENTION_TYPES) or _count_kernel_weights(layer)
    below = (c for child in traversal.get_children(layer) for c in _find_counted_layers(child))
    return [layer, *below] if is_counted else list(below)


def _count_layer_macs(layer: keras.Layer, inputs: list[Tensor], y: Tensor) -> int:
    x = inputs[0]
    if isinstance(layer, _ATTENTION_TYPES):
        return _count_attention_macs(layer, x, inputs[1])
    if isinstance(layer, layers.EinsumDense):  # Each axis occurs in two of the three tensors.
        return math.isqrt(math.prod(x.shape) * math.prod(y.shape) * _count_kernel_weights(layer))
    axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
    num_positions = [math.prod(t.shape) // t.shape[axis] for t in (x, y)]
    is_strided = hasattr(layer, "strides")
    return (min if is_strided else max)(num_positions) * _count_kernel_weights(layer)


def _count_attention_macs(layer: keras.Layer, query: Tensor, value: Tensor) -> int:
    """Count Q Kᵀ and the product of the scores with V. The projections are layers of their own."""
    if isinstance(layer, layers.MultiHeadAttention):
        width, axes = layer.num_heads * (layer.key_dim + layer.value_dim), layer.attention_axes
    elif isinstance(layer, layers.GroupQueryAttention):
        width, axes = 2 * layer.num_query_heads * layer.head_dim, (1,)
    else:
        width, axes = query.shape[-1] + value.shape[-1], (1,)
    return math.prod(query.shape[:-1]) * math.prod(value.shape[axis] for axis in axes) * width


def _count_kernel_weights(layer: keras.Layer) -> int:
    """Count the weights of the kernels that `layer` applies itself. LoRA factors are merged."""
    is_loop = isinstance(layer, layers.RNN | layers.TimeDistributed)
    return sum(
        math.prod(weight.shape)
        for weight in (layer.weights if is_loop else traversal.get_own_weights(layer))
        if weight.name.endswith("kernel") and len(weight.shape) > 1
    )
