"""Gauss-Newton curvature H = Σ_n J_nᵀ R_nᵀ R_n J_n, and the Gaussian with precision βH + diag(α).

H is split into independent blocks. Each accumulates `sums` over the data and is then factorized
for given α and β. No jitter is added: the prior alone makes the precision positive definite.
Sums and factorizations use NumPy. What predictions need uses `keras.ops`, so it can be exported.
"""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops
from scipy import linalg

from keras_bayesreg._types import Tensor
from keras_bayesreg.losses.covariance import CovarianceFactor
from keras_bayesreg.posterior.jacobians import Jacobian
from keras_bayesreg.posterior.layer_io import (
    EmbeddingCollector,
    LinearCollector,
    flatten_weight_axes,
)

type CovarianceFunction = Callable[[Jacobian], list[CovarianceFactor]]


class CurvatureBlock:
    """The curvature of some weights, and their Gaussian posterior with covariance Σ.

    Attributes:
        weights: The variables that it covers.
        sums: What it accumulates, by name.
        floats_per_example: The size of its largest temporary.
        log_determinant: That of its precision matrix.
        variances: For each weight, an array that broadcasts to its shape, and whose sum over
            the entries that share a precision is the sum of their marginal variances.
    """

    weights: list[keras.Variable]
    sums: dict[str, np.ndarray]
    floats_per_example = 0
    log_determinant: float
    variances: list[np.ndarray]

    def get_sum_shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def reset_sums(self) -> None:
        self.sums = {name: np.zeros(shape) for name, shape in self.get_sum_shapes().items()}

    def add_batch(self, jacobian: Jacobian, example_weights: np.ndarray) -> None:
        """Add to `sums`. `jacobian` is R J, and R includes the root of the `example_weights`."""
        raise NotImplementedError

    def factorize(self, alphas: list[np.ndarray], beta: float) -> None:
        """Compute Σ, given a prior precision that broadcasts over each weight."""
        raise NotImplementedError

    def make_covariance_function(self, dtype: str) -> CovarianceFunction:
        """Return J ↦ J Σ Jᵀ for the present Σ. It holds arrays, which a graph embeds."""
        raise NotImplementedError

    def sample_offsets(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Sample each weight's offset from its mean."""
        raise NotImplementedError

    def multiply_jacobian(self, jacobian: Jacobian, offsets: list[Tensor]) -> Tensor:
        """Return J times n offsets of each weight, (n, *shape), with shape (n, batch, C)."""
        pairs = zip(jacobian.compute_matrices(self.weights), offsets, strict=True)
        return sum(ops.einsum("bcp,np->nbc", j, ops.reshape(d, (len(d), -1))) for j, d in pairs)


class _VectorBlock(CurvatureBlock):
    """A block that treats its weights as one vector, through their explicit Jacobian."""

    def __init__(self, weights: list[keras.Variable], num_outputs: int) -> None:
        self.weights = weights
        self._sizes = [math.prod(weight.shape) for weight in weights]
        self.floats_per_example = 4 * num_outputs * sum(self._sizes)

    def _compute_matrix(self, jacobian: Jacobian) -> Tensor:
        return ops.concatenate(jacobian.compute_matrices(self.weights), axis=2)

    def _join_arrays(self, arrays: list[np.ndarray]) -> np.ndarray:
        pairs = zip(arrays, self.weights, strict=True)
        return np.concatenate([np.broadcast_to(a, tuple(w.shape)).ravel() for a, w in pairs])

    def _split_vector(self, vector: np.ndarray) -> list[np.ndarray]:
        parts = np.split(vector, np.cumsum(self._sizes)[:-1])
        return [part.reshape(tuple(w.shape)) for part, w in zip(parts, self.weights, strict=True)]


class FullBlock(_VectorBlock):
    """The whole matrix H."""

    def get_sum_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"h": (sum(self._sizes),) * 2}

    def add_batch(self, jacobian: Jacobian, example_weights: np.ndarray) -> None:
        # In float32, the product's rounding error could outweigh a weak prior.
        j = convert_to_matrix(self._compute_matrix(jacobian)).astype("float64")
        self.sums["h"] += j.T @ j

    def factorize(self, alphas: list[np.ndarray], beta: float) -> None:
        precision = beta * self.sums["h"]
        precision[np.diag_indices_from(precision)] += self._join_arrays(alphas)
        upper = linalg.cholesky(precision.T, overwrite_a=True)
        self.log_determinant = 2 * np.log(upper.diagonal()).sum()
        self._root = linalg.lapack.dtrtri(upper, overwrite_c=True)[0]  # Σ = root rootᵀ
        self.variances = self._split_vector(np.einsum("ij,ij->i", self._root, self._root))

    def make_covariance_function(self, dtype: str) -> CovarianceFunction:
        root = self._root.astype(dtype)
        return lambda j: [CovarianceFactor(ops.matmul(self._compute_matrix(j), root))]

    def sample_offsets(self, rng: np.random.Generator) -> list[np.ndarray]:
        return self._split_vector(self._root @ rng.normal(size=len(self._root)))


class DiagonalBlock(_VectorBlock):
    """The diagonal of H."""

    def get_sum_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"h": (sum(self._sizes),)}

    def add_batch(self, jacobian: Jacobian, example_weights: np.ndarray) -> None:
        j = convert_to_matrix(self._compute_matrix(jacobian))
        self.sums["h"] += np.einsum("np,np->p", j, j)

    def factorize(self, alphas: list[np.ndarray], beta: float) -> None:
        precision = beta * self.sums["h"] + self._join_arrays(alphas)
        self.log_determinant = np.log(precision).sum()
        self.variances = self._split_vector(1 / precision)

    def make_covariance_function(self, dtype: str) -> CovarianceFunction:
        stddevs = np.sqrt(self._join_arrays(self.variances)).astype(dtype)
        return lambda j: [CovarianceFactor(ops.multiply(self._compute_matrix(j), stddevs))]

    def sample_offsets(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [np.sqrt(variance) * rng.normal(size=variance.shape) for variance in self.variances]


class KernelDiagonalBlock(DiagonalBlock):
    """The diagonal for a kernel, with no Jacobian formed.

    It is exact at one position. At several it omits their cross terms, and cannot predict.
    """

    def __init__(self, collector: LinearCollector) -> None:
        super().__init__(collector.weights[:1], num_outputs=0)
        self._collector = collector

    def add_batch(self, jacobian: Jacobian, example_weights: np.ndarray) -> None:
        a, g = jacobian.get_layer_io(self._collector)
        a, g = convert_to_matrix(ops.square(a)), convert_to_matrix(ops.sum(ops.square(g), axis=1))
        self.sums["h"] += (a.T @ g).ravel()

    def make_covariance_function(self, dtype: str) -> CovarianceFunction:
        variances = convert_to_matrix(self.variances[0]).astype(dtype)

        def compute_factors(jacobian: Jacobian) -> list[CovarianceFactor]:
            a, g = jacobian.get_layer_io(self._collector)
            return [CovarianceFactor(g[:, :, 0], ops.matmul(ops.square(a[:, 0]), variances))]

        return compute_factors

    def multiply_jacobian(self, jacobian: Jacobian, offsets: list[Tensor]) -> Tensor:
        return multiply_linear_jacobian(*jacobian.layer_io[self._collector], *offsets)


class EmbeddingDiagonalBlock(CurvatureBlock):
    """The diagonal for an embedding. Rows that the data never used keep their prior."""

    def __init__(self, collector: EmbeddingCollector, num_positions: int) -> None:
        self.weights, self._collector = collector.weights, collector
        self.floats_per_example = 2 * num_positions**2

    def get_sum_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"h": tuple(self.weights[0].shape), "uses": self.weights[0].shape[:1]}

    def add_batch(self, jacobian: Jacobian, example_weights: np.ndarray) -> None:
        a, g = jacobian.layer_io[self._collector]
        indices = ops.convert_to_numpy(a).ravel()
        squares = ops.sum(ops.square(self._collector.compute_row_jacobians(a, g)), axis=1)
        np.add.at(self.sums["h"], indices, convert_to_matrix(squares))
        self.sums["uses"][indices] = 1

    def factorize(self, alphas: list[np.ndarray], beta: float) -> None:
        num_rows, num_units = self.weights[0].shape
        self._alpha = np.broadcast_to(alphas[0], (num_rows, 1))
        self._is_used = is_used = self.sums["uses"] > 0
        self._precision = beta * self.sums["h"][is_used] + self._alpha[is_used]
        unused_term = num_units * np.log(self._alpha[~is_used]).sum()
        self.log_determinant = np.log(self._precision).sum() + unused_term
        self.variances = [1 / self._alpha]
        self.variances[0][is_used] = np.mean(1 / self._precision, axis=1, keepdims=True)

    def make_covariance_function(self, dtype: str) -> CovarianceFunction:
        stddevs = self._compute_stddevs().astype(dtype)

        def compute_factors(jacobian: Jacobian) -> list[CovarianceFactor]:
            a, g = jacobian.layer_io[self._collector]
            basis = self._collector.compute_row_jacobians(a, g) * ops.take(stddevs, a, 0)[:, None]
            return [CovarianceFactor(flatten_weight_axes(basis))]

        return compute_factors

    def sample_offsets(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [self._compute_stddevs() * rng.normal(size=self.weights[0].shape)]

    def multiply_jacobian(self, jacobian: Jacobian, offsets: list[Tensor]) -> Tensor:
        a, g = jacobian.layer_io[self._collector]
        return ops.einsum("bctu,nbtu->nbc", g, ops.take(offsets[0], a, axis=1))

    def _compute_stddevs(self) -> np.ndarray:
        variances = np.ones(self.weights[0].shape) / self._alpha
        variances[self._is_used] = 1 / self._precision
        return np.sqrt(variances)


def multiply_linear_jacobian(
    a: Tensor, g: Tensor, kernels: Tensor, biases: Tensor = None
) -> Tensor:
    """Implement `multiply_jacobian` for s = aW + b."""
    s = ops.einsum("bti,niu->nbtu", a, ops.reshape(kernels, (len(kernels), a.shape[-1], -1)))
    s = s if biases is None else s + biases[:, None, None]
    return s[:, :, 0] if g is None else ops.einsum("bctu,nbtu->nbc", g, s)


def convert_to_matrix(tensor: Tensor) -> np.ndarray:
    """Convert to NumPy, and merge all axes but the last."""
    array = tensor if isinstance(tensor, np.ndarray) else ops.convert_to_numpy(tensor)
    return array.reshape(-1, array.shape[-1])
