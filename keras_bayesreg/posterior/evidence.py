"""MacKay's evidence updates as pure functions, and the safeguards that follow them.

α = γ / wᵀw,      β = (N − γ) / Σ (y − t)²      (PRML 5.178 and 5.180)
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from keras_bayesreg.posterior.laplace import Precisions


@dataclasses.dataclass(frozen=True)
class EvidenceConfig:
    """Empirical constants, tuned on validation rows of synthetic and UCI tables, and on MNIST.

    Attributes:
        min_gamma: A group with fewer effective weights is switched off.
        unused_gamma: An input with fewer effective weights for each weight has no data at all.
        relevance_hyperprior: Added to the γ of each input that has its own α, which is the
            hyperprior p(ln α) ∝ α. The bare evidence keeps one noise input in three.
        max_gamma_per_label: A weight can separate two labels, whatever they are (Cover, 1965).
        max_gamma_per_target: The fraction of the targets that an approximate γ may use up.
        max_gradient_ratio: The limit on the outward gradient of the likelihood over the inward
            gradient of the priors. At the mode it is 1.
        max_initial_misfit: The limit on β times the mean squared error before training.
        max_precision: The bound on α and β, and on their inverses.
    """

    min_gamma: float = 0.01
    unused_gamma: float = 1e-9
    relevance_hyperprior: float = 2.0
    max_gamma_per_label: float = 0.5
    max_gamma_per_target: float = 0.9
    max_gradient_ratio: float = 2.0
    max_initial_misfit: float = 4.0
    max_precision: float = 1e24


CONFIG = EvidenceConfig()


class GroupStatistics(NamedTuple):
    """γ, wᵀw and the number of weights, for each entry of one group's α."""

    gamma: np.ndarray
    squared_norm: np.ndarray
    size: np.ndarray


def update_prior_precision(
    alpha: np.ndarray, group: GroupStatistics, max_factor: float
) -> np.ndarray:
    """Return the next α of one group."""
    gamma = _add_relevance_hyperprior(group.gamma)
    gamma = _hold_switched_off(gamma, alpha, group)
    estimate = _divide_or_keep(gamma, group.squared_norm, alpha)
    estimate = _limit_step(estimate, alpha, max_factor)
    return _rank_unused_inputs_last(estimate, group)


def update_noise_precision(
    beta: np.ndarray, statistics: np.ndarray, gamma: np.ndarray | float, max_factor: float
) -> np.ndarray:
    """Return the next β of one Gaussian output, given each channel's `statistics` and γ."""
    squared_error, num_targets = statistics[:2]
    estimate = _divide_or_keep(np.maximum(num_targets - gamma, 1), squared_error, beta)
    estimate = _cap_constant_targets(estimate, statistics)
    return _limit_step(estimate, beta, max_factor)


def cap_gamma_by_labels(groups: list[GroupStatistics], num_labels: float) -> list[GroupStatistics]:
    """Scale down a γ from independent blocks, each of which counts the directions they share.

    In a deep classifier it can reach many weights for each label, and an α to match would leave
    the data unfitted.
    """
    total = sum(np.sum(group.gamma) for group in groups)
    factor = min(1, CONFIG.max_gamma_per_label * num_labels / (total or 1))
    return [group._replace(gamma=factor * group.gamma) for group in groups]


def inflate_gamma_by_noise(
    groups: list[GroupStatistics], statistics: list[np.ndarray]
) -> list[GroupStatistics]:
    """Multiply γ by 2 − R², given the `statistics` of the Gaussian outputs.

    A network also fits noise by changing its features, which the Gauss-Newton curvature does not
    count. On a table with weak signal, the bare update then settles on a prior that overfits.
    """
    factor = 1 + np.mean(np.minimum(compute_unexplained_fraction(np.hstack(statistics)), 1))
    return [group._replace(gamma=factor * group.gamma) for group in groups]


def hold_prior_while_growing(new: Precisions, old: Precisions, gradient_ratio: float) -> Precisions:
    """Keep α / β from rising while the weights are still growing toward the mode.

    The updates hold at the mode. Before it, the weights and the residuals look like pure noise,
    and a prior to match would end all learning.
    """
    if gradient_ratio <= CONFIG.max_gradient_ratio:
        return new
    factor = compute_noise_ratio(new.noise, old.noise)
    alphas = [np.minimum(a, factor * b) for a, b in zip(new.prior, old.prior, strict=True)]
    return Precisions(alphas, new.noise)


def lower_initial_noise_precision(beta: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    """Bring β down to the scale of targets in large units, before any training.

    If it fell that far later, Adam's memory of the larger gradients would stall training.
    """
    estimate = update_noise_precision(beta, statistics, gamma=0.0, max_factor=math.inf)
    return np.minimum(beta, CONFIG.max_initial_misfit * estimate)


def compute_unexplained_fraction(statistics: np.ndarray) -> np.ndarray:
    """Return 1 − R² for each channel of a Gaussian output, at the geometric mean of its weights."""
    squared_error, count, log_w, total, total_of_squares = statistics
    count = np.maximum(count, 1)
    squared_deviation = np.exp(log_w / count) * (total_of_squares - total**2 / count)
    return squared_error / np.maximum(squared_deviation, 1e-30)


def compute_noise_ratio(new: list[np.ndarray], old: list[np.ndarray]) -> float:
    """Return the geometric mean of the factors by which β changed."""
    return math.exp(np.mean(np.log(np.hstack(new) / np.hstack(old))))


def _divide_or_keep(count: np.ndarray, squares: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Weights exactly at the prior's mean are untrained, and say nothing about a precision."""
    return np.where(squares > 0, count / np.maximum(squares, 1e-300), current)


def _add_relevance_hyperprior(gamma: np.ndarray) -> np.ndarray:
    return gamma + CONFIG.relevance_hyperprior if gamma.ndim else gamma


def _hold_switched_off(gamma: np.ndarray, alpha: np.ndarray, group: GroupStatistics) -> np.ndarray:
    """A higher α for a switched-off group would only magnify the optimizer's noise."""
    holding_gamma = np.minimum(CONFIG.min_gamma, alpha * group.squared_norm)
    return np.where(group.gamma > CONFIG.min_gamma, gamma, holding_gamma)


def _rank_unused_inputs_last(alpha: np.ndarray, group: GroupStatistics) -> np.ndarray:
    """The evidence is flat in the α of an input that is always zero, so it would keep its start."""
    is_unused = group.gamma < CONFIG.unused_gamma * group.size
    if is_unused.all():
        return alpha
    return np.where(is_unused, np.maximum(alpha, 2 * alpha[~is_unused].max()), alpha)


def _cap_constant_targets(beta: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    """A constant target is fitted ever better, and its β would swamp the other gradients."""
    _, count, _, total, total_of_squares = statistics
    is_varying = count * total_of_squares - total**2 > 1e-12 * count * total_of_squares
    return np.minimum(beta, np.max(beta[is_varying], initial=0) or np.inf)


def _limit_step(estimate: np.ndarray, current: np.ndarray, max_factor: float) -> np.ndarray:
    estimate = np.clip(estimate, current / max_factor, current * max_factor)
    return np.asarray(np.clip(estimate, 1 / CONFIG.max_precision, CONFIG.max_precision))
