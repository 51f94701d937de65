"""Data, models and closed-form results that the tests of the posterior share."""

import numpy as np
from helpers import (
    array,
    derivative,
    flat,
    mlp,
    mlp_logits,
    normal,
    sequential,
)
from keras import layers
from scipy import stats

from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior

X, NEW = normal(20, 3) + 0.5, 2 * normal(5, 3, seed=2)
T = X @ normal(3, 2, seed=3) + 1 + 0.3 * normal(20, 2, seed=1)
LABELS = np.arange(20) % 3
TABLE = normal(1300, 4)
CURVE = np.sin(TABLE[:, :1]) + TABLE[:, 1:2] / 2 + 0.1 * normal(1300, 1, seed=1)


def append_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def make_linear_model(alphas, beta):
    """Return a linear model at its mode, and the covariance of each output's weights."""
    covariance = np.linalg.inv(np.diag(alphas) + beta * append_ones(X).T @ append_ones(X))
    mode = beta * covariance @ append_ones(X).T @ T
    kernel, bias = (GaussianPrior(a, num_examples=20) for a in (alphas[:3], alphas[3]))
    net = sequential((3,), layers.Dense(2, kernel_regularizer=kernel, bias_regularizer=bias))
    net.layers[0].kernel.assign(mode[:3]), net.layers[0].bias.assign(mode[3])
    net.compile(loss=GaussianLikelihood(beta))
    return net, covariance


def compute_log_evidence(alphas, beta):
    signal, pairs = (
        append_ones(X) / alphas @ append_ones(X).T,
        zip(T.T, beta * np.ones(2), strict=True),
    )
    return sum(stats.multivariate_normal(cov=signal + np.eye(20) / b).logpdf(t) for t, b in pairs)


def compute_mlp_jacobian(net, x):
    weights = [array(w) for w in net.trainable_weights]
    ends = np.cumsum([w.size for w in weights])

    def z(vector):
        return mlp_logits(
            [p.reshape(w.shape) for p, w in zip(np.split(vector, ends), weights, strict=False)], x
        )

    return np.stack(
        [derivative(lambda h, e=e: z(flat(weights) + h * e)) for e in np.eye(ends[-1])], -1
    )


def make_small_network(outputs, activation):
    prior = GaussianPrior(2.0, num_examples=20)
    return mlp(3, outputs, activation, kernel_regularizer=prior, bias_regularizer=prior)


def compute_coverage(posterior, x, t):
    prediction = posterior.predict(x)
    return np.mean(np.abs(prediction.mean - t) < 1.96 * np.sqrt(prediction.variance), axis=0)


def fit_repeated(net, x, t, repeats, epochs=1, **options):
    """Train with many steps to an epoch, since epochs are slow to start."""
    net.fit(*(np.concatenate([a] * repeats) for a in (x, t)), epochs=epochs, verbose=0, **options)
    return net
