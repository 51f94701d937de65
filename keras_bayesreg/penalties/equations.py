"""The penalties of PRML 5.5.4 and 5.5.5, as pure functions with one value for each example.

Most take S = Σ_j σ_j² (Jτ_j)(Jτ_j)ᵀ, the covariance of the outputs under a transform, as a sum of
outer products a bᵀ. Each of a and b is a list with one tensor for each output.
"""

from collections.abc import Callable, Iterable

from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import dot_per_example

type Vector = list[Tensor]
type Covariance = Iterable[tuple[Vector, Vector]]
type Matrix = Callable[[Vector], Vector]


def compute_tangent_penalty(covariance: Covariance, metric: Matrix) -> Tensor:
    """Return Ω = ½ Σ_j σ_j² ‖Jτ_j‖² = ½ tr(M S), with norms in the metric M (PRML 5.128)."""
    return sum(dot_per_example(a, metric(b)) for a, b in covariance) / 2


def compute_tikhonov_penalty(covariance: Covariance) -> Tensor:
    """Return Ω = ½ ‖∇y‖² = ½ tr(S), for the S = J Jᵀ of unit noise on the inputs (PRML 5.135)."""
    return compute_tangent_penalty(covariance, metric=lambda vector: vector)


def compute_gauss_newton_penalty(covariance: Covariance, loss_hessian: Matrix) -> Tensor:
    """Return ½ tr(H S), which equals the Taylor penalty where the residuals are 0 (PRML 5.134)."""
    # With a nonconvex loss, the penalty would otherwise have no lower bound.
    return ops.relu(compute_tangent_penalty(covariance, metric=loss_hessian))


def compute_taylor_penalty(
    tangents: Iterable[Vector], drift: Vector, gradient: Vector, hessian: Matrix
) -> Tensor:
    """Return ½ Σ_j σ_j² (τ_jᵀ ∇∇L τ_j + τ′_jᵀ ∇L), with derivatives in x (PRML 5.131, 5.132).

    Args:
        tangents: Each σ_j τ_j.
        drift: Σ_j σ_j² τ′_j.
        gradient: ∇L.
        hessian: ∇∇L.
    """
    curvature = sum(dot_per_example(tau, hessian(tau)) for tau in tangents)
    return (curvature + dot_per_example(drift, gradient)) / 2
