"""The mixture's parametrization, which makes its rate of change independent of the optimizer's.

The unconstrained parameters p = [μ, ln(σ − min_stddev), ln π] must move by several units within
hundreds of steps, but by a fraction of a unit in each. No fixed function of a trainable variable θ
does both at learning rates that span three decades. So p is defined relative to an anchor
(p₀, θ₀), which is the state at the previous training step:

    p(θ) = p₀ + unit · clip(gain · (θ − θ₀), ±max_step),      unit = [σ, 1, 1]

θ has one more entry than p. It starts at 1 and has no gradient, so it measures weight decay.
"""

import dataclasses
import math

import numpy as np
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like
from keras_bayesreg.regularizers.mixture_ops import Mixture


@dataclasses.dataclass(frozen=True)
class MixtureConfig:
    """Tuned on synthetic weights of scale 0.02 to 3, with Adam and SGD at rates of 1e-4 to 0.1."""

    gain: float = 1e7  # Reaches `max_step` under SGD at a rate of 1e-4 and the default strength.
    max_step: float = 1 / 32
    min_excess_ratio: float = 0.05  # The least (σ − min_stddev) / min_stddev that training reaches.
    unused_mixing: float = 1e-30  # The π of a component that was merged into another.
    default_range: tuple[float, float] = (-0.4, 0.4)  # Covers most layers' initial weights.


MIXTURE = MixtureConfig()


def encode_mixture(
    means: np.ndarray, stddevs: np.ndarray, mixing: np.ndarray, min_stddev: float
) -> np.ndarray:
    """Return p, of shape (3 · components,)."""
    excess = np.maximum(stddevs - min_stddev, 1e-6 * min_stddev)
    return np.concatenate([means, np.log(excess), np.log(mixing.clip(MIXTURE.unused_mixing))])


def decode_mixture(parameters: Tensor, min_stddev: float, zero_mixing: float | None) -> Mixture:
    """Return μ, σ and ln π for p. `zero_mixing` fixes the first component's μ and π."""
    means, log_excess, eta = ops.split(parameters, 3)
    stddevs = min_stddev + ops.exp(log_excess)
    if zero_mixing is None:
        return Mixture(means, stddevs, ops.log_softmax(eta))
    free_log_mixing = math.log1p(-zero_mixing) + ops.log_softmax(eta[1:])
    log_mixing = ops.concatenate([cast_like([math.log(zero_mixing)], eta), free_log_mixing])
    return Mixture(ops.concatenate([cast_like([0.0], means), means[1:]]), stddevs, log_mixing)


def compute_parameters(theta: Tensor, anchor: Tensor, min_stddev: float) -> Tensor:
    """Return p(θ) for `anchor` = concatenate([p₀, θ₀]), with the straight-through ∂p/∂θ = unit."""
    size, constant_theta = theta.shape[0] - 1, ops.stop_gradient(theta)
    p0, theta0 = anchor[:size], anchor[size:]
    # The last entry is 0 under Ftrl, and after weight decay has made it underflow.
    decay = ops.where(constant_theta[-1] > 1e-30, constant_theta[-1] / theta0[-1], 1.0)
    delta = constant_theta - decay * theta0
    delta = ops.where(ops.abs(delta) > 3e-7 * ops.abs(theta0), delta, 0.0)[:-1]  # Rounding error.
    step = ops.clip(MIXTURE.gain * delta, -MIXTURE.max_step, MIXTURE.max_step)

    stddevs = min_stddev + ops.exp(ops.split(p0, 3)[1])
    unit = ops.concatenate([stddevs, ops.ones_like(stddevs), ops.ones_like(stddevs)])
    # Far below this bound, the gradient would be too small for σ to grow again.
    bounds = np.repeat(
        [-np.inf, math.log(MIXTURE.min_excess_ratio * min_stddev), -np.inf], size // 3
    )
    p = ops.where(step == 0, p0, ops.maximum(p0 + unit * step, cast_like(bounds, p0)))
    return p + unit * (theta - constant_theta)[:-1]


def merge_components(
    means: np.ndarray, stddevs: np.ndarray, mixing: np.ndarray, threshold: float, is_pinned: bool
) -> tuple[np.ndarray, ...]:
    """Merge pairs closer than `threshold` in symmetric KL divergence, the closest first.

    Returns:
        μ, σ, π, and whether each component is still in use.
    """
    mu, variance, pi = means.copy(), stddevs**2, mixing.copy()
    while True:
        is_used = pi > math.sqrt(MIXTURE.unused_mixing)
        one_sided = (variance[:, None] + np.subtract.outer(mu, mu) ** 2) / variance / 2 - 0.5
        is_pair = np.triu(np.outer(is_used, is_used), 1)
        divergence = np.where(is_pair, one_sided + one_sided.T, np.inf)
        i, j = np.unravel_index(divergence.argmin(), divergence.shape)
        if not divergence[i, j] < threshold or (is_pinned and is_used.sum() == 2):
            return mu, np.sqrt(variance), pi / pi.sum(), is_used
        if not (is_pinned and i == 0):
            pair, fractions = [i, j], pi[[i, j]] / (pi[i] + pi[j])
            mean = fractions @ mu[pair]
            variance[i] = fractions @ (variance[pair] + (mu[pair] - mean) ** 2)
            mu[i], pi[i] = mean, pi[i] + pi[j]
        pi[j] = MIXTURE.unused_mixing
