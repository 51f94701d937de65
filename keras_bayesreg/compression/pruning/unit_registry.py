"""Numbering the units of a network, and merging those that can only be removed together."""

import numpy as np
from scipy.sparse import coo_array, csgraph


class UnitRegistry:
    """Allocates unit ids, and collects the constraints on them."""

    def __init__(self) -> None:
        self._num_units = 0
        self._ties = [np.zeros((2, 0), int)]
        self._fixed_ids = [np.zeros(0, int)]

    def create_units(self, count: int, is_fixed: bool = False) -> np.ndarray:
        """Return the ids of `count` new units."""
        ids = self._num_units + np.arange(count)
        self._num_units += count
        if is_fixed:
            self.fix_units(ids)
        return ids

    def fix_units(self, *ids: np.ndarray) -> None:
        """Exclude units from pruning."""
        self._fixed_ids += ids

    def tie_units(self, *ids: np.ndarray) -> None:
        """Merge the units at the same index of each array."""
        self._ties += [np.stack([ids[0], other]) for other in ids[1:]]

    def merge_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the merged id of each allocated id, and whether each merged unit is fixed."""
        ties = np.hstack(self._ties)
        adjacency = coo_array((np.ones(ties.shape[1]), tuple(ties)), (self._num_units,) * 2)
        count, merged_ids = csgraph.connected_components(adjacency, directed=False)
        return merged_ids, np.isin(np.arange(count), merged_ids[np.concatenate(self._fixed_ids)])
