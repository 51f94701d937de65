"""How the target of each output changes when the input is transformed."""

import functools
import itertools
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model.stateless import ModelOutput, StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.autodiff import run_eagerly
from keras_bayesreg._utils.layout import Grid, Layout
from keras_bayesreg._utils.tensor_ops import (
    append_axes,
    cast_like,
    sum_per_example,
    upcast_to_float32,
)
from keras_bayesreg._utils.validation import are_shapes_compatible, validate_choice
from keras_bayesreg.layers.resampling import Fill, get_neighbors
from keras_bayesreg.layers.transform import Transform
from keras_bayesreg.layers.warp import Warp
from keras_bayesreg.losses import evaluation
from keras_bayesreg.losses.discrete import Poisson
from keras_bayesreg.losses.gaussian import HeteroscedasticLikelihood
from keras_bayesreg.losses.masking import apply_mask
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs

STORED_AUTO_KIND = "map_or_fixed"  # The meaning of "auto" in files of 0.5.0.


class Target:
    """The target of one output. That of the base class is invariant."""

    is_transformed = False

    def __init__(self, head: OutputHead) -> None:
        self.head = head

    def transform(self, t: Tensor, weights: Tensor, xis: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the target and its sample weights, or None, for the inputs at `xis`."""
        return t, weights

    def compute_tangent(self, y: Tensor, direction: list[Tensor]) -> Tensor:
        """Return τ_y, the expected change of the output `y` along a direction of ξ."""
        return ops.zeros_like(y)

    def make_tangent_mask(self) -> Tensor:
        """Return 1 at the output's positions that have a tangent, and 0 elsewhere."""
        return 1.0

    def broadcast_weights(self, weights: Tensor) -> Tensor:
        """Reshape sample weights so that they broadcast over the output."""
        return append_axes(upcast_to_float32(weights), len(self.head.y.shape))

    def supports_position_weights(self, t: Tensor, weights: Tensor) -> bool:
        """Return whether the loss accepts `weights` of shape (batch, *spatial)."""
        return False

    def mask_output(self, weights: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Remove the positions of zero weight from `y`, for a loss that accepts no such weights."""
        return y

    def count_positions(self) -> Tensor:
        """Return the mean number of unmasked steps or pixels in an example."""
        return self.head.count_positions()

    def compute_losses(self, t: Tensor, xis: list[Tensor]) -> Tensor:
        """Return each example's loss, given the targets `t` of the untransformed inputs."""
        return evaluation.compute_example_losses(self.head, self.transform(t, None, xis)[0])


class _SpatialTarget(Target):
    is_transformed = True

    def __init__(self, head: OutputHead, inputs: TransformedInputs) -> None:
        super().__init__(head)
        chains = list(map(_list_geometric_leaves, inputs.transforms))
        if len(set(filter(None, chains))) > 1:
            raise ValueError(
                "The inputs have different geometric transforms, and a map or points can follow "
                'only one. Give them the same transform object, or pass `targets="fixed"`.'
            )
        self._index = next(index for index, chain in enumerate(chains) if chain)
        self._transform, self._x = inputs.get_pairs()[self._index]
        self._input_grid = self._transform.get_grid(self._x)

    def _call_transform(self, method: Callable, kind: str, y: Tensor, xis: list[Tensor]) -> Tensor:
        xi = xis[self._index]
        return method(kind, cast_like(upcast_to_float32(y), xi), xi, self._x)


class PointTarget(_SpatialTarget):
    """Coordinates in pixels, with the last axis first: (x, y) in an image."""

    def transform(self, t: Tensor, weights: Tensor, xis: list[Tensor]) -> tuple[Tensor, Tensor]:
        return self._map_points(self._transform.transform_target, t, xis), weights

    def compute_tangent(self, y: Tensor, direction: list[Tensor]) -> Tensor:
        return cast_like(self._map_points(self._transform.compute_target_tangent, y, direction), y)

    def _map_points(self, method: Callable, points: Tensor, xis: list[Tensor]) -> Tensor:
        rank, shape = self._input_grid.rank, tuple(self.head.y.shape)
        if rank > 1 and (shape[-1] % rank if len(shape) == 2 else shape[-1] != rank):
            raise ValueError(
                f"Points must have shape (batch, P, {rank}) or (batch, {rank} P). Received an "
                f"output of shape {shape}."
            )
        rows = ops.reshape(points, (ops.shape(points)[0], -1, rank))
        return ops.reshape(self._call_transform(method, "points", rows, xis), ops.shape(points))


class MapTarget(_SpatialTarget):
    """A value or a class at each position of the input, at any resolution."""

    def __init__(self, head: OutputHead, inputs: TransformedInputs) -> None:
        super().__init__(head, inputs)
        rank, shape = self._input_grid.rank, tuple(head.y.shape)
        if len(shape) - rank not in (1, 2):
            raise ValueError(
                f"A map must have the input's {rank} spatial axes, and optional channels. "
                f"Received an output of shape {shape}."
            )
        # The channels are on the class axis, or else on whichever side fits the input's grid.
        layouts = [Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST]
        is_first = head.spec.channel_axis == 1 < len(shape) - 1
        if head.spec.is_categorical:
            layouts = [layouts[is_first]]
        elif is_first or self._input_grid.layout is Layout.CHANNELS_FIRST:
            layouts.reverse()
        has_channels = len(shape) == rank + 2
        grids = [
            Grid(o.get_spatial_shape(shape) if has_channels else shape[1:], o) for o in layouts
        ]
        self._grid = next(filter(self._covers_input, grids), grids[0])
        if rank > 1 and not has_channels and not self._covers_input(self._grid):
            raise ValueError(
                f"An output of shape {shape} does not cover the input's spatial shape, "
                f"{self._input_grid.shape}. Reshape a flattened map to its spatial axes."
            )

    def is_unambiguous(self) -> bool:
        """Return whether the output's shape alone identifies it as a map."""
        # A shorter signal may be a forecast, and an output without channels a list of points.
        if self._grid.rank > 1 and self._grid.has_channels(self.head.y):
            return self._covers_input(self._grid)
        return self._grid.shape == self._input_grid.shape

    def transform(self, t: Tensor, weights: Tensor, xis: list[Tensor]) -> tuple[Tensor, Tensor]:
        grid, method = self._grid, self._transform.transform_target
        y = grid.to_channels_last(t) if len(t.shape) - grid.rank in (1, 2) else t
        if not are_shapes_compatible(tuple(y.shape[1:-1]), grid.shape):
            raise ValueError(
                f"Targets of shape {tuple(t.shape)} are not a map like the output, "
                f'{tuple(self.head.y.shape)}. If they are invariant, pass `targets="fixed"`.'
            )
        y = self._call_transform(method, "labels" if self._has_labels(y) else "values", y, xis)
        mask = self._make_step_mask()
        if weights is not None:
            weights = cast_like(weights, mask)
            is_map = len(weights.shape) > grid.rank
            weights = grid.to_channels_last(weights) if is_map else weights
            mask *= append_axes(weights, grid.rank + 2)
        weights = self._call_transform(method, "weights", mask, xis)[..., 0]
        return grid.restore_layout(y, t), weights

    def compute_tangent(self, y: Tensor, direction: list[Tensor]) -> Tensor:
        method, values = self._transform.compute_target_tangent, self._grid.to_channels_last(y)
        tangent = self._call_transform(method, "values", values, direction)
        return cast_like(self._grid.restore_layout(tangent, y), y)

    def make_tangent_mask(self) -> Tensor:
        # A central difference needs both neighbors on each axis.
        leaves, mask = _list_geometric_leaves(self._transform), self._make_step_mask()
        is_periodic = all(isinstance(leaf, Warp) and leaf.fill.mode == "wrap" for leaf in leaves)
        fill = Fill("wrap" if is_periodic else "constant")
        neighbors = (get_neighbors(mask, axis, fill) for axis in range(self._grid.rank))
        mask = functools.reduce(ops.multiply, itertools.chain(*neighbors), mask)
        return self._grid.restore_layout(mask, self.head.y)

    def broadcast_weights(self, weights: Tensor) -> Tensor:
        if len(weights.shape) != self._grid.rank + 1:
            return super().broadcast_weights(weights)
        return self._grid.restore_layout(upcast_to_float32(weights)[..., None], self.head.y)

    def supports_position_weights(self, t: Tensor, weights: Tensor) -> bool:
        if self._grid.layout is Layout.CHANNELS_FIRST and not self.head.spec.is_categorical:
            return False  # The loss reduces the last axis, which is a spatial one.
        return evaluation.supports_position_weights(self.head, t, weights)

    def mask_output(self, weights: Tensor, t: Tensor, y: Tensor) -> Tensor:
        is_dense = tuple(t.shape[1:]) == tuple(y.shape[1:])
        is_weighted = self._grid.restore_layout(weights[..., None], y) > 0
        return ops.where(is_weighted, y, cast_like(t, y) if is_dense else ops.stop_gradient(y))

    def count_positions(self) -> Tensor:
        return ops.mean(sum_per_example(self._make_step_mask()))

    def compute_losses(self, t: Tensor, xis: list[Tensor]) -> Tensor:
        (t, weights), spec, y = self.transform(t, None, xis), self.head.spec, self.head.y
        if self.supports_position_weights(t, weights):
            return evaluation.compute_example_losses(self.head, t, weights)
        if spec.likelihood or spec.is_regression:  # These losses are elementwise.
            t, y = map(self._grid.to_channels_last, (t, y))
        else:
            y, weights = self.mask_output(weights, t, y), None
        return evaluation.compute_example_losses(OutputHead(ModelOutput(y), spec), t, weights)

    def _has_labels(self, t: Tensor) -> bool:
        """Return whether the loss reads the channels-last targets `t` as class labels."""
        spec, y = self.head.spec, self.head.y
        if spec.is_classifier or spec.is_regression or spec.loss is None:
            return spec.is_classifier
        if self._grid.has_channels(y) and t.shape[-1] != y.shape[self._grid.layout.channel_axis]:
            return True  # Class indices.
        shape = (y.shape[0] or 2, *(n or 32 for n in y.shape[1:]))
        return _is_logit_loss(spec.loss, shape, self._grid)

    def _covers_input(self, grid: Grid) -> bool:
        """Return whether `grid` is that of the input, upsampled or downsampled by one integer."""
        pairs = list(zip(grid.shape, self._input_grid.shape, strict=True))
        return any(
            all(_is_downsampled(pair[::order], factor) for pair in pairs)
            for factor in range(1, max(n or 1 for pair in pairs for n in pair) + 1)
            for order in (1, -1)
        )

    def _make_step_mask(self) -> Tensor:
        """Return a one-channel map that is 0 at the masked steps of a sequence, and else 1."""
        ones = ops.ones_like(upcast_to_float32(self._grid.to_channels_last(self.head.y)[..., 0]))
        return (apply_mask(ones, self.head.y) if self._grid.rank == 1 else ones)[..., None]


def validate_target_kinds(targets: Nest) -> Nest:
    for kind in keras.tree.flatten(targets):
        if kind != STORED_AUTO_KIND:
            validate_choice("targets", kind, ("auto", "fixed", "map", "points"))
    return targets


def resolve_targets(
    model: StatelessModel,
    heads: list[OutputHead],
    inputs: TransformedInputs,
    targets: Nest,
    on: str = "auto",
) -> list[Target]:
    """Return the `Target` of each output, given the arguments `targets` and `on`."""

    def resolve_target(head: OutputHead, kind: str | None) -> Target:
        if kind == "fixed" or not any(map(_list_geometric_leaves, inputs.transforms)):
            return Target(head)
        if kind in ("map", "points"):
            return (MapTarget if kind == "map" else PointTarget)(head, inputs)
        return _infer_target(head, inputs, allow_points=kind != STORED_AUTO_KIND and on != "logits")

    kinds = model.match_outputs(validate_target_kinds(targets))
    num_matched = sum(map(bool, kinds[: len(heads)]))
    if keras.tree.is_nested(targets) and len(keras.tree.flatten(targets)) != num_matched:
        raise ValueError(
            f"`targets` must have the structure of the outputs. Received: targets={targets!r}"
        )
    return list(map(resolve_target, heads, kinds + [None] * len(heads)))


def compute_example_losses(targets: list[Target], ts: list[Tensor], xis: list[Tensor]) -> Tensor:
    """Return each example's loss for the inputs at `xis`, summed over the outputs."""
    pairs = [pair for pair in zip(targets, ts, strict=True) if pair[0].head.spec.loss is not None]
    return sum(target.compute_losses(t, xis) for target, t in pairs)


def _infer_target(head: OutputHead, inputs: TransformedInputs, allow_points: bool) -> Target:
    """Return the target that the output's shape and loss imply, and raise if they leave it open."""
    shape, spec = tuple(head.y.shape[1:]), head.spec
    grids = {t: t.get_grid(x) for t, x in inputs.get_pairs() if _list_geometric_leaves(t)}
    is_vector = all(n == 1 for n in shape[:-1])
    # A vector is a map only of a signal of the same length, and not if it scores classes.
    is_excluded = is_vector and (len(shape) != 1 or shape == (1,) or spec.is_categorical)
    has_map_rank = any(len(shape) == g.rank + 1 or shape == g.shape for g in grids.values())
    if has_map_rank and not is_excluded and (target := MapTarget(head, inputs)).is_unambiguous():
        return target

    is_discrete = spec.is_classifier or spec.is_categorical or isinstance(spec.likelihood, Poisson)
    outputs_per_target = 2 if isinstance(spec.loss, HeteroscedasticLikelihood) else 1
    size = math.prod(n or 0 for n in shape) // outputs_per_target
    fits_points = any(
        size % grid.rank == 0 and any(leaf.moves_positions for leaf in transform.leaves())
        for transform, grid in grids.items()
    )
    if is_vector and not (allow_points and fits_points and not is_discrete):
        return Target(head)
    raise ValueError(
        f"An output of shape {tuple(head.y.shape)} may or may not move with the input. Pass "
        '`targets="points"` if it holds coordinates, `"map"` if it has a value for each position, '
        'or `"fixed"` if it is invariant, as class scores and most measurements are.'
    )


@functools.lru_cache(maxsize=16)
def _is_logit_loss(loss: Callable, shape: tuple[int, ...], grid: Grid) -> bool:
    """Return whether `loss` rewards exceeding one-hot targets. A regression loss never does."""

    def compare_losses() -> bool:
        scores = ops.array(np.random.default_rng(0).normal(size=shape), "float32")
        values = grid.to_channels_last(scores)
        threshold = ops.max(values, -1, keepdims=True) if values.shape[-1] > 1 else 0.0
        t = grid.restore_layout(cast_like(values >= threshold, values), scores)
        return bool(ops.mean(loss(t, 2 * t - 0.5)) < ops.mean(loss(t, t)) - 1e-5)

    return run_eagerly(compare_losses)


def _list_geometric_leaves(transform: Transform) -> tuple[Transform, ...]:
    """Return the leaves of `transform` that move positions, or do not declare whether they do."""
    return tuple(leaf for leaf in transform.leaves() if leaf.moves_positions is not False)


def _is_downsampled(sizes: tuple, factor: int) -> bool:
    small, large = sizes
    return small == large if small is None or large is None else abs(small - large / factor) < 1
