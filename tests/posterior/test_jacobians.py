import keras
import numpy as np
import pytest
from helpers import (
    array,
    assert_close,
    derivative,
    flat,
    gradient,
    normal,
    sequential,
)
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from posterior.references import (
    T,
    X,
    append_ones,
    make_small_network,
)

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.posterior.layer_io import LinearCollector
from keras_bayesreg.regularizers import GaussianPrior


def make_mixed_network():
    net = sequential(
        (5,),
        layers.Embedding(6, 3),
        layers.Conv1D(3, 2, padding="causal", dilation_rate=2, activation="tanh"),
        layers.BatchNormalization(),
        layers.Dense(2),
        layers.GRU(2),
        layers.Dense(1),
    )
    prior = GaussianPrior(2.0, num_examples=4)
    for weight in net.trainable_weights:
        weight.regularizer = prior
    net.compile(loss=GaussianLikelihood(1.0))
    return net, np.random.default_rng(0).integers(6, size=(4, 5))


@pytest.mark.parametrize("curvature", ["full", "diagonal"])
def test_jacobian_matches_autodiff_for_each_layer_type(curvature):
    net, x = make_mixed_network()
    j = np.array([flat(gradient(lambda e=e: net(e[None]), net.trainable_weights)) for e in x])
    h = j.T @ j if curvature == "full" else np.diag(np.square(j).sum(0))
    expected = np.diag(j @ np.linalg.inv(h + 2 * np.eye(len(h))) @ j.T) + 1
    assert_close(
        kbr.Posterior(net, x, normal(4), curvature=curvature).predict(x).variance[:, 0],
        expected,
        1e-4,
    )


def test_last_layer_posterior_equals_linear_regression_on_features():
    net = make_small_network(2, None)
    net.compile(loss=GaussianLikelihood(1.0))
    phi = append_ones(array(net.layers[0](X)))
    expected = np.diag(phi @ np.linalg.inv(phi.T @ phi + 2 * np.eye(6)) @ phi.T) + 1
    assert_close(kbr.Posterior(net, X, T, weights="last_layer").predict(X).variance[:, 1], expected)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 4)),
    st.sampled_from([{"strides": (1, 2)}, {"strides": 3}, {"dilation_rate": (2, 1)}]),
    st.sampled_from(["same", "valid"]),
)
def test_linear_collector_patches_reproduce_convolution(size, spacing, padding):
    conv, x = layers.Conv2D(2, size, padding=padding, **spacing), normal(2, 7, 6, 3)
    expected = array(conv(x)).reshape(2, -1, 2)
    assert_close(
        array(LinearCollector(conv).extract_inputs(x)) @ array(conv.kernel).reshape(-1, 2), expected
    )


@keras.saving.register_keras_serializable("tests")
class TiedAutoencoder(keras.Model):
    def build(self, shape):
        prior = GaussianPrior(num_examples=20)
        self.encoder = layers.Dense(2, "tanh", use_bias=False, kernel_regularizer=prior)
        self.encoder.build(shape)

    def call(self, x):
        return keras.ops.matmul(self.encoder(x), keras.ops.transpose(self.encoder.kernel))


def test_jacobian_includes_both_uses_of_tied_kernel():
    net, x = TiedAutoencoder(), normal(20, 3)
    net(x)
    net.compile(loss=GaussianLikelihood(4.0))
    w = array(net.encoder.kernel)

    def compute_outputs(w):
        return (np.tanh(x @ w) @ w.T).ravel()

    steps = np.eye(6).reshape(6, 3, 2)
    j = np.stack([derivative(lambda h, e=e: compute_outputs(w + h * e)) for e in steps], axis=1)
    variance = np.diag(j @ np.linalg.inv(np.eye(6) + 4 * j.T @ j) @ j.T) + 1 / 4
    assert_close(kbr.Posterior(net, x, x).predict(x).variance.ravel(), variance, 1e-4)
