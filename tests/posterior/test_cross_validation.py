import dataclasses

import keras
import numpy as np
import pytest
from helpers import array, normal, sequential
from keras import layers
from posterior.references import TABLE

import keras_bayesreg as kbr
from keras_bayesreg.losses import HeteroscedasticLikelihood
from keras_bayesreg.posterior import cross_validation


def shorten_retraining(monkeypatch, num_steps):
    config = dataclasses.replace(
        cross_validation._CONFIG, schedule_lengths=(num_steps,), num_folds=2
    )
    monkeypatch.setattr(cross_validation, "_CONFIG", config)


def test_cross_validation_calibrates_each_regression_output(monkeypatch):
    shorten_retraining(monkeypatch, 150)
    inputs = keras.Input((4,))
    h = layers.Dense(8, "tanh")(inputs)
    heads = [
        layers.Dense(2),
        layers.Dense(2, "softmax"),
        layers.Dense(2),
        layers.Dense(1, "exponential"),
    ]
    net = keras.Model(inputs, [head(h) for head in heads])
    net.compile(
        loss=["mse", "sparse_categorical_crossentropy", HeteroscedasticLikelihood(), "poisson"]
    )
    mean, p, moments, rate = map(array, net(TABLE))
    y = [
        mean + np.array([0.3, 3]) * normal(1300, 2, seed=1),
        p.argmax(1),
        moments[:, :1] + np.exp(moments[:, 1:]) * normal(1300, 1, seed=2),
        3 * np.random.default_rng(0).poisson(rate / 3),
    ]
    variance = kbr.Posterior(net, TABLE, y).predict(TABLE).variance
    expected = {0: [0.09, 9], 2: np.exp(2 * moments[:, 1:]), 3: 3 * rate}
    for index, true_variance in expected.items():
        ratio = np.mean(variance[index] / true_variance, axis=0)
        assert np.all((ratio > 0.9) & (ratio < 1.5))


def test_cross_validation_asks_for_validation_data_if_copy_cannot_match(monkeypatch):
    shorten_retraining(monkeypatch, 25)
    embedding = layers.Embedding(5, 3, embeddings_initializer="he_normal")
    net = sequential((None,), embedding, layers.SimpleRNN(8, dropout=0.1), layers.Dense(1))
    net.compile(loss="mse")
    x = np.random.default_rng(0).integers(5, size=(200, 3))
    with pytest.raises(ValueError, match=r"stays far above.*Pass `validation_data"):
        kbr.Posterior(net, x, array(net(x)) + 1e-4 * normal(200, 1), weights="last_layer")


def test_cross_validation_falls_back_to_gcv_bound_for_few_weights(monkeypatch):
    shorten_retraining(monkeypatch, 25)
    net = sequential((4,), layers.Dense(5, "tanh"), layers.Dense(1))
    net.compile(loss="mse")
    x, noise = TABLE[:310], 1e-3 * normal(310, 1, seed=1)
    variance = kbr.Posterior(net, x, array(net(x)) + noise).predict(TABLE).variance
    expected = np.mean(noise**2) / (1 - 31 / 310) ** 2 * (1 + 2.5 / 310**0.5)
    assert variance.mean() == pytest.approx(expected, 0.15)
