"""The nearest-neighbor graph of a set of feature vectors, and diffusion over it."""

import dataclasses

import numpy as np
from keras import ops
from scipy import sparse

from keras_bayesreg.models.config import PropagationConfig

_QUERY_BATCH_SIZE = 512


@dataclasses.dataclass(frozen=True)
class NeighborGraph:
    """A graph with one node for each example. No shift or scaling of the features changes it.

    Attributes:
        adjacency: S = D^−½ W D^−½, for symmetric edge weights W with row sums D.
        features: The partly whitened principal components, smoothed over the graph.
    """

    adjacency: sparse.csr_array
    features: np.ndarray

    @classmethod
    def from_features(cls, features: np.ndarray, config: PropagationConfig) -> NeighborGraph:
        """Build the graph of `features`, with shape (nodes, size)."""
        centered = features - features.mean(axis=0)
        centered /= np.abs(centered).max() or 1
        variances, axes = np.linalg.eigh(centered.T @ centered / len(centered))
        components = centered @ axes[:, -config.num_components :]
        adjacency = _build_adjacency(_project_to_sphere(components, config.offset), config)

        floor = 0.01 * variances.mean() + 1e-12
        whitened = components * (variances[-config.num_components :] + floor) ** -0.25
        # The column of ones sums the weights, which turns the sums into means.
        values = _append_column(_project_to_sphere(whitened, config.offset), 1.0)
        sums = diffuse_values(adjacency, values, config.feature_steps, config.feature_decay)
        return cls(adjacency, sums[:, :-1] / sums[:, -1:])


def diffuse_values(
    adjacency: sparse.csr_array, values: np.ndarray, num_steps: int, decay: float
) -> np.ndarray:
    """Return Σ_k (decay · S)ᵏ values, for k from 0 to `num_steps` (Zhou et al., 2004)."""
    total = values
    for _ in range(num_steps):
        total = decay * (adjacency @ total) + values
    return total


def _build_adjacency(z: np.ndarray, config: PropagationConfig) -> sparse.csr_array:
    """Weight the edge to the r-th neighbor by 1/r. One-sided edges, as to hubs, count less."""
    num_nodes, k = len(z), min(config.num_neighbors, len(z) - 1)
    weights = np.tile(1 / np.arange(1, k + 1, dtype="float32"), num_nodes)
    csr = weights, _find_neighbors(z, k).ravel(), k * np.arange(num_nodes + 1)
    directed = sparse.csr_array(csr, shape=(num_nodes, num_nodes))
    either, both = directed.maximum(directed.T), directed.minimum(directed.T)
    edges = config.one_sided_weight * either + (1 - config.one_sided_weight) * both
    scale = sparse.diags_array(edges.sum(axis=1) ** -0.5)
    return sparse.csr_array(scale @ edges @ scale, dtype="float32")


def _find_neighbors(z: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each unit vector's `k` nearest others, nearest first."""
    keys = ops.convert_to_tensor(z.T)
    batches = np.split(z, range(_QUERY_BATCH_SIZE, len(z), _QUERY_BATCH_SIZE))
    indices = (ops.top_k(ops.matmul(queries, keys), k + 1)[1] for queries in batches)
    return np.concatenate([ops.convert_to_numpy(batch) for batch in indices])[:, 1:]


def _project_to_sphere(components: np.ndarray, offset: float) -> np.ndarray:
    """Append a constant of `offset` typical stddevs, and scale each row to unit length.

    Similarity is then nearly the cosine in many dimensions, and nearly Euclidean in few.
    """
    variances = components.var(axis=0) + 1e-12
    z = _append_column(components, offset * (variances @ variances / variances.sum()) ** 0.5)
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def _append_column(x: np.ndarray, value: float | np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 1)], constant_values=value)
