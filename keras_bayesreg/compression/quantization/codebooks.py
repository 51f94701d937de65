"""Fitting a kernel's codebook, and computing its coded size. This runs in NumPy between steps."""

import dataclasses

import numpy as np

from keras_bayesreg.compression.quantization.config import CONFIG
from keras_bayesreg.compression.serialization.coding import SymbolHistogram, view_bit_patterns


@dataclasses.dataclass(frozen=True)
class Codebook:
    """A step function, which maps values between `edges[j - 1]` and `edges[j]` to `levels[j]`."""

    edges: np.ndarray
    levels: np.ndarray

    def __call__(self, latent: np.ndarray) -> np.ndarray:
        return self.levels[np.searchsorted(self.edges, latent)]


@dataclasses.dataclass(frozen=True)
class Clusters:
    """The free components of a kernel's mixture, which model the weights beyond the threshold."""

    means: np.ndarray
    proportions: np.ndarray

    @classmethod
    def from_latent(cls, latent: np.ndarray, num_components: int, threshold: float) -> Clusters:
        """Space the means evenly beyond `threshold`, on both sides of zero."""
        low = 1.4 * threshold
        high = max(2.5 * low, np.quantile(np.abs(latent), 1 - 1e-4))
        side = np.linspace(low, high, num_components // 2)
        return cls(np.append(-side[::-1], side), np.full(num_components, 1 / num_components))

    def refit(self, latent: np.ndarray, threshold: float) -> Clusters:
        """Return the result of one step of hard EM. Of components that coincide, one takes all."""
        values = latent[np.abs(latent) > threshold].astype("float64")
        values = values[:: 1 + len(values) // 2**14]
        assignments, size = self._assign_components(values, threshold), len(self.means)
        counts = (
            np.bincount(assignments, minlength=size) + 0.1
        )  # An empty component keeps its mean.
        means = (np.bincount(assignments, values, size) + 0.1 * self.means) / counts
        return Clusters(means, counts / counts.sum())

    def make_codebook(self, threshold: float, scale: float) -> Codebook:
        """Map each latent value to `scale` times the mean of its most responsible component."""
        side = np.linspace(threshold, 1.5 * max(threshold, np.abs(self.means).max()), 256)
        grid = np.concatenate([-side[::-1], [0.0], side])
        means = self.means[self._assign_components(grid, threshold)]
        levels = np.where(means * grid > 0, round_mantissa(scale * means), 0).astype("float32")
        edges = ((grid[1:] + grid[:-1]) / 2).astype("float32")
        edges[[len(side) - 1, len(side)]] = -threshold, threshold
        steps = np.flatnonzero(np.diff(levels))
        return Codebook(edges[steps], levels[[0, *steps + 1]])

    def _assign_components(self, values: np.ndarray, threshold: float) -> np.ndarray:
        z = (values[:, None] - self.means) / (CONFIG.assignment_stddev * threshold)
        return np.argmax(np.log(self.proportions) - np.square(z) / 2, axis=1)


class SortedKernel:
    """An index of a kernel's latent weights, which gives its histogram under any codebook.

    Args:
        latent: The latent weights, with two or more axes.
        dtype: The dtype in which the quantized weights are stored.
    """

    def __init__(self, latent: np.ndarray, dtype: str) -> None:
        self.latent, self._dtype = latent, dtype
        self._sorted = np.sort(latent, axis=None)
        self.max_magnitude = np.abs(self._sorted[[0, -1]]).max()  # NaN sorts last.
        other_axes = (tuple(set(range(latent.ndim)) - {axis}) for axis in range(latent.ndim))
        self._slice_ranges = [np.stack([latent.min(axes), latent.max(axes)]) for axes in other_axes]

    def quantize(self, codebook: Codebook) -> np.ndarray:
        return codebook(self.latent).astype(self._dtype)

    def compute_histogram(self, codebook: Codebook) -> SymbolHistogram:
        """Return the histogram of `quantize(codebook)`, without a pass over the weights."""
        ends = np.searchsorted(self._sorted, codebook.edges, side="right")
        counts = np.diff(ends, prepend=0, append=self.latent.size)
        patterns = view_bit_patterns(codebook.levels.astype(self._dtype))
        is_used = (counts > 0) & (patterns != 0)
        values, indices = np.unique(patterns[is_used], return_inverse=True)
        # The codebook is monotonic, so a slice is all zeros if its minimum and maximum are.
        block_shape = tuple(int(codebook(pair).any(axis=0).sum()) for pair in self._slice_ranges)
        counts = np.bincount(indices, counts[is_used]).astype(int)
        return SymbolHistogram(values, counts, self.latent.shape, block_shape)


def round_mantissa(levels: np.ndarray) -> np.ndarray:
    """Keep six significant bits, which is finer than the spacing of levels and cheap to store."""
    mantissa, exponent = np.frexp(levels)
    return np.ldexp(np.round(mantissa * 64) / 64, exponent)
