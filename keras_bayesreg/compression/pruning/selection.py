"""Choosing which units to remove for a budget of multiply-adds."""

import bisect

import numpy as np

from keras_bayesreg.compression.pruning.config import CONFIG
from keras_bayesreg.compression.pruning.costs import compute_unit_costs, count_macs
from keras_bayesreg.compression.pruning.units import UnitGraph


def select_units(
    units: UnitGraph, keep_mask: np.ndarray, importance: np.ndarray, target_macs: float
) -> np.ndarray:
    """Return `keep_mask` less the units of least `importance` per cost, down to `target_macs`."""
    while (macs := count_macs(units, keep_mask)) > target_macs:
        order = _rank_removable_units(units, keep_mask, importance)
        if not len(order):
            break
        # A unit's cost depends on the widths next to it, so a large cut takes several rounds.
        keep_mask = _remove_prefix(
            units, keep_mask, order, max(target_macs, macs / CONFIG.max_cost_reduction)
        )
    return keep_mask


def find_minimal_mask(units: UnitGraph) -> np.ndarray:
    """Return the keep mask with one index left in each dimension that can shrink."""
    keep_mask = np.ones(len(units.is_fixed), bool)
    return _remove_units(
        keep_mask, _rank_removable_units(units, keep_mask, np.ones(len(keep_mask)))
    )


def _rank_removable_units(
    units: UnitGraph, keep_mask: np.ndarray, importance: np.ndarray
) -> np.ndarray:
    """Return the units in the order of removal, without the best index of each dimension."""
    costs = compute_unit_costs(units, keep_mask, CONFIG.macs_per_weight)
    is_removable = keep_mask & ~units.is_fixed & (costs > 0)
    scores = np.where(is_removable, importance / np.maximum(costs, 1e-30), np.inf)
    for layer_units in units.layers.values():
        for dimension in layer_units.ids:
            ids = np.stack(layer_units.get_id_arrays(dimension))
            ids = ids[:, layer_units.get_mask(dimension, keep_mask)]
            best_ids = ids[:, np.lexsort(scores[ids][::-1])[-1]]
            is_removable[best_ids], scores[best_ids] = False, np.inf
    return np.flatnonzero(is_removable)[np.argsort(scores[is_removable], kind="stable")]


def _remove_prefix(
    units: UnitGraph, keep_mask: np.ndarray, order: np.ndarray, target_macs: float
) -> np.ndarray:
    def is_enough(count: int) -> bool:
        return count_macs(units, _remove_units(keep_mask, order[:count])) <= target_macs

    return _remove_units(
        keep_mask, order[: bisect.bisect_left(range(len(order)), True, key=is_enough)]
    )


def _remove_units(keep_mask: np.ndarray, ids: np.ndarray) -> np.ndarray:
    keep_mask = keep_mask.copy()
    keep_mask[ids] = False
    return keep_mask
