"""The position of the channel axis in a batch."""

import dataclasses
import enum

import keras
from keras import ops

from keras_bayesreg._types import Shape, Tensor
from keras_bayesreg._utils.validation import validate_choice


class Layout(enum.StrEnum):
    """A Keras `data_format`. Store `layout.value` in a config."""

    CHANNELS_LAST = "channels_last"
    CHANNELS_FIRST = "channels_first"

    @classmethod
    def from_data_format(cls, data_format: str | None = None) -> Layout:
        """Validate a `data_format` argument. None selects Keras's global setting."""
        data_format = data_format or keras.config.image_data_format()
        return cls(validate_choice("data_format", data_format, [layout.value for layout in cls]))

    @classmethod
    def from_layer(cls, layer: keras.Layer) -> Layout:
        """Return the layout of `layer`, or the global one if it has no `data_format`."""
        return cls.from_data_format(getattr(layer, "data_format", None))

    @property
    def channel_axis(self) -> int:
        return 1 if self is Layout.CHANNELS_FIRST else -1

    def get_spatial_shape(self, batch_shape: Shape) -> Shape:
        return tuple(batch_shape[2:] if self is Layout.CHANNELS_FIRST else batch_shape[1:-1])

    def to_channels_last(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, 1, -1) if self is Layout.CHANNELS_FIRST else x

    def from_channels_last(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, -1, 1) if self is Layout.CHANNELS_FIRST else x


@dataclasses.dataclass(frozen=True)
class Grid:
    """The spatial shape and layout of batches whose channel axis may be absent."""

    shape: Shape
    layout: Layout

    @property
    def rank(self) -> int:
        return len(self.shape)

    def has_channels(self, x: Tensor) -> bool:
        return len(x.shape) > self.rank + 1

    def get_spatial_axes(self, x: Tensor) -> range:
        start = 2 if self.has_channels(x) and self.layout is Layout.CHANNELS_FIRST else 1
        return range(start, start + self.rank)

    def to_channels_last(self, x: Tensor) -> Tensor:
        return self.layout.to_channels_last(x) if self.has_channels(x) else x[..., None]

    def restore_layout(self, values: Tensor, x: Tensor) -> Tensor:
        """Give the channels-last `values` the layout of `x`."""
        return self.layout.from_channels_last(values) if self.has_channels(x) else values[..., 0]
