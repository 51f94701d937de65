"""Transforms in sequence."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._types import Config, Shape, Tensor
from keras_bayesreg._utils.layout import Grid
from keras_bayesreg._utils.validation import validate_non_negative
from keras_bayesreg.layers.builtin import ClosedFormTransform, SpatialTransform
from keras_bayesreg.layers.transform import Transform
from keras_bayesreg.layers.warp import Warp, WarpChain


@keras.saving.register_keras_serializable("keras_bayesreg")
class Compose(ClosedFormTransform):
    """Apply transforms in order. Its ξ, `stddevs` and tangents are theirs, concatenated.

    Adjacent geometric transforms with the same `fill_mode` are resampled once, which is faster and
    blurs less than resampling for each.

    Args:
        transforms: The transforms. Each keeps its own `distribution`.
        seed: Seeds the transforms that have no seed of their own.

    Example:
        >>> transforms = [kbr.layers.Translation(0.1, rank=2), kbr.layers.Rotation(0.2, rank=2)]
        >>> kbr.layers.Compose(transforms).stddevs.tolist()
        [0.1, 0.1, 0.2]
    """

    def __init__(self, transforms: Sequence[Transform], **kwargs: Any) -> None:
        is_list = isinstance(transforms, list | tuple) and len(transforms) > 0
        if not is_list or not all(isinstance(transform, Transform) for transform in transforms):
            raise ValueError(
                "`transforms` must be a list of one or more `Transform`s. "
                f"Received: transforms={transforms!r}"
            )
        if "distribution" in kwargs:
            raise ValueError("Pass `distribution` to each of the `transforms`, not to Compose.")
        super().__init__(**kwargs)
        self.transforms = list(transforms)
        leaves = self.leaves()
        self.distribution = leaves[0].distribution
        # One random call for all is much faster than one for each, where the two are equivalent.
        self._samples_jointly = all(
            type(t).sample is Transform.sample
            and t.seed is None
            and t.distribution == self.distribution
            for t in leaves
        )
        if self.seed is not None and not self._samples_jointly:
            seeds = np.random.default_rng(self.seed).integers(2**30, size=len(leaves))
            for transform, seed in zip(leaves, seeds, strict=True):
                if transform.seed is None:
                    transform.seed = int(seed)
                    transform.seed_generator.state.assign([transform.seed, 0])

    @property
    def stddevs(self) -> Any:
        stddevs = [transform.stddevs for transform in self.transforms]
        return None if any(values is None for values in stddevs) else np.hstack(stddevs)

    @stddevs.setter
    def stddevs(self, value: Any) -> None:
        value = validate_non_negative("stddevs", value, max_ndim=1)
        if self.stddevs is None or value.shape != self.stddevs.shape:
            raise ValueError(
                "`stddevs` must have one entry for each parameter of the `transforms`, whose "
                f"number may be known only after a first call. Received: stddevs={value.tolist()}"
            )
        ends = np.cumsum([np.size(transform.stddevs) for transform in self.transforms])
        for transform, values in zip(self.transforms, np.split(value, ends[:-1]), strict=True):
            transform.stddevs = values

    def __repr__(self) -> str:
        return "Compose([\n" + "".join(f"    {leaf!r},\n" for leaf in self.leaves()) + "])"

    def build(self, input_shape: Shape) -> None:
        for transform in self.transforms:
            if not transform.built:
                transform.build(input_shape)

    def scales(self, x: Tensor) -> Tensor:
        x = self._convert_inputs(x)
        is_static = all(type(t).scales is Transform.scales for t in self.leaves())  # Not `Noise`.
        if is_static and self.stddevs is not None:
            return super().scales(x)
        return ops.concatenate([transform.scales(x) for transform in self.transforms])

    def sample(self, x: Tensor) -> Tensor:
        x = self._convert_inputs(x)
        if self._samples_jointly:
            return super().sample(x)
        return ops.concatenate([transform.sample(x) for transform in self.transforms], axis=1)

    def leaves(self) -> list[Transform]:
        """Return the transforms in order, with nested compositions flattened."""
        nested = (t.leaves() if isinstance(t, Compose) else [t] for t in self.transforms)
        return list(itertools.chain.from_iterable(nested))

    def get_grid(self, x: Tensor) -> Grid:
        spatial = next((leaf for leaf in self.leaves() if isinstance(leaf, SpatialTransform)), None)
        return spatial.get_grid(x) if spatial else super().get_grid(x)

    def transform_target(self, kind: str, y: Tensor, xi: Tensor, x: Tensor) -> Tensor:
        def apply_stages(y: Tensor, xi: Tensor, x: Tensor) -> Tensor:
            for leaf, leaf_xi, chain in self._group_stages(x, xi, for_targets=True):
                y = (
                    chain.transform_target(kind, y, x)
                    if chain
                    else leaf.transform_target(kind, y, leaf_xi, x)
                )
            return y

        return self._run_kernel(kind, apply_stages, y, xi, x)

    def compute_target_tangent(self, kind: str, y: Tensor, direction: Tensor, x: Tensor) -> Tensor:
        tangents = (
            chain.compute_target_tangent(kind, y, x)
            if chain
            else leaf.compute_target_tangent(kind, y, v, x)
            for leaf, v, chain in self._group_stages(x, direction, for_targets=True)
        )
        return sum(tangents, ops.zeros_like(y))

    def get_config(self) -> Config:
        config = super().get_config()
        del config["distribution"]
        return {**config, "transforms": keras.saving.serialize_keras_object(list(self.transforms))}

    @classmethod
    def from_config(cls, config: Config) -> Compose:
        transforms = keras.saving.deserialize_keras_object(config["transforms"])
        return cls(**{**config, "transforms": transforms})

    def _compute_transform(self, x: Tensor, xi: Tensor) -> Tensor:
        for leaf, leaf_xi, chain in self._group_stages(x, xi):
            x = chain.transform_input(x) if chain else leaf.transform(x, leaf_xi)
        return x

    def _compute_tangent(self, x: Tensor, direction: Tensor) -> Tensor:
        stages = self._group_stages(x, direction)
        return sum(
            chain.compute_tangent(x) if chain else leaf.tangent(x, v) for leaf, v, chain in stages
        )

    def _compute_drift(self, x: Tensor) -> Tensor:
        return sum(transform.drift(x) for transform in self.transforms)

    def _group_stages(
        self, x: Tensor, xi: Tensor, for_targets: bool = False
    ) -> Iterator[tuple[Transform, Tensor, WarpChain | None]]:
        """Yield each stage's first leaf and its ξ, and a chain if the stage joins several warps."""

        def get_key(pair: tuple[Transform, Tensor]) -> Any:
            leaf = pair[0]
            return (leaf.rank, leaf.data_format, leaf.fill) if isinstance(leaf, Warp) else object()

        pairs = split_parameters(self, xi, x)
        pairs = [pair for pair in pairs if not for_targets or pair[0].moves_positions is not False]
        for _, group in itertools.groupby(pairs, get_key):
            leaves, xis = zip(*group, strict=True)
            yield leaves[0], xis[0], WarpChain(leaves, xis) if len(leaves) > 1 else None


def split_parameters(transform: Transform, xi: Tensor, x: Tensor) -> list[tuple[Transform, Tensor]]:
    """Pair each leaf of `transform` with its columns of `xi`."""
    leaves = transform.leaves()
    ends = itertools.accumulate((ops.shape(leaf.scales(x))[0] for leaf in leaves), initial=0)
    bounds = itertools.pairwise(ends)
    return [(leaf, xi[:, start:stop]) for leaf, (start, stop) in zip(leaves, bounds, strict=True)]
