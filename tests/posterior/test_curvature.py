import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    array,
    assert_close,
    flat,
    mlp_logits,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    LABELS,
    NEW,
    T,
    X,
    append_ones,
    compute_mlp_jacobian,
    make_linear_model,
    make_small_network,
)
from scipy import special

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior


@pytest.mark.parametrize("case", ["weighted", "unscaled"])
def test_kronecker_block_is_exact_for_weighted_and_unscaled_data(case):
    counts, x = np.arange(20) % 3, X * np.where(np.arange(20) % 3, 1, 10)[:, None]
    if case == "unscaled":
        counts, x = np.ones(20), X + [2e4, 2e4, 0] * X[:, 2:]
    x = x.astype("float32")
    net = make_linear_model(np.ones(4), 2.0)[0]
    covariance = np.linalg.inv(np.eye(4) + 2 * counts * append_ones(x).T @ append_ones(x))
    dataset = tf.data.Dataset.from_tensor_slices((x, T, counts)).batch(8)
    actual = kbr.Posterior(net, dataset, curvature="kron").predict(NEW).variance[:, 0]
    assert_close(actual - 0.5, np.diag(append_ones(NEW) @ covariance @ append_ones(NEW).T), 1e-4)


def test_bias_supports_precision_per_unit():
    kernel, bias = (GaussianPrior(a, num_examples=20) for a in (1.0, [1.0, 50.0]))
    net = sequential((3,), layers.Dense(2, kernel_regularizer=kernel, bias_regularizer=bias))
    net.compile(loss=GaussianLikelihood(1.0))
    variance = kbr.Posterior(net, X, T, curvature="kron").predict(np.zeros((1, 3))).variance
    assert_close(variance[0], [1 + 1 / 21, 1 + 1 / 70])


@pytest.mark.parametrize("curvature", ["full", "diagonal"])
@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        ("softmax", "sparse_categorical_crossentropy", LABELS),
        ("softmax", "sparse_categorical_crossentropy", LABELS[:, None].astype(float)),
        (None, keras.losses.CategoricalCrossentropy(from_logits=True), np.eye(3)[LABELS]),
    ],
)
def test_classifier_evidence_matches_float64_gauss_newton(curvature, activation, loss, y):
    net = make_small_network(3, activation)
    net.compile(loss=loss)
    j, w = compute_mlp_jacobian(net, X), flat(net.trainable_weights)
    p = special.softmax(mlp_logits([array(v) for v in net.trainable_weights], X), axis=1)
    h = np.einsum("nci,ncd,ndj->ij", j, p[:, :, None] * (np.eye(3) - p[:, None]), j)
    h = h if curvature == "full" else np.diag(h.diagonal())
    expected = (
        np.log(p[np.arange(20), LABELS]).sum()
        - w @ w
        - np.linalg.slogdet(np.eye(len(w)) + h / 2)[1] / 2
    )
    assert kbr.Posterior(net, X, y, curvature=curvature).log_evidence == pytest.approx(
        expected, 1e-5
    )


def test_kronecker_block_matches_convolution_formula():
    prior = GaussianPrior(2.0, num_examples=6)
    conv = layers.Conv2D(2, 2, kernel_regularizer=prior, bias_regularizer=prior)
    net = sequential((3, 3, 1), conv, layers.Flatten(), layers.Dense(1, trainable=False))
    net.compile(loss=GaussianLikelihood(1.0))
    x, g = normal(6, 3, 3, 1), array(net.layers[-1].kernel).reshape(4, 2)
    a = append_ones(
        np.lib.stride_tricks.sliding_window_view(x[..., 0], (2, 2), (1, 2)).reshape(-1, 4)
    )
    precision = np.kron(a.T @ a / 24, 6 * g.T @ g) + 2 * np.eye(10)
    j = np.einsum("nti,to->nio", a.reshape(6, 4, 5), g).reshape(6, 10)
    posterior = kbr.Posterior(net, x, normal(6), curvature="kron")
    assert_close(
        posterior.predict(x).variance[:, 0], np.diag(j @ np.linalg.inv(precision) @ j.T) + 1
    )
    assert posterior.effective_parameters == pytest.approx(
        10 - 2 * np.trace(np.linalg.inv(precision)), 1e-5
    )
