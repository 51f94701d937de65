import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers
from scipy import stats

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood


def test_gaussian_likelihood_matches_scipy_for_either_target_shape():
    t, y = normal(6, 3), normal(6, 3, seed=1)
    assert_close(GaussianLikelihood(4.0)(t, y), -stats.norm(y, 0.5).logpdf(t).sum(1).mean())
    expected = -stats.norm(y[:, 0], 1).logpdf(t[:, 0]).mean()
    assert_close(GaussianLikelihood()(t[:, 0], y[:, :1]), expected)
    with pytest.raises(ValueError, match="shaped like the outputs"):
        GaussianLikelihood()(t[:, 0], y)


@pytest.mark.parametrize(
    "weights",
    [None, normal(4) ** 2, normal(4, 4) ** 2],
    ids=["unweighted", "per_example", "per_step"],
)
def test_gaussian_likelihood_sums_unmasked_steps(weights):
    is_unmasked = np.arange(4) < np.array([[4], [1], [3], [2]])
    x, t = normal(4, 4, 2) * is_unmasked[..., None], normal(4, 4, 3, seed=1)
    net = sequential((4, 2), layers.Masking(), layers.Dense(3))
    net.compile(loss=GaussianLikelihood(4.0))
    steps = -stats.norm(array(net(x)), 0.5).logpdf(t).sum(2) * is_unmasked
    expected = (steps * (1 if weights is None else weights.reshape(4, -1))).sum(1).mean()
    assert net.evaluate(x, t, sample_weight=weights, verbose=0) == pytest.approx(expected, 1e-5)
    identity = kbr.layers.Noise(0.0)
    assert_close(kbr.penalties.average_error(net, x, t, identity, net.loss, 1), steps.sum(1))
    squares = np.square(array(net(x)) - t).mean(2)
    actual = kbr.penalties.average_error(net, x, t, identity, "mse", 1)
    assert_close(actual, np.average(squares, 1, is_unmasked))


def test_gaussian_likelihood_precision_applies_at_the_next_step():
    net = sequential((1,), layers.Dense(1, use_bias=False, kernel_initializer="zeros"))
    loss = GaussianLikelihood(1.0)
    net.compile(keras.optimizers.SGD(0.1), loss)
    net.train_on_batch(np.ones((1, 1)), np.ones(1))
    loss.precision = 5.0
    net.train_on_batch(np.ones((1, 1)), np.ones(1))
    assert net.get_weights()[0].item() == pytest.approx(0.1 + 0.1 * 5 * 0.9)


def test_gaussian_likelihood_excludes_a_masked_example():
    net = sequential((2,), layers.Masking(), layers.Dense(1, kernel_initializer="ones"))
    net.compile(loss=GaussianLikelihood())
    loss = net.evaluate(np.array([[1.0, 2], [0, 0]]), np.array([4.0, 100]), verbose=0)
    assert loss == pytest.approx(-stats.norm.logpdf(1) / 2)
