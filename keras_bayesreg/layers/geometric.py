"""Geometric transforms, written once for signals, images and volumes."""

import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._types import Config, Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like
from keras_bayesreg._utils.validation import validate_choice, validate_count
from keras_bayesreg.layers.warp import AffineWarp, Field, Warp


@keras.saving.register_keras_serializable("keras_bayesreg")
class Translation(AffineWarp):
    """Shift content toward higher indices, by a fraction of each axis. On signals, a time shift.

    K is the number of spatial axes. The arguments are those of `FilledTransform`.

    Example:
        >>> pulse = [[0.0, 0.0, 1.0, 0.0, 0.0]]
        >>> shifted = kbr.layers.Translation(0.1, rank=1).transform(pulse, [[1 / 5]])
        >>> keras.ops.convert_to_numpy(shifted).round(5).tolist()
        [[0.0, 0.0, 0.0, 1.0, 0.0]]
    """

    def make_generator(self, xi: Tensor, lengths: Field) -> Tensor:
        shift = xi * ops.stack([cast_like(length, xi) for length in lengths])
        return ops.pad(shift[:, :, None], [(0, 0), (0, 1), (len(lengths), 0)])

    def _count_parameters(self, rank: int) -> int:
        return rank


class LinearWarp(AffineWarp):
    """A warp that fixes the center: G = Σ_j ξ_j G_j, for the K matrices of `_make_basis`."""

    max_stddev, units = 2.0, "the logarithm of a factor"

    def make_generator(self, xi: Tensor, lengths: Field) -> Tensor:
        basis = np.pad(self._make_basis(len(lengths)), [(0, 0), (0, 1), (0, 1)])
        return ops.sum(xi[:, :, None, None] * cast_like(basis, xi), axis=1)

    def _make_basis(self, rank: int) -> np.ndarray:
        raise NotImplementedError

    def _count_parameters(self, rank: int) -> int:
        return len(self._make_basis(rank))


@keras.saving.register_keras_serializable("keras_bayesreg")
class Rotation(LinearWarp):
    """Rotate counterclockwise about the center, in radians (`RandomRotation` counts full turns).

    K is 1 for images. For volumes it is 3: the planes of the axes (0, 1), (0, 2) and (1, 2).
    The arguments are those of `FilledTransform`.
    """

    supported_ranks = (2, 3)
    max_stddev, units = math.pi, "in radians, not degrees"

    def _make_basis(self, rank: int) -> np.ndarray:
        return _make_plane_generators(rank, sign=-1)


@keras.saving.register_keras_serializable("keras_bayesreg")
class Scaling(LinearWarp):
    """Enlarge about the center by the factor exp(ξ). On signals, a time stretch.

    K is 1. The arguments are those of `FilledTransform`.
    """

    def _make_basis(self, rank: int) -> np.ndarray:
        return np.eye(rank)[None]


@keras.saving.register_keras_serializable("keras_bayesreg")
class Stretch(LinearWarp):
    """Scale one axis by exp(ξ), and the axis before it by exp(−ξ): images become wider.

    K is 1 for images and 2 for volumes. The arguments are those of `FilledTransform`.
    """

    supported_ranks = (2, 3)

    def _make_basis(self, rank: int) -> np.ndarray:
        return np.stack([np.diag(row) for row in np.diff(np.eye(rank), axis=0)])


@keras.saving.register_keras_serializable("keras_bayesreg")
class Shear(LinearWarp):
    """Scale the main diagonal by exp(ξ), and the antidiagonal by exp(−ξ).

    K is 1 for images and 3 for volumes, in the planes of `Rotation`. The arguments are those of
    `FilledTransform`.
    """

    supported_ranks = (2, 3)

    def _make_basis(self, rank: int) -> np.ndarray:
        return _make_plane_generators(rank, sign=1)


@keras.saving.register_keras_serializable("keras_bayesreg")
class Elastic(Warp):
    """Displace content by a smooth field that is zero at the edges. On signals, a time warp.

    The displacement along each axis is a sum of products of sine waves, with one ξ for each, so
    K = rank · modes^rank. The other arguments are those of `FilledTransform`.

    Args:
        stddev: The root mean square displacement, as a fraction of the axis length.
        modes: The number of sine waves along each axis. More give higher spatial frequencies.
    """

    max_parameter_groups = 1

    def __init__(self, stddev: Any, *, modes: int = 3, **kwargs: Any) -> None:
        rank = kwargs.pop("rank", None)
        super().__init__(stddev, **kwargs)
        self.modes = validate_count("modes", modes)
        if rank is not None:
            self._set_rank(validate_choice("rank", rank, self.supported_ranks))

    def compute_velocity(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        rank = len(p)
        waves = [
            [ops.sin((c / length + 0.5) * (math.pi * (k + 1))) for k in range(self.modes)]
            for c, length in zip(p, lengths, strict=True)
        ]

        def sum_series(xi: Tensor, axis: int) -> Tensor:
            if axis == rank:
                return append_axes(xi, rank + 1)
            return sum(wave * sum_series(xi[:, k], axis + 1) for k, wave in enumerate(waves[axis]))

        xi = ops.reshape(xi * (2 / self.modes) ** (rank / 2), (-1, rank, *[self.modes] * rank))
        return [sum_series(xi[:, axis] * length, 0) for axis, length in enumerate(lengths)]

    def get_config(self) -> Config:
        return {**super().get_config(), "modes": self.modes}

    def _count_parameters(self, rank: int) -> int:
        return rank * self.modes**rank


@keras.saving.register_keras_serializable("keras_bayesreg")
class Flip(Warp):
    """Mirror one axis where ξ > 0, which holds for half of the examples. It has no tangent.

    Keypoints keep their indices, so left and right are not swapped. K is 1, and setting `stddevs`
    to zero disables it. The other arguments are those of `SpatialTransform`.

    Args:
        axis: Which of the spatial axes to mirror. The last of an image is horizontal.
    """

    is_differentiable = False

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**{"stddev": 1.0, **kwargs})
        self.axis = validate_choice("axis", axis, range(-3, 3))

    def compute_velocity(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        return [0 * c * append_axes(xi, len(p) + 1) for c in p]

    def compute_source(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        flipped_axis = validate_choice("axis", self.axis, range(-len(p), len(p))) % len(p)
        sign = append_axes(1 - 2 * cast_like(xi > 0, xi), len(p) + 1)
        return [c * sign if axis == flipped_axis else c for axis, c in enumerate(p)]

    compute_destination = compute_source

    def get_config(self) -> Config:
        return {**super().get_config(), "axis": self.axis}


def _make_plane_generators(rank: int, sign: int) -> np.ndarray:
    """Return a rotation (`sign=-1`) or shear (`sign=1`) generator for each pair of axes."""
    pairs = itertools.combinations(np.eye(rank), 2)
    return np.stack([np.outer(b, a) + sign * np.outer(a, b) for a, b in pairs])
