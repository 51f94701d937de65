"""The covariance of a network's outputs, in factored form."""

from typing import NamedTuple

from keras import ops

from keras_bayesreg._types import Tensor


class CovarianceFactor(NamedTuple):
    """B diag(v) Bᵀ for each example.

    Attributes:
        basis: B, with shape (batch, C, m), or (C, m) if all examples share it.
        variances: v, with shape (batch, m), or None for ones.
    """

    basis: Tensor
    variances: Tensor = None


class FactoredCovariance:
    """A sum of `CovarianceFactor`s. No example's C × C matrix is ever formed."""

    def __init__(self, factors: list[CovarianceFactor]) -> None:
        self._factors = factors

    def select_outputs(self, columns: slice) -> FactoredCovariance:
        """Return the covariance of a range of the C outputs."""
        return FactoredCovariance(
            [
                CovarianceFactor(b[columns] if len(b.shape) == 2 else b[:, columns], v)
                for b, v in self._factors
            ]
        )

    def compute_diagonal(self) -> Tensor:
        """Return the variances, with shape (batch, C)."""
        return sum(_multiply_basis(ops.square(basis), v) for basis, v in self._factors)

    def compute_difference_variances(self, q: Tensor) -> Tensor:
        """Return Σ_j q_j Var(z_k − z_j) for each class k.

        Args:
            q: Weights that sum to 1 over the K classes, with shape (batch · C / K, K).
        """
        diagonal, product, num_classes = 0.0, 0.0, q.shape[-1]
        for basis, v in self._factors:
            if basis.shape[-2] != num_classes:  # Each position becomes an example.
                basis = basis if v is None else basis * ops.sqrt(v)[:, None]
                basis, v = ops.reshape(basis, (-1, num_classes, basis.shape[-1])), None
            # In float32, the variance that all logits share would swamp that of their differences.
            basis = basis - ops.mean(basis, axis=-2, keepdims=True)
            projection = _multiply_basis(ops.swapaxes(basis, -1, -2), q)
            diagonal += _multiply_basis(ops.square(basis), v)
            product += _multiply_basis(basis, projection if v is None else v * projection)
        return ops.relu(diagonal + ops.sum(q * diagonal, axis=1, keepdims=True) - 2 * product)


def _multiply_basis(basis: Tensor, vectors: Tensor) -> Tensor:
    """Return each example's `basis @ vector`. None stands for vectors of ones."""
    if vectors is None:
        return ops.sum(basis, axis=-1)
    if len(basis.shape) == 2:
        return ops.matmul(vectors, ops.transpose(basis))
    return ops.sum(basis * vectors[:, None], axis=-1)
