"""Tracing which channels of a network can only be removed together, and what each one costs.

A *unit* is a neuron, a filter or an attention head, together with every channel that carries its
value: through normalization and pooling, into several indices of a flattened vector, or into a sum,
which merges it with the other term's unit. A *keep mask* holds one boolean for each unit.
"""

import dataclasses
from collections.abc import Container, Sequence

import keras
import numpy as np

from keras_bayesreg._model import traversal
from keras_bayesreg._model.input_specs import align_inputs
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like
from keras_bayesreg.compression.pruning.channel_maps import ChannelMap, infer_channel_map
from keras_bayesreg.compression.pruning.graph import Graph, Node
from keras_bayesreg.compression.pruning.multiply_adds import record_macs
from keras_bayesreg.compression.pruning.prunable_layers import (
    PrunableLayer,
    PrunableLinear,
    UnitsByDimension,
    describe_layer,
)
from keras_bayesreg.compression.pruning.unit_registry import UnitRegistry


@dataclasses.dataclass(eq=False)
class LayerUnits:
    """The units of one prunable layer.

    Attributes:
        description: How the layer is pruned.
        nodes: Its calls.
        ids: The unit at each index of each dimension.
        feature_ids: A unit of its own for each input, if the layer can gather a subset of them.
    """

    description: PrunableLayer
    nodes: list[Node]
    ids: UnitsByDimension
    feature_ids: np.ndarray | None = None

    def get_id_arrays(self, dimension: str) -> list[np.ndarray]:
        """Return arrays of unit ids. An index of `dimension` stays if all its units are kept."""
        if dimension == "inputs" and self.feature_ids is not None:
            return [self.ids[dimension], self.feature_ids]
        return [self.ids[dimension]]

    def get_mask(self, dimension: str, keep_mask: np.ndarray) -> np.ndarray:
        return keep_mask[np.stack(self.get_id_arrays(dimension))].all(axis=0)


class UnitGraph:
    """The units of a model for which `is_functional` holds.

    Args:
        model: A clone of the model, without priors.
        x: Example inputs, which determine the sizes that `model` leaves open.
        kept_layers: The layers that must not change.

    Attributes:
        values: Each tensor on `example_batch`, by the id of its placeholder.
        macs: The multiply-adds of each node, for one example.
        layers: The `LayerUnits` of each prunable layer.
        channel_maps: The `ChannelMap` of each node without weights that has one.
        is_fixed: Whether each unit is an input or output of the model or of an unsupported node.
    """

    def __init__(
        self, model: keras.Model, x: Nest, kept_layers: Container[keras.Layer] = ()
    ) -> None:
        self.model, self.graph = model, Graph(model, kept_layers)
        self.example_batch = _make_example_batch(self.graph.inputs, x)
        self.num_examples = len(keras.tree.flatten(self.example_batch)[0])
        self.macs: dict[Node, int] = {}
        self.layers: dict[keras.Layer, LayerUnits] = {}
        self.channel_maps: dict[Node, ChannelMap] = {}
        self._ids: dict[int, np.ndarray] = {}
        with make_stateless_scope(model):
            self.outputs, self.values = self.graph.run(self.example_batch, self._count_call)
            self.is_fixed = self._trace_units(kept_layers)
        self._add_feature_units()

    def get_ids(self, placeholder: Tensor) -> np.ndarray:
        """Return the unit of each channel of a tensor of the graph."""
        return self._ids[id(placeholder)]

    def get_input_values(self, node: Node) -> list[Tensor]:
        return [self.values[id(x)] for x in node.inputs]

    def _count_call(self, node: Node, inputs: list[Tensor]) -> Nest:
        with record_macs(node.operation) as counts:
            result = node(inputs)
        self.macs[node] = sum(counts) // self.num_examples
        return result

    def _trace_units(self, kept_layers: Container[keras.Layer]) -> np.ndarray:
        registry, descriptions = UnitRegistry(), self._describe_layers(kept_layers)

        def create_fixed_units(placeholders: list[Tensor]) -> None:
            for x in placeholders:
                self._ids[id(x)] = registry.create_units(self._count_channels(x), is_fixed=True)

        create_fixed_units(keras.tree.flatten(self.graph.inputs))
        for node in self.graph.nodes:
            layer, inputs = node.operation, list(map(self.get_ids, node.inputs))
            is_stateless = not getattr(layer, "weights", None) and layer not in kept_layers
            if layer in descriptions:
                ids = descriptions[layer].assign_units(inputs, registry)
                units = self.layers.setdefault(layer, LayerUnits(descriptions[layer], [], ids))
                units.nodes.append(node)
                for dimension in ids:  # All calls of a shared layer lose the same indices.
                    registry.tie_units(units.ids[dimension], ids[dimension])
                self._ids[id(node.result)] = ids["outputs"]
            elif is_stateless and (
                channel_map := infer_channel_map(node, self.get_input_values(node))
            ):
                self.channel_maps[node] = channel_map
                if channel_map is ChannelMap.CHANNELWISE:  # A single channel is broadcast.
                    inputs = [ids for ids in inputs if len(ids) == max(map(len, inputs))]
                terms = channel_map.map_channels(inputs, self._count_channels(node.result))
                registry.tie_units(*terms)
                self._ids[id(node.result)] = terms[0]
            else:
                registry.fix_units(*inputs)
                create_fixed_units(node.outputs)
        registry.fix_units(*map(self.get_ids, keras.tree.flatten(self.graph.outputs)))

        merged_ids, is_fixed = registry.merge_units()
        self._ids = {key: merged_ids[ids] for key, ids in self._ids.items()}
        for units in self.layers.values():
            units.ids = {dimension: merged_ids[ids] for dimension, ids in units.ids.items()}
        return is_fixed

    def _describe_layers(
        self, kept_layers: Container[keras.Layer]
    ) -> dict[keras.Layer, PrunableLayer]:
        """Describe the prunable layers: those with no call that is unsupported or hidden."""
        layers = {node.operation for node in self.graph.nodes}
        descriptions = {layer: d for layer in layers if (d := describe_layer(layer))}
        for node in self.graph.nodes:
            description = descriptions.get(node.operation)
            if not (
                description
                and node.operation not in kept_layers
                and not keras.tree.is_nested(node.result)
                and description.is_supported([x.shape for x in node.inputs])
            ):
                for layer in _list_sublayers(node.operation):
                    descriptions.pop(layer, None)
        return descriptions

    def _add_feature_units(self) -> None:
        """Let a linear layer drop single inputs that are not units: pixels or flattened positions.

        The gather is cheap only on a vector or on an input of the model.
        """
        input_ids = set(map(id, keras.tree.flatten(self.graph.inputs)))
        for units in self.layers.values():
            if not is_plain_linear(units):
                continue
            x, ids = units.nodes[0].inputs[0], units.ids["inputs"]
            has_own_units = len(set(ids)) == len(ids) and not self.is_fixed[ids].any()
            if (len(x.shape) == 2 or id(x) in input_ids) and not has_own_units:
                units.feature_ids = len(self.is_fixed) + np.arange(len(ids))
                self.is_fixed = np.append(self.is_fixed, np.zeros(len(ids), bool))

    def _count_channels(self, placeholder: Tensor) -> int:
        shape: Sequence[int] = getattr(self.values[id(placeholder)], "shape", ())
        return shape[-1] if len(shape) > 1 else 1


def is_plain_linear(units: LayerUnits) -> bool:
    """Return whether a layer is dense or an ungrouped convolution, and is called once."""
    description = units.description
    is_linear = type(description) is PrunableLinear and description.num_groups == 1
    return is_linear and len(units.nodes) == 1


def _list_sublayers(operation: keras.Operation) -> list[keras.Layer]:
    return traversal.list_layers(operation) if isinstance(operation, keras.Layer) else []


def _make_example_batch(inputs: Nest, x: Nest) -> Nest:
    """Convert the first examples of `x` to the structure, ranks and dtypes of `inputs`."""
    batch_size = keras.tree.flatten(inputs)[0].shape[0] or 2

    def convert_leaf(spec: Tensor, array: np.ndarray) -> Tensor:
        array = array[np.arange(batch_size) % len(array)]
        return cast_like(array[..., None] if array.ndim < len(spec.shape) else array, spec)

    return keras.tree.pack_sequence_as(inputs, list(map(convert_leaf, *align_inputs(inputs, x))))
