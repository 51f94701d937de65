import keras
import numpy as np
from helpers import BACKEND, assert_close, flat, mlp, normal, sequential
from scipy import stats

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import GaussianPrior, MixtureOfGaussiansPrior

LINE = np.array([1.0, -1.0, 0.0], "float32")


def test_mixture_plots_show_the_history_and_the_density():
    prior = MixtureOfGaussiansPrior(3, num_examples=4)
    net = sequential((3,), keras.layers.Dense(2, kernel_regularizer=prior))
    history = kbr.callbacks.MixtureHistory(prior)
    net.compile("adam", "mse", run_eagerly=BACKEND == "tensorflow")
    net.fit(normal(4, 3), normal(4, 2), epochs=2, callbacks=[history], verbose=0)
    means = kbr.plot.mixture_history(history).lines[1].get_ydata()
    assert (len(set(means)), means[-1]) == (3, prior.means[1])
    w, density = kbr.plot.mixture(net).lines[-1].get_data()
    assert_close(density, stats.norm(prior.means, prior.stddevs).pdf(w[:, None]) @ prior.mixing)


def test_prior_functions_leaves_weights_unchanged():
    net = mlp(1, 1, kernel_regularizer=GaussianPrior(num_examples=3))
    before = flat(net.weights)
    lines = kbr.plot.prior_functions(net, LINE, 5, seed=0).lines
    assert len({line.get_ydata()[0] for line in lines}) == 5
    assert (flat(net.weights) == before).all()
