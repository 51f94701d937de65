"""Layers with local receptive fields (PRML 5.5.6)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._types import Config, Shape, Tensor
from keras_bayesreg._utils.layout import Layout
from keras_bayesreg._utils.validation import validate_choice, validate_count


class _WindowedLayer(keras.Layer):
    """A layer that slides a window over images, and ends in an activation."""

    def __init__(
        self,
        window: tuple[int, int],
        strides: Any,
        activation: Any,
        data_format: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._window = window
        self.strides = _validate_pair("strides", strides)
        self.activation = keras.activations.get(activation)
        self.data_format = Layout.from_data_format(data_format).value
        self.input_spec = keras.InputSpec(ndim=4)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "strides": self.strides,
            "activation": keras.activations.serialize(self.activation),
            "data_format": self.data_format,
        }

    def _split_shape(self, shape: Shape) -> tuple[Any, Any]:
        """Return the spatial shape and the number of channels."""
        layout = Layout.from_layer(self)
        return layout.get_spatial_shape(shape), shape[layout.channel_axis]

    def _join_shape(self, batch_size: int | None, spatial_shape: Any, channels: int) -> Shape:
        is_last = Layout.from_layer(self) is Layout.CHANNELS_LAST
        return (
            (batch_size, *spatial_shape, channels)
            if is_last
            else (batch_size, channels, *spatial_shape)
        )

    def _count_windows(self, spatial_shape: Any) -> tuple[Any, ...]:
        if any(n is not None and n < k for n, k in zip(spatial_shape, self._window, strict=True)):
            raise ValueError(
                f"Layer '{self.name}' has a window of {self._window}, which does not fit in input "
                f"of spatial shape {spatial_shape}."
            )
        axes = zip(spatial_shape, self._window, self.strides, strict=True)
        return tuple(n and (n - k) // stride + 1 for n, k, stride in axes)


@keras.saving.register_keras_serializable("keras_bayesreg")
class Subsampling2D(_WindowedLayer):
    """Pool as LeNet does, with one trainable coefficient and bias for each feature map.

        y = activation(coefficient · mean of the receptive field + bias)

    Args:
        pool_size: The height and width of a receptive field.
        strides: By default `pool_size`, so that fields do not overlap.
        activation: A sigmoidal function.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.

    Example:
        >>> y = kbr.layers.Subsampling2D(activation=None)(np.arange(4.0).reshape(1, 2, 2, 1))
        >>> keras.ops.convert_to_numpy(y).item()
        1.5

    Source: PRML 5.5.6; LeCun, Bottou, Bengio and Haffner, 1998.
    """

    def __init__(
        self,
        pool_size: Any = 2,
        strides: Any = None,
        activation: Any = "tanh",
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        window = _validate_pair("pool_size", pool_size)
        strides = window if strides is None else strides
        super().__init__(window, strides, activation, data_format, **kwargs)
        self.pool_size = window

    def build(self, input_shape: Shape) -> None:
        spatial_shape, channels = self._split_shape(input_shape)
        self._count_windows(spatial_shape)
        self.coefficient = self.add_weight((channels,), "ones", name="coefficient")
        self.bias = self.add_weight((channels,), "zeros", name="bias")

    def call(self, x: Tensor) -> Tensor:
        mean = ops.average_pool(x, self.pool_size, self.strides, data_format=self.data_format)
        shape = self._join_shape(1, (1, 1), -1)
        return self.activation(
            ops.reshape(self.coefficient, shape) * mean + ops.reshape(self.bias, shape)
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        spatial_shape, channels = self._split_shape(input_shape)
        return self._join_shape(input_shape[0], self._count_windows(spatial_shape), channels)

    def get_config(self) -> Config:
        return {**super().get_config(), "pool_size": self.pool_size}


@keras.saving.register_keras_serializable("keras_bayesreg")
class LocallyConnected2D(_WindowedLayer):
    """Local receptive fields without weight sharing: a `Conv2D` with a kernel for each position.

    `kernel` has the shape (rows, columns, *the shape of `Conv2D`'s), and `bias` the shape (rows,
    columns, filters). With a mixture prior, it is the soft counterpart of a convolution.

    The arguments are those of `keras.layers.Conv2D`. The input's size must be known.

    Example:
        >>> layer = kbr.layers.LocallyConnected2D(4, 3)
        >>> tuple(layer(np.zeros((1, 8, 8, 2))).shape), tuple(layer.kernel.shape)
        ((1, 6, 6, 4), (6, 6, 3, 3, 2, 4))
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str | None = None,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        window = _validate_pair("kernel_size", kernel_size)
        super().__init__(window, strides, activation, data_format, **kwargs)
        self.filters = validate_count("filters", filters)
        self.kernel_size = window
        self.padding = validate_choice("padding", padding, ("valid", "same"))
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)

    def build(self, input_shape: Shape) -> None:
        if None in tuple(input_shape)[1:]:
            raise ValueError(
                f"Layer '{self.name}' has weights for each position, so it needs the input's full "
                f"size. Received input of shape {tuple(input_shape)}."
            )
        spatial_shape, channels = self._split_shape(input_shape)
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))
        positions = self._count_windows(self._pad_shape(spatial_shape))
        # Keras would count the positions into the fan-in, and start the weights far too small.
        scales_by_fan = isinstance(self.kernel_initializer, keras.initializers.VarianceScaling)
        gain = math.sqrt(math.prod(positions)) if scales_by_fan else 1.0
        self.kernel = self.add_weight(
            (*positions, *self.kernel_size, channels, self.filters),
            lambda shape, dtype: gain * self.kernel_initializer(shape, dtype),
            regularizer=self.kernel_regularizer,
            name="kernel",
        )
        if self.use_bias:
            self.bias = self.add_weight(
                (*positions, self.filters),
                self.bias_initializer,
                regularizer=self.bias_regularizer,
                name="bias",
            )

    def call(self, x: Tensor) -> Tensor:
        spatial_shape, channels = self._split_shape(tuple(x.shape))
        layout = Layout.from_layer(self)
        padded = self._pad_shape(spatial_shape)
        pads = [
            ((m - n) // 2, (m - n + 1) // 2) for m, n in zip(padded, spatial_shape, strict=True)
        ]
        # With the batch on the last axis, gathering the fields copies whole rows, and one batched
        # product serves every position.
        x = ops.pad(ops.moveaxis(layout.to_channels_last(x), 0, -1), [*pads, (0, 0), (0, 0)])
        pixels = np.arange(math.prod(padded), dtype="int32").reshape(padded)
        fields = np.lib.stride_tricks.sliding_window_view(pixels, self.kernel_size)
        fields = fields[:: self.strides[0], :: self.strides[1]]
        rows, columns = fields.shape[:2]
        fan_in = math.prod(self.kernel_size) * channels
        patches = ops.take(ops.reshape(x, (pixels.size, -1)), fields.flatten(), axis=0)
        patches = ops.swapaxes(ops.reshape(patches, (rows * columns, fan_in, -1)), 1, 2)
        y = ops.matmul(patches, ops.reshape(self.kernel, (rows * columns, fan_in, self.filters)))
        y = ops.reshape(ops.swapaxes(y, 0, 1), (-1, rows, columns, self.filters))
        if self.use_bias:
            y = y + self.bias
        return self.activation(layout.from_channels_last(y))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        spatial_shape = self._pad_shape(self._split_shape(input_shape)[0])
        return self._join_shape(input_shape[0], self._count_windows(spatial_shape), self.filters)

    def get_config(self) -> Config:
        plain = ("filters", "kernel_size", "padding", "use_bias")
        objects = (
            "kernel_initializer",
            "kernel_regularizer",
            "bias_initializer",
            "bias_regularizer",
        )
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in plain},
            **{name: keras.saving.serialize_keras_object(getattr(self, name)) for name in objects},
        }

    def _pad_shape(self, spatial_shape: Any) -> tuple[int, ...]:
        if self.padding == "valid":
            return spatial_shape
        axes = zip(spatial_shape, self.kernel_size, self.strides, strict=True)
        return tuple(max(n, (n - 1) // stride * stride + k) for n, k, stride in axes)


def _validate_pair(name: str, value: Any) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"`{name}` must be one integer or two. Received: {name}={value!r}")
    return validate_count(name, pair[0]), validate_count(name, pair[1])
