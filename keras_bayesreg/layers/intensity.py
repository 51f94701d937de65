"""Transforms that change values and keep positions. All are linear in ξ."""

import functools
import math
from typing import Any

import keras
from keras import ops

from keras_bayesreg._types import Config, Shape, Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, get_dtype, upcast_to_float32
from keras_bayesreg._utils.validation import validate_choice
from keras_bayesreg.layers.builtin import FilledTransform, SpatialTransform, StddevTransform
from keras_bayesreg.layers.resampling import compute_first_difference, get_lengths


@keras.saving.register_keras_serializable("keras_bayesreg")
class Thickness(FilledTransform):
    """Thicken bright strokes: each edge moves outward by ξ, a fraction of the shortest axis.

        s(x, ξ) = x + ξ · length · ‖∇x‖

    This is grayscale dilation to first order. K is 1. The arguments are those of `FilledTransform`.
    """

    max_stddev, units = 1.0, "a fraction of the axis length"

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        def compute_tangent(x: Tensor) -> Tensor:
            lengths = [cast_like(length, x) for length in get_lengths(x)]
            gradient = (compute_first_difference(x, i, self.fill) for i in range(len(lengths)))
            square = sum(map(ops.square, gradient))
            is_edge = square > 0  # The square root has no derivative at zero.
            norm = ops.sqrt(ops.where(is_edge, square, ops.ones_like(x))) * cast_like(is_edge, x)
            min_length = functools.reduce(ops.minimum, lengths)
            return append_axes(direction, len(x.shape)) * min_length * norm

        return self._apply_channels_last(compute_tangent, x)


@keras.saving.register_keras_serializable("keras_bayesreg")
class Contrast(SpatialTransform):
    """Scale each channel about its mean: s(x, ξ) = x + ξ (x − mean).

    K is 1. The arguments are those of `SpatialTransform`.
    """

    max_stddev, units = 2.0, "a fraction of the contrast"
    _ignored_config_keys = ("fill_mode", "fill_value")

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        mean = ops.mean(x, axis=tuple(self.get_grid(x).get_spatial_axes(x)), keepdims=True)
        return append_axes(direction, len(x.shape)) * (x - mean)


@keras.saving.register_keras_serializable("keras_bayesreg")
class Brightness(StddevTransform):
    """Add one number to every value, for input of any shape: s(x, ξ) = x + ξ · unit. K is 1.

    Args:
        stddev: The standard deviation of ξ.
        relative: Whether the unit is each example's range, from its minimum to its maximum.
            Otherwise it is 1, so that `stddev` is in the units of the data.
    """

    is_resolution_independent = True
    _ignored_config_keys = ("rank", "data_format", "fill_mode", "fill_value")

    def __init__(self, stddev: Any, *, relative: bool = False, **kwargs: Any) -> None:
        super().__init__(stddev, **kwargs)
        self._set_parameter_shape(1)
        validate_choice("relative", relative, (False, True, None))
        self.relative: bool | None = bool(relative)

    def get_config(self) -> Config:
        return {**super().get_config(), "relative": self.relative}

    @classmethod
    def from_config(cls, config: Config) -> Brightness:
        layer = super().from_config(config)
        layer.relative = config.get("relative", False)  # None occurs only in files of 0.5.0.
        return layer

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        shift = append_axes(direction, len(x.shape)) + ops.zeros_like(x)
        axes = tuple(range(1, len(x.shape)))
        if self.relative is False or not (self.relative or _has_image_shape(x)):
            return shift
        low, high = ops.min(x, axes, keepdims=True), ops.max(x, axes, keepdims=True)
        # A layer stored with `relative=None` is relative on the images that look like 8-bit data.
        is_relative = self.relative or (high - low > 32) & (high < 512) & (low > -high)
        return shift * ops.where(is_relative, high - low, ops.ones_like(low))


@keras.saving.register_keras_serializable("keras_bayesreg")
class Noise(StddevTransform):
    """Add independent noise to each feature: s(x, ξ) = x + ξ, for input of any shape.

    K is the size of one example. Its tangent penalty is Tikhonov regularization (PRML 5.135).

    Args:
        stddev: One number, or one for each entry of the last axis, such as a table's columns.
    """

    def build(self, input_shape: Shape) -> None:
        shape: Any = tuple(input_shape[1:]) or (1,)
        self._validate_stddev_shape(self.stddev, shape)
        if None not in shape:
            self._set_parameter_shape(*shape)
        if sum(n != 1 for n in shape) > 1:  # Columns are tuned separately, but pixels are not.
            self.max_parameter_groups = 1

    def scales(self, x: Tensor) -> Tensor:
        x = upcast_to_float32(self._convert_inputs(x))
        shape = ops.shape(x)[1:] or (1,)
        scales = ops.ones(shape, get_dtype(x)) * cast_like(self.stddev, x)
        return ops.reshape(scales, (math.prod(shape),))

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        return ops.reshape(direction, ops.shape(x))


def _has_image_shape(x: Tensor) -> bool:
    return len(x.shape) > 3 or (len(x.shape) == 3 and min(n or 16 for n in x.shape[1:]) >= 16)
