import functools

import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_close, normal, sequential
from keras import layers, optimizers
from scipy import stats

from keras_bayesreg.regularizers import MixtureOfGaussiansPrior

NUM_STEPS = 400


class InputPenalty(layers.Layer):
    """Applies a prior to its input, which stands for weights that do not train."""

    def __init__(self, prior):
        super().__init__()
        self.prior = prior

    def call(self, w):
        self.add_loss(self.prior(w[0]))
        return 0 * w[:, :1]


@functools.cache  # The cases share one traced step.
def make_model(optimizer_name, num_weights, components=8):
    prior = MixtureOfGaussiansPrior(components, num_examples=num_weights // 2)
    model = sequential((num_weights,), InputPenalty(prior))
    model.compile(optimizer_name, "mse", steps_per_execution=NUM_STEPS)
    model.optimizer.build(model.trainable_variables)
    return model, prior, [(v, v.numpy()) for v in (*model.variables, *model.optimizer.variables)]


def fit_mixture(w, optimizer_name, learning_rate, components=8, **initial_values):
    model, prior, initial_state = make_model(optimizer_name, len(w), components)
    for variable, value in initial_state:
        variable.assign(value)
    prior.assign(**initial_values)
    x = np.tile(w.astype("float32"), (NUM_STEPS, 1))
    model.optimizer.learning_rate = learning_rate
    model.fit(x, 0 * x[:, :1], batch_size=1, verbose=0)
    return prior


def sample_mixture(mu, sigma, pi, num_weights):
    rng = np.random.default_rng(0)
    j = rng.choice(len(pi), size=num_weights, p=pi)
    return rng.normal(mu[j], sigma[j])


@pytest.mark.parametrize(
    ("optimizer", "learning_rate", "scale"),
    [
        ("adam", 1e-4, 3),
        ("adam", 1e-3, 0.1),
        ("adam", 1e-2, 0.02),
        ("adam", 2e-2, 0.1),
        ("adam", 0.1, 0.02),
        ("sgd", 1e-4, 3),
        ("sgd", 1e-2, 0.1),
    ],
)
def test_mixture_converges_at_any_learning_rate_and_scale(optimizer, learning_rate, scale):
    mu, sigma, pi = scale * np.array([0, 1]), scale * np.array([0.1, 0.3]), np.array([0.7, 0.3])
    w = sample_mixture(mu, sigma, pi, 1000)
    prior = fit_mixture(w, optimizer, learning_rate)
    expected = np.log(stats.norm.pdf(w[:, None], mu, sigma) @ pi).mean()
    assert expected - array(prior.log_prob(w.astype("float32"))).mean() < 0.1


def test_mixture_recovers_known_parameters():
    mu, sigma, pi = np.array([-1, 0, 1.5]), np.array([0.1, 0.2, 0.15]), np.array([0.2, 0.5, 0.3])
    w = sample_mixture(mu, sigma, pi, 4000)
    prior = fit_mixture(w, "adam", 0.05, 3, means=[-0.7, 0.3, 1], stddevs=0.4)
    np.testing.assert_allclose([prior.means, prior.stddevs, prior.mixing], [mu, sigma, pi], 0, 0.02)


def make_trained_prior(optimizer, num_steps=4, **arguments):
    prior = MixtureOfGaussiansPrior(3, num_examples=1, **arguments)
    model = sequential((6,), InputPenalty(prior))
    model.compile(optimizer, "mse", run_eagerly=BACKEND == "tensorflow")
    x = np.tile(normal(6) / 10, (num_steps, 1))
    model.fit(x, 0 * x[:, :1], batch_size=1, verbose=0)
    return prior


def get_parameters(prior):
    return np.stack([prior.means, prior.stddevs, prior.mixing])


@pytest.mark.parametrize("strength", [0.0, 1.0])
def test_mixture_is_invariant_to_weight_decay(strength):
    decayed, undecayed = (
        make_trained_prior(optimizers.Adam(0.1, weight_decay=decay), strength=strength)
        for decay in (1.0, None)
    )
    assert_close(get_parameters(decayed), get_parameters(undecayed))


def test_weight_decay_alone_does_not_move_a_trained_mixture():
    prior = make_trained_prior(optimizers.Adam(0.1))
    expected, theta = get_parameters(prior), prior.trainable_weights[0]
    for _ in range(10):
        with keras.StatelessScope([(v, v.value) for v in prior.variables]) as scope:
            prior.penalty(normal(6))
        for variable in prior.variables:
            variable.assign(scope.get_current_value(variable))
        theta.assign(theta - 0.013 * theta)
    assert_close(get_parameters(prior), expected)


@pytest.mark.parametrize("optimizer", [optimizers.SGD, optimizers.Ftrl])
def test_mixture_step_is_bounded(optimizer):
    prior = make_trained_prior(optimizer(10.0), num_steps=1, strength=100.0, stddevs=0.2)
    np.testing.assert_allclose(np.abs(np.log((prior.stddevs - 1e-3) / 0.199)), 1 / 32, 1e-3)


def test_penalty_does_not_change_the_mixture():
    prior = make_trained_prior(optimizers.Adam(0.1), num_steps=1)
    expected = get_parameters(prior)
    assert array(prior.penalty(normal(6))) == array(prior.penalty(normal(6)))
    assert_close(get_parameters(prior), expected, 0)


@pytest.mark.backends("jax")
def test_penalty_leaks_no_tracer_under_jit():
    import jax

    prior = MixtureOfGaussiansPrior(3, num_examples=1)
    assert_close(jax.jit(prior.penalty)(normal(6)), array(prior.penalty(normal(6))))
    assert prior.has_default_start()


def test_stddev_grows_from_its_lower_bound():
    w = normal(1000)
    prior = fit_mixture(w, "adam", 1e-3, means=np.linspace(-2, 2, 8), stddevs=1e-3)
    assert array(prior.log_prob(w)).mean() > stats.norm.logpdf(w).mean() - 0.1


def test_merge_preserves_the_moments_of_a_pair():
    prior = MixtureOfGaussiansPrior(
        means=[-1, 0.5, 0.52], stddevs=0.1, mixing=[0.2, 0.6, 0.2], num_examples=1
    )
    assert prior.merge() == 2
    np.testing.assert_allclose(prior.mixing, [0.2, 0.8, 0], atol=1e-6)
    assert prior.means[1] == pytest.approx(0.505)
    assert prior.stddevs[1] ** 2 == pytest.approx(0.01 + 0.75 * 0.25 * 0.02**2, 1e-5)
    assert prior.merge() == 2
