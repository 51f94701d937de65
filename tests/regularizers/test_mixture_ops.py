import numpy as np
import pytest
from helpers import array, assert_close, normal
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import special

from keras_bayesreg._backend import backend
from keras_bayesreg.regularizers import mixture_ops


def compute_reference(w, mu, sigma, pi):
    """Return Ω and its gradients in w, μ, σ and η from PRML 5.138–5.147, in float64."""
    w, mu, sigma, pi = (np.float32(a).astype("float64") for a in (w, mu, sigma, pi))
    z = (w[:, None] - mu) / sigma
    joint = np.log(pi / sigma / np.sqrt(2 * np.pi)) - z * z / 2
    log_density = special.logsumexp(joint, axis=1, keepdims=True)
    gamma = np.exp(joint - log_density)
    return (
        -log_density.sum(),
        (gamma * z) @ (1 / sigma),
        -(gamma * z).sum(0) / sigma,
        (gamma * (1 - z * z)).sum(0) / sigma,
        (pi - gamma).sum(0),
    )


def compute_with_autodiff(w, mu, sigma, pi):
    def compute_omega(parameters):
        *rest, eta = parameters
        return [mixture_ops.compute_penalty(*rest, ops.log_softmax(eta))]

    tensors = [ops.convert_to_tensor(a, "float32") for a in (w, mu, sigma, np.log(pi))]
    (value,), vjp_fn = backend.vjp(compute_omega, tensors)
    return [array(t) for t in (value, *vjp_fn([ops.ones_like(value)]))]


def assert_matches_reference(case, tolerance):
    pairs = zip(compute_with_autodiff(*case), compute_reference(*case), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected, tolerance)


def test_compute_penalty_matches_closed_form_gradients():
    case = normal(6), [-1.0, 0.1, 0.8], [0.5, 0.2, 0.4], [0.3, 0.5, 0.2]
    assert_matches_reference(case, 1e-4)


NUM_WEIGHTS = 70_000
MEANS, STDDEVS = np.linspace(-0.4, 0.4, 17), np.full(17, 0.03)
NARROW_STDDEVS = np.where(MEANS == 0, 1e-4, 0.03)
W = 0.1 * normal(NUM_WEIGHTS)


@pytest.mark.parametrize(
    ("w", "sigma"),
    [
        pytest.param(W, STDDEVS, id="ordinary"),
        pytest.param(W, NARROW_STDDEVS, id="narrow component"),
        pytest.param(
            np.where(np.arange(NUM_WEIGHTS) % 10, W / 700, W),
            NARROW_STDDEVS,
            id="full narrow component",
        ),
        pytest.param(np.append(W[1:], 1e4), STDDEVS, id="outlier"),
        pytest.param(np.full(NUM_WEIGHTS, 0.013), STDDEVS, id="constant"),
        pytest.param(W, STDDEVS / 100, id="all narrow"),
        pytest.param(100 * W, STDDEVS, id="far from the mixture"),
    ],
)
def test_binned_penalty_matches_the_direct_formula(w, sigma):
    case = w, MEANS, sigma, np.full(17, 1 / 17)
    assert_matches_reference(case, 1e-3)


@given(st.integers(0, 2**32 - 1))
def test_binned_penalty_matches_for_random_mixtures(seed):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-2, 1)
    w = scale * rng.standard_t(3, NUM_WEIGHTS)
    case = (
        w,
        scale * rng.normal(size=17),
        scale * 10 ** rng.uniform(-3, 0.5, 17),
        rng.dirichlet(np.ones(17)),
    )
    assert_matches_reference(case, 1e-3)


@pytest.mark.parametrize("excess", [0, 1])
def test_compute_penalty_is_continuous_across_the_binning_threshold(excess):
    w = W[: mixture_ops.BINNING.max_direct_size + excess]
    assert_matches_reference((w, [-0.1, 0.0, 0.2], [0.05, 0.01, 0.1], [0.3, 0.5, 0.2]), 1e-4)
