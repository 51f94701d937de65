"""Finding the units that do not affect a network's outputs, or only add a constant."""

import keras
import numpy as np

from keras_bayesreg._model import traversal
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg.compression.pruning.channel_maps import find_size_dependent_channels
from keras_bayesreg.compression.pruning.graph import is_functional
from keras_bayesreg.compression.pruning.units import LayerUnits, UnitGraph, is_plain_linear


def has_dead_weights(model: keras.Model) -> bool:
    """Return whether `slim` could remove anything: a zero gain, or a kernel slice of zeros."""

    def has_zero_slice(weight: keras.Variable) -> bool:
        is_nonzero, axes = weight.numpy() != 0, set(range(len(weight.shape)))
        return not all(is_nonzero.any(axis=tuple(axes - {axis})).all() for axis in axes)

    weights = (w for w in model.weights if w.name in ("kernel", "gamma"))
    return is_functional(model) and any(map(has_zero_slice, weights))


def find_live_units(units: UnitGraph) -> tuple[np.ndarray, dict[keras.Layer, np.ndarray]]:
    """Return the keep mask of the units that the outputs depend on, and the resulting bias shifts.

    A layer's bias shift is what its removed constant inputs added to each of its outputs.
    """
    connections = {
        layer_units: layer_units.description.find_connections()
        for layer_units in units.layers.values()
        if layer_units.description.gated_dimension
    }
    constant_inputs = _find_constant_inputs(units, connections)
    keep_mask, num_kept = units.is_fixed.copy(), -1
    while num_kept < (num_kept := keep_mask.sum()):
        for layer_units in reversed(connections):
            is_read = connections[layer_units][:, layer_units.get_mask("outputs", keep_mask)].any(1)
            is_read &= ~constant_inputs.get(layer_units, np.False_)
            for ids in layer_units.get_id_arrays(str(layer_units.description.gated_dimension)):
                keep_mask[ids[is_read]] = True
        if keep_mask.sum() == num_kept:
            keep_mask[_find_units_for_empty_dimension(units, keep_mask)] = True

    bias_shifts = {}
    for layer_units, is_constant in constant_inputs.items():
        is_folded = is_constant & ~layer_units.get_mask("inputs", keep_mask)
        kernel = to_numpy(layer_units.description.layer.kernel)[..., is_folded, :]
        shift = _get_input_rows(units, layer_units)[0, is_folded] @ kernel
        bias_shifts[layer_units.description.layer] = shift.reshape(-1, shift.shape[-1]).sum(axis=0)
    return keep_mask, {layer: shift for layer, shift in bias_shifts.items() if shift.any()}


def _find_units_for_empty_dimension(units: UnitGraph, keep_mask: np.ndarray) -> list[int]:
    """Return the units of one index of the last dimension that has none left, if there is one."""
    for layer_units in reversed(units.layers.values()):
        for dimension in layer_units.ids:
            if not layer_units.get_mask(dimension, keep_mask).any():
                index = keep_mask[layer_units.ids[dimension]].argmax()
                return [ids[index] for ids in layer_units.get_id_arrays(dimension)]
    return []


def _find_constant_inputs(
    units: UnitGraph, connections: dict[LayerUnits, np.ndarray]
) -> dict[LayerUnits, np.ndarray]:
    """Return which inputs of each plain linear layer add the same value at every position."""
    constant_inputs = {}
    is_variable: dict[int, np.ndarray] = {}  # By placeholder id. All channels, if absent.
    for node in units.graph.nodes:
        inputs = [is_variable.get(id(x), np.ones(len(units.get_ids(x)), bool)) for x in node.inputs]
        layer, layer_units = node.operation, units.layers.get(node.operation)
        if channel_map := units.channel_maps.get(node):
            y = units.values[id(node.result)]
            varies = np.any(channel_map.map_channels(inputs, len(units.get_ids(node.result))), 0)
            if not varies.all():
                with make_stateless_scope(units.model):
                    varies |= find_size_dependent_channels(node, units.get_input_values(node), y)
            is_variable[id(node.result)] = varies
        elif layer_units and is_plain_linear(layer_units):
            rows = _get_input_rows(units, layer_units)
            is_uniform = np.ptp(rows, axis=0) <= 1e-6 * np.abs(rows[0])
            is_padded = getattr(layer, "padding", "valid") != "valid" and max(layer.kernel_size) > 1
            is_constant = ~inputs[0] & is_uniform & ((rows[0] == 0) | (not is_padded))
            constant_inputs[layer_units] = is_constant
            if not units.is_fixed[layer_units.ids["outputs"]].any():  # A softmax mixes them.
                is_variable[id(node.result)] = connections[layer_units][~is_constant].any(axis=0)
        elif layer_units and not layer_units.description.gated_dimension:
            varies = np.repeat(inputs[0], len(layer_units.ids["outputs"]) // len(inputs[0]))
            for gain in (
                w for w in traversal.get_own_weights(layer) if w.name in ("gamma", "kernel")
            ):
                varies &= to_numpy(gain).reshape(-1, len(varies)).any(axis=0)
            is_variable[id(node.result)] = varies
    return constant_inputs


def _get_input_rows(units: UnitGraph, layer_units: LayerUnits) -> np.ndarray:
    """Return a layer's input on the example batch, with shape (positions, channels)."""
    x = to_numpy(units.get_input_values(layer_units.nodes[0])[0])
    return x.reshape(-1, x.shape[-1])
