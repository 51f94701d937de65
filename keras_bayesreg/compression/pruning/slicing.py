"""Building the network that has only the kept units, and moving weights to and from it."""

from collections.abc import Container, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_bayesreg._model import cloning, traversal
from keras_bayesreg._model.placeholders import copy_placeholders
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg.compression.pruning.channel_maps import resize_operation
from keras_bayesreg.compression.pruning.graph import Node
from keras_bayesreg.compression.pruning.prunable_layers import name_weights
from keras_bayesreg.compression.pruning.units import LayerUnits, UnitGraph


class SlicedModel:
    """A network with only the kept units. Its new layers hold no meaningful weights yet.

    Args:
        units: The units of the full network.
        keep_mask: Whether each unit stays.
        biased_layers: Layers of the full network whose replacements need a bias.

    Attributes:
        model: The network. It shares the layers that lose nothing with the full one.
        replacements: The new layer for each one that changes.
    """

    def __init__(
        self, units: UnitGraph, keep_mask: np.ndarray, biased_layers: Container[keras.Layer] = ()
    ) -> None:
        self._units, self._keep_mask, self._biased_layers = units, keep_mask, biased_layers
        self.replacements: dict[keras.Layer, keras.Layer] = {}
        inputs = copy_placeholders(units.graph.inputs)
        outputs = self._name_outputs(units.graph.run(inputs, self._call_node)[0])
        self.model = keras.Model(inputs, outputs, name=units.model.name)

    def gather_weights(self, full_weights: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the weights of `model` as slices of the full network's. An added bias is zero."""
        slices = _find_weight_slices(self._units, self._keep_mask)
        return [
            np.zeros(weight.shape, weight.dtype)
            if index is None
            else full_weights[index][slices.get(index, ...)]
            for weight, index in zip(self.model.weights, self._find_source_indices(), strict=True)
        ]

    def scatter_weights(
        self, weights: Sequence[np.ndarray], full_weights: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return `full_weights` with `weights` in the kept slices, and zeros elsewhere."""
        result, slices = list(full_weights), _find_weight_slices(self._units, self._keep_mask)
        for values, index in zip(weights, self._find_source_indices(), strict=True):
            if index is not None:
                result[index] = np.zeros_like(result[index])
                result[index][slices.get(index, ...)] = values
        return result

    def _find_source_indices(self) -> list[int | None]:
        """Return the index in the full network of each weight of `model`."""
        indices = {id(weight): index for index, weight in enumerate(self._units.model.weights)}
        for layer, replacement in self.replacements.items():
            sources = name_weights(layer)
            for name, weight in name_weights(replacement).items():
                if name in sources:
                    indices[id(weight)] = indices[id(sources[name])]
        return [indices.get(id(weight)) for weight in self.model.weights]

    def _call_node(self, node: Node, inputs: list[Tensor]) -> Nest:
        if layer_units := self._units.layers.get(node.operation):
            if layer_units.feature_ids is not None:
                inputs = [self._gather_features(layer_units, inputs[0])]
            return node(inputs, self._get_replacement(layer_units))
        channel_map = self._units.channel_maps.get(node)
        if channel_map and not self._keep_mask[self._units.get_ids(node.result)].all():
            return node(inputs, resize_operation(node, channel_map, inputs))
        return node(inputs)

    def _gather_features(self, layer_units: LayerUnits, x: Tensor) -> Tensor:
        is_present = self._keep_mask[layer_units.ids["inputs"]]
        is_read = layer_units.get_mask("inputs", self._keep_mask)[is_present]
        return x if is_read.all() else ops.take(x, np.flatnonzero(is_read).astype("int32"), axis=-1)

    def _get_replacement(self, layer_units: LayerUnits) -> keras.Layer:
        layer = layer_units.description.layer
        masks = {d: layer_units.get_mask(d, self._keep_mask) for d in layer_units.ids}
        if all(mask.all() for mask in masks.values()):
            return layer
        if layer not in self.replacements:
            with cloning.ignore_lambda_warning():
                config = {k: v for k, v in layer.get_config().items() if not k.startswith("lora_")}
            sizes = {dimension: int(mask.sum()) for dimension, mask in masks.items()}
            config |= layer_units.description.get_config_updates(sizes)
            config |= {"use_bias": True} if layer in self._biased_layers else {}
            # As objects: a custom activation or constraint need not be registered.
            config |= {k: getattr(layer, k) for k in config if callable(getattr(layer, k, None))}
            self.replacements[layer] = type(layer)(**config)
        return self.replacements[layer]

    def _name_outputs(self, outputs: Nest) -> Nest:
        """Restore the names of outputs that came from a nested model, which `compile` matches."""
        graph = self._units.graph
        producers = {id(y): node.operation for node in graph.nodes for y in node.outputs}
        taken_names = {node.operation.name for node in graph.nodes}
        named = keras.tree.flatten(outputs)
        for index, (y, name) in enumerate(
            zip(keras.tree.flatten(graph.outputs), graph.output_names, strict=True)
        ):
            if id(y) in producers and name not in taken_names:
                named[index] = layers.Identity(name=name, dtype=y.dtype)(named[index])
                taken_names.add(name)
        return keras.tree.pack_sequence_as(outputs, named)


def zero_removed_units(
    units: UnitGraph, keep_mask: np.ndarray, weights: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the full network's `weights` with zeros in the slices of the removed units."""
    result = list(weights)
    for index, selection in _find_weight_slices(units, keep_mask).items():
        result[index] = np.zeros_like(weights[index])
        result[index][selection] = weights[index][selection]
    return result


def merge_lora_weights(model: keras.Model, kept_layers: Container[keras.Layer] = ()) -> None:
    """Add each LoRA update to its kernel and zero the update, which preserves the function."""
    for layer in traversal.list_layers(model):
        weights = {weight.name: weight for weight in traversal.get_own_weights(layer)}
        if "lora_kernel_b" in weights and not layer.quantization_mode and layer not in kept_layers:
            weights["kernel"].assign(layer.kernel)
            weights["lora_kernel_b"].assign(np.zeros(weights["lora_kernel_b"].shape))


def _find_weight_slices(units: UnitGraph, keep_mask: np.ndarray) -> dict[int, Any]:
    """Return the kept slice of each prunable weight, by its index in the full network."""
    indices, slices = {id(weight): i for i, weight in enumerate(units.model.weights)}, {}
    for layer, layer_units in units.layers.items():
        for name, weight in name_weights(layer).items():
            if not weight.name.startswith("lora_"):
                masks = [np.ones(size, bool) for size in weight.shape]
                for axis, dimension in layer_units.description.get_weight_axes(name).items():
                    masks[axis] = layer_units.get_mask(dimension, keep_mask)
                slices[indices[id(weight)]] = np.ix_(*masks)
    return slices
