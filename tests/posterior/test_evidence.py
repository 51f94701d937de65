import numpy as np
import pytest

from keras_bayesreg.posterior import evidence
from keras_bayesreg.posterior.laplace import Precisions


def update_alpha(gamma, squared_norm, max_factor=1e9):
    group = evidence.GroupStatistics(*map(np.array, (gamma, squared_norm, 10.0)))
    return evidence.update_prior_precision(np.ones(np.shape(gamma)), group, max_factor)


def test_prior_update_is_gamma_over_squared_norm_within_step_limit():
    assert update_alpha(3.0, 0.5) == pytest.approx(6)
    assert update_alpha(3.0, 0.5, max_factor=2) == pytest.approx(2)
    assert update_alpha(3.0, 0.0) == pytest.approx(1)


def test_relevance_update_adds_hyperprior_and_ranks_unused_input_last():
    assert update_alpha([3.0, 1.0, 0.0], [1.0, 0.1, 1e-9]) == pytest.approx([5, 30, 60])


def test_noise_update_caps_constant_channel():
    statistics = np.array([[4.0, 1e-9], [10, 10], [0, 0], [0, 10], [9, 10]])
    actual = evidence.update_noise_precision(np.ones(2), statistics, np.array([2.0, 1]), 1e12)
    assert actual == pytest.approx([2, 2])


@pytest.mark.parametrize(("gradient_ratio", "expected"), [(1.0, [50, 1]), (5.0, [3, 1])])
def test_growth_safeguard_caps_alpha_over_beta(gradient_ratio, expected):
    old, new = (
        Precisions([np.ones(2)], [np.ones(1)]),
        Precisions([np.array([50, 1])], [np.array([3])]),
    )
    assert evidence.hold_prior_while_growing(new, old, gradient_ratio).prior[0] == pytest.approx(
        expected
    )


def test_noise_safeguard_multiplies_gamma_by_two_minus_r_squared():
    t, weight = np.array([1.0, 2, 6]), 5.0
    statistics = np.array(
        [[weight * 0.25 * 3 * t.var()], [3], [3 * np.log(weight)], [t.sum()], [t @ t]]
    )
    group = evidence.GroupStatistics(*np.full((3, 1), 8.0))
    assert evidence.inflate_gamma_by_noise([group], [statistics])[0].gamma == pytest.approx(10)
