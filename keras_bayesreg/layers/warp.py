"""The base class of geometric transforms, and applying several with one interpolation.

A warp moves content along a velocity field v(p) that is linear in ξ. It reads each output pixel
from the source position p − v(p), or an affine one from exp(−v) p. Its tangent is τ = −v·∇x.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, cast_like, materialize_tensor
from keras_bayesreg.layers import resampling
from keras_bayesreg.layers.builtin import FilledTransform
from keras_bayesreg.layers.resampling import Fill, get_lengths, make_coordinates

type Field = list[Tensor]
"""One tensor for each spatial axis. `p` holds coordinates, as in `resampling`."""


class Warp(FilledTransform):
    """A transform that moves content. `lengths` are those of the input's spatial axes."""

    moves_positions = True
    max_stddev, units = 1.0, "a fraction of the axis length"

    def compute_velocity(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        raise NotImplementedError

    def compute_source(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        """Return the coordinates whose content moves to `p`."""
        return list(map(operator.sub, p, self.compute_velocity(p, xi, lengths)))

    def compute_destination(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        """Invert `compute_source` by damped fixed-point iteration. The warp must not fold."""

        def refine_estimate(_: int, estimate: Tensor) -> Tensor:
            source = self.compute_source(ops.unstack(estimate), xi, lengths)
            return estimate + 0.7 * (ops.stack(p) - ops.stack(source))

        return ops.unstack(ops.fori_loop(0, 40, refine_estimate, ops.stack(p)))

    def compute_acceleration(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        """Return the second derivative of `compute_source` along `xi`."""
        return list(map(ops.zeros_like, p))

    def transform_target(self, kind: str, y: Tensor, xi: Tensor, x: Tensor) -> Tensor:
        return self._run_kernel(
            kind, lambda y, xi, x: WarpChain([self], [xi]).transform_target(kind, y, x), y, xi, x
        )

    def compute_target_tangent(self, kind: str, y: Tensor, direction: Tensor, x: Tensor) -> Tensor:
        return WarpChain([self], [direction]).compute_target_tangent(kind, y, x)

    def _compute_transform(self, x: Tensor, xi: Tensor) -> Tensor:
        return WarpChain([self], [xi]).transform_input(x)

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        return WarpChain([self], [direction]).compute_tangent(x)

    def _compute_drift(self, x: Tensor) -> Tensor:
        def compute_drift(x: Tensor) -> Tensor:
            # τ′ = vᵀ(∇∇x)v + a·∇x. Neither field depends on the example, so their sums over j
            # are taken first, with the K parameters on the batch axis.
            arguments = make_coordinates(x), cast_like(np.diag(self.stddevs), x), get_lengths(x)
            v, a = self.compute_velocity(*arguments), self.compute_acceleration(*arguments)
            return sum(
                ops.sum(v[i] * v[j], axis=0)[..., None]
                * resampling.compute_second_difference(x, i, j, self.fill)
                for i, j in itertools.product(range(len(v)), repeat=2)
            ) - _advect_values(x, [ops.sum(component, axis=0) for component in a], self.fill)

        return self._apply_channels_last(compute_drift, x)


class AffineWarp(Warp):
    """The warp p ↦ exp(G) p about the center, in homogeneous coordinates, with G linear in ξ."""

    def make_generator(self, xi: Tensor, lengths: Field) -> Tensor:
        """Return G, with shape (batch, rank + 1, rank + 1)."""
        raise NotImplementedError

    def compute_velocity(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        return _apply_matrices(self.make_generator(xi, lengths), p)

    def compute_destination(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        return _apply_matrices(_expm(self.make_generator(xi, lengths)), p)

    def compute_acceleration(self, p: Field, xi: Tensor, lengths: Field) -> Field:
        generator = self.make_generator(xi, lengths)
        return _apply_matrices(_multiply_matrices(generator, generator), p)


@dataclasses.dataclass(frozen=True)
class WarpChain:
    """Warps with the same layout and fill, applied in order with one interpolation.

    Attributes:
        xis: Each warp's ξ, or for a tangent its direction.
    """

    warps: Sequence[Warp]
    xis: Sequence[Tensor]

    def transform_input(self, x: Tensor) -> Tensor:
        grid = self.warps[0].get_grid(x)
        values = grid.to_channels_last(x)
        p = self._compute_source(make_coordinates(values), get_lengths(values))
        return grid.restore_layout(resampling.resample_linear(values, p, self.warps[0].fill), x)

    def compute_tangent(self, x: Tensor) -> Tensor:
        """Return the sum of the warps' tangents, with one spatial gradient of `x`."""
        grid = self.warps[0].get_grid(x)
        values = grid.to_channels_last(x)
        v = self._compute_velocity(make_coordinates(values), get_lengths(values))
        return grid.restore_layout(_advect_values(values, v, self.warps[0].fill), x)

    def transform_target(self, kind: str, y: Tensor, x: Tensor) -> Tensor:
        """See `Transform.transform_target`."""
        lengths, mode = self._get_input_lengths(x), self.warps[0].fill.mode
        if kind == "points":
            p = _convert_to_coordinates(y, lengths)
            for warp, xi in zip(self.warps, self.xis, strict=True):
                p = warp.compute_destination(p, xi, lengths)
            return _stack_points([c + (n - 1) / 2 for c, n in zip(p, lengths, strict=True)], y)
        strides = list(map(operator.truediv, lengths, get_lengths(y)))
        p = self._compute_source(list(map(operator.mul, make_coordinates(y), strides)), lengths)
        resample = resampling.resample_linear if kind == "values" else resampling.resample_nearest
        fill = Fill("constant" if kind == "weights" and mode != "wrap" else mode)
        return resample(y, list(map(operator.truediv, p, strides)), fill)

    def compute_target_tangent(self, kind: str, y: Tensor, x: Tensor) -> Tensor:
        """Return the derivative of `transform_target` at ξ = 0."""
        lengths = self._get_input_lengths(x)
        if kind == "points":
            p = _convert_to_coordinates(y, lengths)
            return _stack_points(self._compute_velocity(p, lengths), y)
        strides = list(map(operator.truediv, lengths, get_lengths(y)))
        v = self._compute_velocity(list(map(operator.mul, make_coordinates(y), strides)), lengths)
        v = list(map(operator.truediv, v, strides))
        return _advect_values(y, v, Fill(self.warps[0].fill.mode))

    def _get_input_lengths(self, x: Tensor) -> Field:
        sizes = (ops.shape(x)[axis] for axis in self.warps[0].get_grid(x).get_spatial_axes(x))
        return [float(n) if isinstance(n, int) else cast_like(n, self.xis[0]) for n in sizes]

    def _compute_source(self, p: Field, lengths: Field) -> Field:
        pairs = list(zip(self.warps, self.xis, strict=True))[::-1]
        for is_affine, group in itertools.groupby(pairs, lambda w: isinstance(w[0], AffineWarp)):
            if is_affine:  # Multiplying the small matrices first takes one pass over the pixels.
                generators = ops.stack([warp.make_generator(xi, lengths) for warp, xi in group])
                inverses = ops.unstack(_expm(-generators))
                p = _apply_matrices(functools.reduce(_multiply_matrices, inverses[::-1]), p)
            else:
                for warp, xi in group:
                    p = warp.compute_source(p, xi, lengths)
        return p

    def _compute_velocity(self, p: Field, lengths: Field) -> Field:
        fields, generators = [], []
        for warp, direction in zip(self.warps, self.xis, strict=True):
            if isinstance(warp, AffineWarp):
                generators.append(warp.make_generator(direction, lengths))
            else:
                fields.append(warp.compute_velocity(p, direction, lengths))
        if generators:
            fields.append(_apply_matrices(sum(generators), p))
        return [functools.reduce(ops.add, components) for components in zip(*fields, strict=True)]


def _advect_values(x: Tensor, v: Field, fill: Fill) -> Tensor:
    """Return τ = −v·∇x."""
    gradient = (resampling.compute_first_difference(x, axis, fill) for axis in range(len(v)))
    return -sum(c[..., None] * g for c, g in zip(v, gradient, strict=True))


def _convert_to_coordinates(points: Tensor, lengths: Field) -> Field:
    """Center `points`, which list the last axis first, as (x, y) does."""
    pairs = zip(ops.unstack(points, axis=2)[::-1], lengths, strict=True)
    return [append_axes(column - (n - 1) / 2, len(lengths) + 1) for column, n in pairs]


def _stack_points(p: Field, points: Tensor) -> Tensor:
    return ops.stack([ops.reshape(c, ops.shape(points)[:2]) for c in p[::-1]], axis=2)


def _apply_matrices(matrices: Tensor, p: Field) -> Field:
    entries = append_axes(ops.moveaxis(matrices, 0, -1), len(p) + 3)
    return [
        sum((entries[i, j] * c for j, c in enumerate(p)), entries[i, -1]) for i in range(len(p))
    ]


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Multiply small matrices. `matmul` would round to TF32 or bfloat16 on an accelerator."""
    products = (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1]))
    return materialize_tensor(sum(products))


def _expm(a: Tensor) -> Tensor:
    """Exponentiate small matrices by scaling and squaring, to 1e-11 for rotations up to π."""
    num_squarings, num_terms = 3, 10
    power = identity = cast_like(np.eye(a.shape[-1]), a)
    for k in range(num_terms, 0, -1):
        power = identity + _multiply_matrices(a / (k * 2**num_squarings), power)
    for _ in range(num_squarings):
        power = _multiply_matrices(power, power)
    return power
