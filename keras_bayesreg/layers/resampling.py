"""Resampling and finite differences on a regular grid with any number of spatial axes.

The functions take tensors of shape (batch, *spatial, channels). `coordinates` is a list with one
tensor for each axis, in pixels from the center, and each broadcasts to (batch, *spatial).
"""

import dataclasses
import functools
import math
from collections.abc import Callable

from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, get_dtype, materialize_tensor

FILL_MODES = ("reflect", "nearest", "wrap", "constant")


@dataclasses.dataclass(frozen=True)
class Fill:
    """The values outside the grid: the `fill_mode` and `fill_value` of Keras's image layers."""

    mode: str = "reflect"
    value: float = 0.0


def get_lengths(x: Tensor) -> list[Tensor]:
    """Return the length of each spatial axis, as a float or a float tensor."""
    return [float(n) if isinstance(n, int) else cast_like(n, x) for n in ops.shape(x)[1:-1]]


def make_coordinates(x: Tensor) -> list[Tensor]:
    """Return the coordinates of every pixel of `x`."""
    rank, coordinates = len(x.shape) - 2, []
    for axis, length in enumerate(get_lengths(x)):
        centered = cast_like(ops.arange(ops.shape(x)[axis + 1]), x) - (length - 1) / 2
        coordinates.append(append_axes(centered, rank - axis)[(None,) * (axis + 1)])
    return coordinates


def get_neighbors(x: Tensor, axis: int, fill: Fill) -> tuple[Tensor, Tensor]:
    """Return the previous and the next value of each pixel along a spatial axis."""
    before, after = _get_fill_values(x, axis, fill)
    return (
        ops.concatenate([before, _slice_axis(x, axis, None, -1)], axis + 1),
        ops.concatenate([_slice_axis(x, axis, 1, None), after], axis + 1),
    )


def compute_first_difference(x: Tensor, axis: int, fill: Fill) -> Tensor:
    """Return the central difference along a spatial axis."""
    previous, following = get_neighbors(x, axis, fill)
    return (following - previous) / 2


def compute_second_difference(x: Tensor, a: int, b: int, fill: Fill) -> Tensor:
    """Return the central estimate of ∂²x/∂a∂b."""
    if a != b:
        return compute_first_difference(compute_first_difference(x, a, fill), b, Fill(fill.mode))
    previous, following = get_neighbors(x, a, fill)
    return following - 2 * x + previous


def resample_linear(x: Tensor, coordinates: list[Tensor], fill: Fill) -> Tensor:
    """Interpolate `x` linearly at `coordinates`, with one gather for each corner."""
    positions = list(map(functools.partial(_fold_coordinate, fill), coordinates, get_lengths(x)))
    if fill.mode in ("wrap", "constant"):  # The other modes never interpolate across the edge.
        for axis in range(len(positions)):
            before, after = _get_fill_values(x, axis, fill)
            x = ops.concatenate([before, x, after], axis + 1)
        positions = [position + 1 for position in positions]

    batch_size, *sizes, num_channels = ops.shape(x)
    needs_int64 = all(n is not None for n in x.shape) and math.prod(x.shape) >= 2**31
    index_dtype = "int64" if needs_int64 else "int32"
    index = append_axes(ops.arange(batch_size, dtype=index_dtype), len(positions) + 1)
    taps = []  # For each axis: the stride to the upper neighbor, and the weights of both neighbors.
    for axis, length in enumerate(get_lengths(x)):
        position, size = ops.clip(positions[axis], 0.0, length - 1), sizes[axis]
        step = ops.cast(ops.minimum(size - 1, 1), index_dtype)
        # A NaN position must still give a valid index. Its weight propagates the NaN.
        lower = ops.clip(ops.cast(position, index_dtype), 0, size - 1 - step)
        fraction = (position - cast_like(lower, x))[..., None]
        index = index * size + lower
        taps.append((step * math.prod(sizes[axis + 1 :]), 1 - fraction, fraction))
    pixels = ops.reshape(x, (-1, num_channels))

    def interpolate_axes(index: Tensor, axis: int) -> Tensor:
        if axis == len(taps):
            return backend.take(pixels, index)
        stride, lower_weight, upper_weight = taps[axis]
        lower_values = lower_weight * interpolate_axes(index, axis + 1)
        return lower_values + upper_weight * interpolate_axes(index + stride, axis + 1)

    return materialize_tensor(interpolate_axes(index, 0))  # A difference reads each value twice.


def resample_nearest(x: Tensor, coordinates: list[Tensor], fill: Fill) -> Tensor:
    """Read the pixel of `x` nearest to `coordinates`. The constant fill value is zero."""
    batch_size, *sizes, num_channels = ops.shape(x)
    index, is_inside = append_axes(ops.arange(batch_size, dtype="int32"), len(sizes) + 1), 1.0
    for coordinate, size, length in zip(coordinates, sizes, get_lengths(x), strict=True):
        nearest = ops.floor(_fold_coordinate(fill, coordinate, length) + 0.5)
        if fill.mode == "constant":
            is_inside = is_inside * cast_like((nearest >= 0) & (nearest < length), x)[..., None]
        nearest = ops.cast(nearest, "int32")
        nearest = nearest % size if fill.mode == "wrap" else ops.clip(nearest, 0, size - 1)
        index = index * size + nearest
    return is_inside * backend.take(ops.reshape(x, (-1, num_channels)), index)


def resample_labels(labels: Tensor, warp_fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply an interpolating `warp_fn` to `labels` without interpolation."""
    # Warping a map of the coordinates gives the source of each pixel.
    ramps = ops.stack([p + 0 * labels[..., 0] for p in make_coordinates(labels)], axis=-1)
    return resample_nearest(labels, ops.unstack(warp_fn(ramps), axis=-1), Fill("nearest"))


def _fold_coordinate(fill: Fill, coordinate: Tensor, length: Tensor) -> Tensor:
    """Measure `coordinate` from the first pixel, and reflect or wrap it onto the grid."""
    if fill.mode == "reflect":
        phase = coordinate + length / 2
        return ops.abs(phase - 2 * length * ops.floor(phase / (2 * length) + 0.5)) - 0.5
    position = coordinate + (length - 1) / 2
    return position - length * ops.floor(position / length) if fill.mode == "wrap" else position


def _get_fill_values(x: Tensor, axis: int, fill: Fill) -> tuple[Tensor, Tensor]:
    """Return the slices just before the first and just after the last along a spatial axis."""
    first, last = _slice_axis(x, axis, 0, 1), _slice_axis(x, axis, -1, None)
    if fill.mode == "constant":
        return (ops.full_like(first, fill.value, dtype=get_dtype(x)),) * 2
    return (last, first) if fill.mode == "wrap" else (first, last)


def _slice_axis(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return x[(*[slice(None)] * (axis + 1), slice(start, stop))]
