"""Equivalent forms of layers, built from the operations that LiteRT and ONNX have."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_bayesreg._export.signature import list_served_layers
from keras_bayesreg._model import hooks, keras_internals
from keras_bayesreg._types import Nest, Tensor

# Φ(x) = sigmoid(x · p(x²)) to within 1e-7 for |x| < 6. These are p's coefficients, highest first.
_NORMAL_CDF_COEFFICIENTS = (
    3.57361457e-09,
    -2.6652165e-07,
    7.9521175e-06,
    -0.000110722861,
    -6.49576997e-05,
    0.0726659865,
    1.59576992,
)
_BICUBIC_TABLE_SIZE = 1024  # TensorFlow rounds a bicubic sample's position to this resolution.


@contextlib.contextmanager
def lower_layers(network: keras.Model, format: str, has_gradients: bool) -> Iterator[None]:
    """Make TensorFlow trace the layers of `network` in a form that `format` can represent."""
    lower_gelu = format == "onnx" or has_gradients  # LiteRT has GELU, but not its derivative.
    overrides: list[tuple[Any, str, Any]] = []
    for layer in list_served_layers(network):
        attributes = keras_internals.get_attributes(layer)
        if lower_gelu and attributes.get("activation") is keras.activations.gelu:
            overrides.append((layer, "activation", _compute_gelu))
        if format == "litert" and isinstance(layer, keras.layers.RNN) and not layer.unroll:
            overrides.append((layer, "inner_loop", functools.partial(_run_recurrent_loop, layer)))
        if isinstance(layer, keras.layers.Resizing) and _needs_matrix_resize(layer):
            overrides.append((layer, "transform_images", functools.partial(_resize_images, layer)))
        if format == "onnx" and hasattr(layer, "convolution_op") and layer.groups > 1:
            overrides.append((layer, "convolution_op", functools.partial(_convolve_groups, layer)))
    with hooks.override_attributes(overrides):
        yield


def _compute_gelu(x: Tensor) -> Tensor:
    """Compute GELU without the error function."""
    z = tf.minimum(tf.maximum(x, -6.0), 6.0)
    polynomial = functools.reduce(lambda p, c: p * (z * z) + c, _NORMAL_CDF_COEFFICIENTS)
    return x * tf.sigmoid(z * polynomial)


def _convolve_groups(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    """Compute a grouped convolution without the XLA function that Keras wraps it in."""
    is_channels_last = layer.data_format == "channels_last"
    data_format = None if is_channels_last else "NC" + "DHW"[-layer.rank :]
    strides, padding = layer.strides, layer.padding.upper()
    return tf.nn.convolution(inputs, kernel, strides, padding, data_format, layer.dilation_rate)


def _run_recurrent_loop(
    layer: keras.layers.RNN,
    sequences: Nest,
    initial_state: Nest,
    mask: Nest,
    training: bool = False,
) -> tuple[Tensor, Tensor, Nest]:
    """Compute `RNN.inner_loop` without a `TensorArray`, which needs LiteRT's Flex delegate."""
    map_structure = keras.tree.map_structure
    mask = keras.tree.flatten(mask)[0]
    shape = tf.shape(first := keras.tree.flatten(sequences)[0])
    batch_size, num_steps = (first.shape[axis] or shape[axis] for axis in (0, 1))

    def read_step(x: Tensor, step: Tensor) -> Tensor:
        return tf.gather(x, num_steps - 1 - step if layer.go_backwards else step, axis=1)

    def run_cell(step: Tensor, states: list) -> tuple[Tensor, list]:
        output, new_states = layer.cell(
            map_structure(lambda x: read_step(x, step), sequences), states
        )
        return output, keras.tree.pack_sequence_as(states, keras.tree.flatten(new_states))

    def run_step(step: Tensor, previous: Tensor, outputs: Tensor, states: list) -> tuple:
        output, new_states = run_cell(step, states)
        if mask is not None:
            is_valid = tf.reshape(tf.cast(read_step(mask, step), "bool"), [-1])

            def select(new: Tensor, old: Tensor) -> Tensor:
                return tf.where(tf.reshape(is_valid, [-1] + [1] * (len(new.shape) - 1)), new, old)

            output = select(output, zeros if layer.zero_output_for_mask else previous)
            new_states = map_structure(select, new_states, states)
        if layer.return_sequences:
            outputs = tf.concat([outputs, tf.expand_dims(output, 1)], axis=1)
        return step + 1, output, outputs, new_states

    states = list(initial_state)
    probe = run_cell(tf.constant(0), states)[0]  # Dead code, unless its shape is dynamic.
    is_static = probe.shape[1:].is_fully_defined()
    zeros = tf.zeros([batch_size, *probe.shape[1:]], probe.dtype) if is_static else 0 * probe
    variables = (tf.constant(0), zeros, tf.expand_dims(zeros, 1), states)
    invariants = map_structure(
        lambda x: tf.TensorShape([None] * len(x.shape[:1]) + x.shape[1:]), variables
    )
    sequence_shape = tf.TensorShape([None, None, *probe.shape[1:]])
    _, last_output, outputs, states = tf.while_loop(
        lambda step, *_: step < num_steps,
        run_step,
        variables,
        shape_invariants=(*invariants[:2], sequence_shape, invariants[3]),
    )
    last_output.set_shape(probe.shape)
    if layer.return_sequences:
        outputs = outputs[:, 1:]
        outputs.set_shape([*first.shape[:2], *probe.shape[1:]])
    return last_output, outputs, states


def _needs_matrix_resize(layer: keras.layers.Resizing) -> bool:
    has_kernel = layer.interpolation == "bicubic" or (
        layer.interpolation == "bilinear" and layer.antialias
    )
    return has_kernel and layer.data_format == "channels_last" and not layer.pad_to_aspect_ratio


def _resize_images(layer: keras.layers.Resizing, images: Tensor, *_: Any, **__: Any) -> Tensor:
    """Resize with one matrix product for each spatial axis."""
    shape = tf.shape(images)
    height, width, channels = (images.shape[axis] or shape[axis] for axis in (1, 2, 3))
    crop_height, crop_width = height, width
    if layer.crop_to_aspect_ratio:
        crop_height = tf.minimum(tf.maximum(width * layer.height // layer.width, 1), height)
        crop_width = tf.minimum(tf.maximum(height * layer.width // layer.height, 1), width)
    resized = tf.cast(images, "float32")
    axes = (
        (height, crop_height, layer.height, width),
        (width, crop_width, layer.width, layer.height),
    )
    for input_size, crop_size, output_size, other_size in axes:
        # Each pass resizes axis 1 and moves it to axis 2.
        matrix = _make_resize_matrix(layer, input_size, crop_size, output_size)
        rows = tf.reshape(tf.transpose(resized, (0, 2, 3, 1)), (-1, input_size))
        resized = tf.reshape(rows @ matrix, (-1, other_size, channels, output_size))
        resized = tf.transpose(resized, (0, 1, 3, 2))
    resized.set_shape([images.shape[0], layer.height, layer.width, images.shape[3]])
    if images.dtype.is_integer:
        resized = tf.minimum(tf.maximum(tf.round(resized), images.dtype.min), images.dtype.max)
    return tf.cast(resized, images.dtype)


def _make_resize_matrix(
    layer: keras.layers.Resizing, input_size: Tensor, crop_size: Tensor, output_size: int
) -> Tensor:
    """Return the `(input_size, output_size)` weights that resample a centered crop."""
    start = (input_size - crop_size) // 2
    indices = tf.cast(tf.range(input_size) - start, "float32")[:, None]
    crop_size = tf.cast(crop_size, "float32")
    stride = crop_size / output_size
    centers = (tf.range(output_size, dtype="float32") + 0.5) * stride - 0.5
    if layer.antialias:
        d = tf.abs(indices - centers) / tf.maximum(stride, 1.0)
    else:
        d = tf.abs(indices - tf.round(centers * _BICUBIC_TABLE_SIZE) / _BICUBIC_TABLE_SIZE)
    if layer.interpolation == "bicubic":  # Keys's kernel, with a = -0.5.
        inner, outer = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
        weights = tf.where(d < 1, inner, outer) * tf.cast(d < 2, "float32")
    else:
        weights = tf.maximum(1 - d, 0.0)
    weights *= tf.cast((indices >= 0) & (indices < crop_size), "float32")
    return weights / tf.reduce_sum(weights, axis=0)
