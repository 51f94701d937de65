"""Base classes of the built-in transforms: compilation, `stddev` and the spatial layout."""

import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Config, Shape, Tensor
from keras_bayesreg._utils.layout import Grid, Layout
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32
from keras_bayesreg._utils.validation import validate_choice, validate_finite, validate_non_negative
from keras_bayesreg.layers.resampling import FILL_MODES, Fill
from keras_bayesreg.layers.transform import Transform

_DATA_NAMES = {1: "signals", 2: "images", 3: "volumes"}


class ClosedFormTransform(Transform):
    """A transform with closed-form derivatives.

    A subclass defines `_compute_tangent`, and `_compute_transform` and `_compute_drift` unless it
    is linear in ξ. They receive validated tensors of at least float32.
    """

    moves_positions = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._kernels = types.SimpleNamespace()  # Keras would track and export a dict.

    def transform(self, x: Tensor, xi: Tensor) -> Tensor:
        x = self._convert_inputs(x)
        arguments = upcast_to_float32(x), self._convert_parameters(x, xi, "xi")
        return cast_like(self._run_kernel("transform", self._compute_transform, *arguments), x)

    def apply_to(self, x: Tensor, xi: Tensor) -> Tensor:
        return self.transform(x, xi)  # It validates and casts already.

    def tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        x = self._convert_inputs(x)
        arguments = upcast_to_float32(x), self._convert_parameters(x, direction, "direction")
        return cast_like(self._run_kernel("tangent", self._compute_tangent, *arguments), x)

    def drift(self, x: Tensor) -> Tensor:
        x = self._convert_inputs(x)
        return cast_like(self._compute_drift(upcast_to_float32(x)), x)

    def _compute_transform(self, x: Tensor, xi: Tensor) -> Tensor:
        return x + self._compute_tangent(x, xi)

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        raise NotImplementedError

    def _compute_drift(self, x: Tensor) -> Tensor:
        return ops.zeros_like(x)

    def _run_kernel(self, name: str, fn: Callable, *batches: Tensor) -> Tensor:
        """Return `fn(*batches)`. `fn` is compiled on first use, and cached under `name`."""
        if any(None in tuple(batch.shape)[1:] for batch in batches):
            return fn(*batches)  # Each new size would compile again.
        if not hasattr(self._kernels, name):
            setattr(self._kernels, name, backend.jit_batch_kernel(fn))
        return getattr(self._kernels, name)(*batches)


class StddevTransform(ClosedFormTransform):
    """A transform that stores one `stddev`, and broadcasts it to `stddevs` once K is known."""

    units = ""
    _ignored_config_keys: tuple[str, ...] = ()  # Stored files hold them, and they have no effect.

    def __init__(self, stddev: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._parameter_shape: Any = None
        self.stddev = stddev

    @property
    def stddev(self) -> np.ndarray:
        return self._stddev

    @stddev.setter
    def stddev(self, value: Any) -> None:
        stddev = validate_non_negative("stddev", value, max(1, len(self._parameter_shape or ())))
        if stddev.max() > self.max_stddev:
            raise ValueError(
                f"`stddev` of {type(self).__name__} is {self.units}, and can be at most "
                f"{self.max_stddev:.3g}. Received: stddev={value!r}"
            )
        self._validate_stddev_shape(stddev, self._parameter_shape)
        self._stddev = stddev

    @property
    def stddevs(self) -> Any:
        shape = self._parameter_shape
        return None if shape is None else np.broadcast_to(self._stddev, shape).flatten()

    @stddevs.setter
    def stddevs(self, value: Any) -> None:
        value, shape = validate_non_negative("stddevs", value, max_ndim=1), self._parameter_shape
        if shape and value.size == math.prod(shape):
            value = value.reshape(shape)
            while value.ndim and (value == value[0]).all():  # Drop the axes that broadcast.
                value = value[0]
        self.stddev = value

    def get_config(self) -> Config:
        return {**super().get_config(), "stddev": self._stddev.tolist()}

    @classmethod
    def from_config(cls, config: Config) -> Any:
        arguments = {k: v for k, v in config.items() if k not in cls._ignored_config_keys}
        transform = cls(**{**arguments, "stddev": 0.0})  # A stored value may exceed `max_stddev`.
        transform._stddev = validate_non_negative("stddev", config["stddev"], max_ndim=8)
        return transform

    def _set_parameter_shape(self, *shape: int) -> None:
        self._validate_stddev_shape(self._stddev, shape)
        self._parameter_shape = shape

    def _validate_stddev_shape(self, stddev: np.ndarray, shape: tuple | None) -> None:
        if shape and stddev.size > 1 and stddev.shape != shape[-stddev.ndim :]:
            raise ValueError(
                f"`stddev` must be one number, or {shape[-1]} for this {type(self).__name__}. "
                f"Received: stddev={stddev.tolist()}"
            )


class SpatialTransform(StddevTransform):
    """A transform of signals, images or volumes.

    Args:
        stddev: The standard deviation of each entry of ξ: one number, or one for each.
        rank: The number of spatial axes: 1 for signals, 2 for images, 3 for volumes. It is inferred
            from input of four or five axes. When it is given, the channel axis may be absent.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
    """

    supported_ranks: tuple[int, ...] = (1, 2, 3)
    is_resolution_independent = True

    def __init__(
        self, stddev: Any, *, rank: int | None = None, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(stddev, **kwargs)
        self.rank = validate_choice("rank", rank, (None, *self.supported_ranks))
        self.data_format = Layout.from_data_format(data_format).value
        if rank is not None:
            self._set_rank(rank)

    def build(self, input_shape: Shape) -> None:
        if self.rank is None:
            self._set_rank(self._infer_rank(tuple(input_shape)))
        self._read_grid(tuple(input_shape))

    def get_grid(self, x: Tensor) -> Grid:
        return self._read_grid(tuple(self._convert_inputs(x).shape))

    def get_config(self) -> Config:
        return {**super().get_config(), "rank": self.rank, "data_format": self.data_format}

    def _count_parameters(self, rank: int) -> int:
        """Return K, for data with `rank` spatial axes."""
        return 1

    def _apply_channels_last(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function of (batch, *spatial, channels) to `x`, and keep the layout of `x`."""
        grid = self.get_grid(x)
        return grid.restore_layout(fn(grid.to_channels_last(x)), x)

    def _set_rank(self, rank: int) -> None:
        self._set_parameter_shape(self._count_parameters(rank))
        self.rank = rank

    def _infer_rank(self, shape: Shape) -> int:
        name = type(self).__name__
        if len(shape) == 3:
            raise ValueError(
                f"Input of shape {shape} could be signals (batch, steps, channels) or images "
                f"without channels (batch, height, width). Give {name} `rank=1` for signals or "
                "`rank=2` for images. A single image needs a batch axis first."
            )
        if len(shape) - 2 not in self.supported_ranks:
            raise ValueError(
                f"{name} acts on {' or '.join(map(_DATA_NAMES.__getitem__, self.supported_ranks))} "
                f"of shape (batch, *spatial, channels). Received input of shape {shape}. Reshape "
                "flat input first; for a table use `Noise` or a custom transform."
            )
        return len(shape) - 2

    def _read_grid(self, shape: Shape) -> Grid:
        """Validate a batch shape against `rank`, and return its grid."""
        assert self.rank is not None
        name, data_name, layout = (
            type(self).__name__,
            _DATA_NAMES[self.rank],
            Layout.from_layer(self),
        )
        if len(shape) == self.rank + 2:
            return Grid(layout.get_spatial_shape(shape), layout)
        if len(shape) != self.rank + 1:
            raise ValueError(
                f"This {name} acts on {data_name}: a batch axis, {self.rank} spatial axes and "
                f"optional channels. Received input of shape {shape}. Reshape flat input first."
            )
        if self.rank > 1 and shape[-1] in (1, 3):
            raise ValueError(
                f"Input of shape {shape} looks like one example with channels, and {name} takes a "
                f"batch of {data_name}. Batch the data first, or add the channel axis."
            )
        return Grid(shape[1:], layout)


class FilledTransform(SpatialTransform):
    """A `SpatialTransform` that reads values outside the input.

    Args:
        fill_mode: How those are filled: `"reflect"`, `"nearest"`, `"wrap"` or `"constant"`.
        fill_value: Their value, for `"constant"`.
    """

    def __init__(
        self, stddev: Any, *, fill_mode: str = "reflect", fill_value: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(stddev, **kwargs)
        validate_choice("fill_mode", fill_mode, FILL_MODES)
        self.fill = Fill(fill_mode, float(validate_finite("fill_value", fill_value)))

    def get_config(self) -> Config:
        return {**super().get_config(), "fill_mode": self.fill.mode, "fill_value": self.fill.value}
