"""The cost of a network as a function of its keep mask."""

import math

import numpy as np

from keras_bayesreg.compression.pruning.units import LayerUnits, UnitGraph


def count_macs(units: UnitGraph, keep_mask: np.ndarray) -> int:
    """Return the multiply-adds of one example with only the kept units."""
    return sum(count_layer_macs(units, keep_mask).values())


def count_layer_macs(units: UnitGraph, keep_mask: np.ndarray) -> dict[str, int]:
    """Return the multiply-adds of one example in each layer that has any, by layer name."""
    counts: dict[str, int] = {}
    for node, macs in units.macs.items():
        if macs and (layer_units := units.layers.get(node.operation)):
            macs = round(macs * math.prod(_compute_kept_fractions(layer_units, keep_mask).values()))
        if macs:
            counts[node.operation.name] = counts.get(node.operation.name, 0) + macs
    return counts


def compute_unit_costs(
    units: UnitGraph, keep_mask: np.ndarray, macs_per_weight: float
) -> np.ndarray:
    """Return what removing each unit would save, with each weight priced at `macs_per_weight`."""
    costs = np.zeros(len(keep_mask))
    for layer, layer_units in units.layers.items():
        full_cost = sum(units.macs[node] for node in layer_units.nodes)
        full_cost += macs_per_weight * layer.count_params()
        fractions = _compute_kept_fractions(layer_units, keep_mask)
        for dimension in fractions:
            mask = layer_units.get_mask(dimension, keep_mask)
            index_cost = full_cost * math.prod(fractions.values()) / mask.sum()
            for ids in layer_units.get_id_arrays(dimension):
                np.add.at(costs, ids[mask], index_cost)
    return costs


def _compute_kept_fractions(layer_units: LayerUnits, keep_mask: np.ndarray) -> dict[str, float]:
    dimensions = layer_units.description.cost_dimensions
    return {d: float(layer_units.get_mask(d, keep_mask).mean()) for d in dimensions}
