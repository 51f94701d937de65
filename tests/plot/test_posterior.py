import keras
import numpy as np
import pytest
from helpers import mlp, normal, sequential

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import GaussianPrior

LINE = np.array([1.0, -1.0, 0.0], "float32")


def test_error_bars_draws_the_interval():
    net = mlp(1, 1, kernel_regularizer=GaussianPrior(num_examples=3))
    net.compile(loss=kbr.losses.GaussianLikelihood())
    posterior = kbr.Posterior(net, LINE[:, None], LINE)
    band = kbr.plot.error_bars(posterior, LINE, (LINE, LINE)).collections[0].get_paths()[0].vertices
    prediction = posterior.predict(LINE[:, None])
    assert band[:, 1].max() == pytest.approx(
        (prediction.mean + 1.959964 * prediction.variance**0.5).max()
    )


def test_relevance_sorts_by_stddev_and_keeps_names_as_text():
    ax = kbr.plot.relevance(GaussianPrior([1, 100, 4], num_examples=1), [r"$\a$", "b", "c"])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", "c", r"$\a$"]
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0.1, 0.5, 1])


@pytest.mark.parametrize("activation", ["softmax", None])
def test_error_maps_shows_uncertainty_of_each_pixel(activation):
    net = sequential((None, None, 1), keras.layers.Conv2D(2, 1, activation=activation))
    net.compile(loss="categorical_crossentropy" if activation else "mse")
    x = normal(2, 4, 5, 1)
    posterior = kbr.Posterior(net, x, np.concatenate([x > 0, x <= 0], axis=-1))
    prediction, axes = posterior.predict(x), kbr.plot.error_maps(posterior, x)
    expected = 1 - prediction.mean.max(-1) if activation else prediction.variance[..., 0] ** 0.5
    np.testing.assert_allclose(axes[1, 2].images[0].get_array(), expected[1])
