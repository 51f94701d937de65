"""Matching transforms to the inputs of a model."""

import copy
from collections.abc import Iterator

import keras
from keras import ops

from keras_bayesreg._model.input_specs import build_for_inputs
from keras_bayesreg._model.masking import detect_padding
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import convert_to_float, flatten_non_none, is_float
from keras_bayesreg.layers.compose import split_parameters
from keras_bayesreg.layers.derivatives import make_unit_vectors
from keras_bayesreg.layers.transform import Transform


def validate_transforms(transform: Nest) -> None:
    """Require a nest of one or more transforms. It may hold None for untransformed inputs."""
    leaves = flatten_non_none(transform)
    if not leaves or not all(isinstance(leaf, Transform) for leaf in leaves):
        raise ValueError(
            "`transform` must be a `kbr.layers.Transform`, or a list or dict of them with the "
            f"structure of the inputs. Received: transform={transform!r}"
        )


class TransformedInputs:
    """A batch and the transforms of its tensors. The constructor builds `model` if necessary.

    Each `xis` or `direction` is a list with one tensor of shape (batch, K) for each transform.

    Attributes:
        batch: The whole batch, unchanged.
        transforms: The transforms.
        indices: The index of each transform's tensor in the flattened batch.
        tensors: Those tensors, as floats and with their padding filled in.
    """

    def __init__(self, x: Nest, transform: Nest, model: keras.Model) -> None:
        validate_transforms(transform)
        paths = [path for path, _ in keras.tree.flatten_with_path(x)]
        by_path = {path: t for path, t in keras.tree.flatten_with_path(transform) if t is not None}
        if len(paths) == 1 and list(by_path) == [()]:
            by_path = {paths[0]: transform}
        if not set(by_path) <= set(paths):
            raise ValueError(
                "`transform` must specify which input each transform acts on: a list like the list "
                "of inputs, with None for untransformed ones, or a dict with some of their keys. "
                "To apply several to one input, use `Compose`. Received inputs at "
                f"{paths} and transforms at {list(by_path)}."
            )
        self.indices = tuple(map(paths.index, by_path))
        self.transforms: list[Transform] = list(by_path.values())
        _validate_input_dtypes(model, paths, self.indices)
        leaves = enumerate(keras.tree.flatten(x))
        float_batch = keras.tree.pack_sequence_as(
            x, [convert_to_float(leaf) if i in self.indices else leaf for i, leaf in leaves]
        )
        build_for_inputs(model, float_batch)
        self._paddings = [detect_padding(model, float_batch, index) for index in self.indices]
        self._set_batch(x)

    @property
    def batch_size(self) -> Tensor:
        return ops.shape(self.tensors[0])[0]

    def with_batch(self, x: Nest) -> TransformedInputs:
        """Return the same transforms on another batch of the same structure."""
        inputs = copy.copy(self)
        inputs._set_batch(x)
        return inputs

    def replace_tensors(self, tensors: list[Tensor]) -> Nest:
        """Return the whole batch, with `tensors` replacing the transformed inputs."""
        leaves = keras.tree.flatten(self.batch)
        for index, padding, tensor in zip(self.indices, self._paddings, tensors, strict=True):
            leaves[index] = (
                padding.restore_padding(convert_to_float(leaves[index]), tensor)
                if padding
                else tensor
            )
        return keras.tree.pack_sequence_as(self.batch, leaves)

    def get_pairs(self) -> list[tuple[Transform, Tensor]]:
        return list(zip(self.transforms, self.tensors, strict=True))

    def get_scales(self) -> list[Tensor]:
        return [transform.scales(x) for transform, x in self.get_pairs()]

    def count_parameters(self) -> int | None:
        """Return K, summed over the transforms, or None if it depends on an unknown shape."""
        sizes = [scales.shape[0] for scales in self.get_scales()]
        return None if None in sizes else sum(sizes)

    def apply_transforms(self, xis: list[Tensor]) -> Nest:
        """Return the whole batch, with each transform applied at its ξ."""
        pairs = zip(self.get_pairs(), xis, strict=True)
        return self.replace_tensors([transform.apply_to(x, xi) for (transform, x), xi in pairs])

    def compute_tangents(self, direction: list[Tensor]) -> list[Tensor]:
        """Return Σ_j direction_j τ_j for each of `tensors`."""
        return [t.tangent(x, v) for (t, x), v in zip(self.get_pairs(), direction, strict=True)]

    def sample_parameters(self) -> list[Tensor]:
        return self.tie_parameters([transform.sample(x) for transform, x in self.get_pairs()])

    def sample_parameter_direction(self, seed: keras.random.SeedGenerator) -> list[Tensor]:
        """Return ±σ_j in every entry, with independent signs, so that cross terms average to 0."""

        def sample_signs(scales: Tensor) -> Tensor:
            shape = (self.batch_size, ops.shape(scales)[0])
            is_positive = keras.random.uniform(shape, seed=seed, dtype="float32") < 0.5
            return ops.where(is_positive, scales, -scales)

        return self.tie_parameters(list(map(sample_signs, self.get_scales())))

    def iterate_directions(self) -> Iterator[list[Tensor]]:
        """Yield σ_j e_j for each of the K unit vectors e_j."""
        pairs = zip(self.get_scales(), self.tensors, strict=True)
        bases = [[unit * scales for unit in make_unit_vectors(scales, x)] for scales, x in pairs]
        for index, basis in enumerate(bases):
            for vector in basis:
                direction = [vector if i == index else 0 * b[0] for i, b in enumerate(bases)]
                yield self.tie_parameters(direction)

    def tie_parameters(self, xis: list[Tensor]) -> list[Tensor]:
        """Give a geometric transform that several inputs share its first ξ on all of them."""
        warps = [{leaf for leaf in t.leaves() if leaf.moves_positions} for t in self.transforms]
        if sum(map(len, warps)) == len(set().union(*warps)):
            return xis
        first_xis: dict[Transform, Tensor] = {}
        tied_xis = []
        for (transform, x), xi in zip(self.get_pairs(), xis, strict=True):
            pairs = split_parameters(transform, xi, x)
            tied_xis.append(ops.concatenate([first_xis.get(*pair) for pair in pairs], axis=1))
            first_xis = {
                leaf: leaf_xi for leaf, leaf_xi in pairs if leaf.moves_positions
            } | first_xis
        return tied_xis

    def _set_batch(self, x: Nest) -> None:
        self.batch, leaves = x, keras.tree.flatten(x)
        tensors = (convert_to_float(leaves[index]) for index in self.indices)
        pairs = zip(self._paddings, tensors, strict=True)
        self.tensors = [padding.fill_forward(x) if padding else x for padding, x in pairs]


def _validate_input_dtypes(model: keras.Model, paths: list[tuple], indices: tuple) -> None:
    """Raise if `model` would cast one of the inputs at `indices` back to integers."""
    specs = getattr(unwrap_model(model), "inputs", None) or []
    specs_by_path = {(spec.name,): spec for spec in specs}
    for index in indices if len(specs) == len(paths) else ():
        if not is_float(spec := specs_by_path.get(paths[index], specs[index])):
            raise ValueError(
                f"Input '{spec.name}' of model '{model.name}' is declared as {spec.dtype}, which "
                "would round the transformed values. Declare it as float32; the data can keep its "
                "dtype."
            )
