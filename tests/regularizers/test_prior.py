import keras
import numpy as np
import pytest
from helpers import array, assert_close, gradient, mlp, normal, sequential
from keras import layers
from scipy import stats

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior, LaplacePrior, MixtureOfGaussiansPrior

MIXTURE = {"means": [-1.0, 0.2, 1.5], "stddevs": [0.3, 0.1, 0.5], "mixing": [0.2, 0.5, 0.3]}
COMPONENTS = [
    stats.Normal(mu=m, sigma=s) for m, s in zip(MIXTURE["means"], MIXTURE["stddevs"], strict=True)
]
CASES = {
    "gaussian": (lambda: GaussianPrior(4.0, num_examples=7, mean=0.3), stats.norm(0.3, 0.5)),
    "laplace": (lambda: LaplacePrior(0.7, num_examples=7), stats.laplace(0, 0.7)),
    "mixture": (
        lambda: MixtureOfGaussiansPrior(num_examples=7, strength=1.0, **MIXTURE),
        stats.Mixture(COMPONENTS, weights=MIXTURE["mixing"]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_prior_density_penalty_and_samples_match_scipy(name):
    prior, reference = CASES[name][0](), CASES[name][1]
    w = normal(3, 2)
    assert_close(prior.log_prob(w), reference.logpdf(w.astype(float)))
    assert array(prior(w)) == 0
    assert_close(prior.penalty(w), -reference.logpdf(w.astype(float)).sum() / 7)
    samples = array(prior.sample((50, 100), seed=1))
    assert samples.shape == (50, 100)
    assert stats.kstest(samples.ravel(), reference.cdf).pvalue > 0.01
    assert_close(prior.sample((50, 100), seed=1), samples, 0)


def test_gaussian_prior_broadcasts_a_precision_vector_over_inputs():
    prior = GaussianPrior([1.0, 4.0, 9.0], num_examples=1)
    w = normal(2, 2, 3, 5)
    assert_close(prior.log_prob(w), stats.norm(0, 1 / np.array([[1], [2], [3]])).logpdf(w))
    with pytest.raises(ValueError, match="one entry for each input"):
        prior(normal(4, 3))


@pytest.mark.parametrize("batch_size", [16, 64])
def test_gaussian_prior_reaches_the_ridge_solution_at_any_batch_size(batch_size):
    x = normal(64, 3)
    t = x @ [1.0, -2.0, 0.5] + 0.3 * normal(64, seed=1)
    prior = GaussianPrior(40.0, num_examples=64)
    net = sequential((3,), layers.Dense(1, use_bias=False, kernel_regularizer=prior))
    steps = 100 * 64 // batch_size
    schedule = keras.optimizers.schedules.CosineDecay(0.1, steps)
    net.compile(keras.optimizers.SGD(schedule), GaussianLikelihood(2.0), steps_per_execution=100)
    net.fit(np.tile(x, (100, 1)), np.tile(t, 100), batch_size, shuffle=False, verbose=0)
    ridge = np.linalg.solve(2 * x.T @ x + 40 * np.eye(3), 2 * x.T @ t)
    assert_close(net.layers[0].kernel[:, 0], ridge, 2e-3)


def test_negative_log_posterior_is_the_normalized_total():
    net = mlp(kernel_regularizer=GaussianPrior(4.0, num_examples=9))
    net.compile("sgd", GaussianLikelihood(0.25))
    x, t = normal(9, 3), normal(9, 2, seed=1)
    log_prior = sum(stats.norm(0, 0.5).logpdf(array(layer.kernel)).sum() for layer in net.layers)
    expected = -stats.norm(array(net(x)), 2).logpdf(t).sum() - log_prior
    assert kbr.negative_log_posterior(net, x, t, batch_size=4) == pytest.approx(expected)
    assert 9 * net.evaluate(x, t, verbose=0) == pytest.approx(expected + log_prior)
    net.compile("sgd", "mse")
    with pytest.raises(ValueError, match="GaussianLikelihood"):
        kbr.negative_log_posterior(net, x, t)


@pytest.mark.parametrize(
    ("make_prior", "name"),
    [
        (lambda: GaussianPrior(num_examples=4), "precision"),
        (lambda: LaplacePrior(num_examples=4), "scale"),
        (lambda: MixtureOfGaussiansPrior(3, num_examples=4, strength=1.0), "strength"),
    ],
)
def test_prior_hyperparameter_applies_at_the_next_step(make_prior, name):
    prior = make_prior()
    net = sequential((3,), layers.Dense(2, kernel_regularizer=prior))
    net.compile(keras.optimizers.SGD(1.0), lambda t, y: 0 * y)
    kernel, x, records = net.layers[0].kernel, normal(4, 3), []

    class SetHyperparameter(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            _ = self.model
            setattr(prior, name, 5.0)
            records.append(
                (array(kernel), gradient(lambda: prior.penalty(kernel.value), [kernel])[0])
            )

    net.fit(x, x[:, :2], epochs=2, callbacks=[SetHyperparameter()], verbose=0)
    (before, penalty_gradient), (after, _) = records
    assert_close(before - after, penalty_gradient, 1e-4)
