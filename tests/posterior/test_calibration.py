import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    array,
    assert_close,
    flat,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    CURVE,
    TABLE,
    compute_coverage,
    fit_repeated,
)
from scipy import special
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import GaussianPrior


def test_calibration_lowers_nll_of_overconfident_network_only():
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")

    def compute_nll(p):
        return -np.log(p[np.arange(len(p)), y[600:]]).mean()

    for rate, precision, max_ratio in ((0.05, None, 0.8), (0.005, 2.0, 1.05)):
        prior = precision and GaussianPrior(precision, num_examples=600)
        net = sequential(
            (64,),
            layers.Dense(50, "tanh", kernel_regularizer=prior),
            layers.Dense(10, "softmax", kernel_regularizer=prior),
        )
        net.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
        net.fit(np.tile(x[:600], (50, 1)), np.tile(y[:600], 50), 100, verbose=0)
        averaged = kbr.Posterior(net, x[:600], y[:600]).predict(x[600:]).mean
        assert compute_nll(averaged) < max_ratio * compute_nll(net.predict(x[600:], verbose=0))


@pytest.mark.parametrize("weights", ["last_layer", "all"])
def test_calibration_covers_new_data_after_interpolation(weights):
    x = normal(1200, 20)
    t = np.sin(x[:, :1]) + x[:, 1:2] / 2 + 0.3 * normal(1200, 1, seed=1)
    net = sequential((20,), layers.Dense(256, "relu"), layers.Dense(256, "relu"), layers.Dense(1))
    net.compile("adam", "mse")
    shuffling = tf.data.Dataset.from_tensor_slices((x[:200], t[:200])).shuffle(200).batch(64)
    posterior = kbr.Posterior(fit_repeated(net, x[:200], t[:200], 40), shuffling, weights=weights)
    assert np.std(array(net(x[:200])) - t[:200]) < 0.1
    assert 0.9 <= compute_coverage(posterior, x[200:], t[200:]) <= 0.99


def test_calibration_is_unchanged_by_unit_weights_and_leaves_model_as_is():
    x, t = TABLE[:200], CURVE[:200] + 0.4 * normal(200, 1, seed=5)
    options = {"kernel_regularizer": keras.regularizers.L2(1e-4)}
    stack = (
        layers.Dense(32, "relu", **options),
        layers.BatchNormalization(momentum=0.8),
        layers.Dropout(0.05),
    )
    net = sequential((4,), *stack, layers.Dense(1))
    net.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=50)
    variables = flat(fit_repeated(net, x, t, 150, batch_size=200, shuffle=False).variables)
    plain, weighted = (kbr.Posterior(net, x, t, sample_weight=w) for w in (None, np.ones(200)))
    assert weighted.noise_precision == pytest.approx(plain.noise_precision, 0.2)
    new_targets = CURVE[300:] + 0.4 * normal(1000, 1, seed=6)
    assert 0.9 <= compute_coverage(weighted, TABLE[300:], new_targets) <= 0.99
    np.testing.assert_array_equal(flat(net.variables), variables)


def test_calibration_asks_for_validation_data_if_retraining_is_too_costly():
    x = normal(2, 200, 200, 1)
    net = sequential(x.shape[1:], layers.Conv2D(8, 1), layers.Conv2D(16, 3), layers.Conv2D(1, 1))
    net.compile(loss="mse")
    t = array(net(x)) + 0.001 * normal(2, 198, 198, 1)
    with pytest.raises(ValueError, match=r"multiply-adds.*Pass `validation_data"):
        kbr.Posterior(net, x, t)
    posterior = kbr.Posterior(net, x[:1], t[:1], validation_data=(x[1:], t[1:]))
    assert posterior.predict(x).variance.mean() == pytest.approx(1e-6, 0.2)


@pytest.mark.parametrize("dispersion", [1, 4])
def test_calibration_estimates_poisson_dispersion(dispersion):
    rate = np.exp(2 + 0.5 * TABLE[:, :1])
    counts = dispersion * np.random.default_rng(0).poisson(rate / dispersion)
    net = sequential((4,), layers.Dense(1, "exponential"))
    net.set_weights([0.5 * np.eye(4, 1), np.array([2.0])])
    net.compile(loss="poisson")
    posterior = kbr.Posterior(net, TABLE, counts)
    assert_close(posterior.predict(TABLE).variance, dispersion * rate, 0.1)
    assert posterior.predict_interval(TABLE)[0].min() == 0


@pytest.mark.parametrize(("noise", "logit_scale"), [(1.5, 6), (4.0, 6), (4.0, 100)])
def test_calibration_of_few_label_probe_nears_best_temperature(noise, logit_scale):
    labels = np.arange(1100) % 10
    x = normal(10, 96, seed=1)[labels] + noise * normal(1100, 96)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    kernel = LogisticRegression(alpha=0.1, fit_intercept=False).fit(x[:100], labels[:100]).coef_.T
    net = sequential((96,), layers.Dense(10, "softmax", use_bias=False))
    net.set_weights([logit_scale * kernel / 20])
    net.compile(loss="sparse_categorical_crossentropy")

    def compute_nll(p):
        return -np.log(p[range(1000), labels[100:]] + 1e-30).mean()

    scales = np.geomspace(0.1, 30, 60)
    best = min(compute_nll(special.softmax(s * x[100:] @ kernel, axis=1)) for s in scales)
    actual = compute_nll(kbr.Posterior(net, x[:100], labels[:100]).predict(x[100:]).mean)
    assert actual < min(1.1 * best + 0.03, compute_nll(array(net(x[100:]))))


def test_validation_data_calibrates_variance_and_probabilities():
    rng, kernel = np.random.default_rng(0), normal(4, 3)
    p = special.softmax(TABLE @ kernel, axis=1)
    labels = (p.cumsum(1) < rng.random((1300, 1))).sum(1)
    inputs = keras.Input((4,))
    heads = {"label": layers.Dense(3, "softmax", False), "value": layers.Dense(3, None, False)}
    net = keras.Model(inputs, {name: head(inputs) for name, head in heads.items()})
    for head in heads.values():
        head.kernel.assign(3 * kernel)
    net.compile(loss={"label": "sparse_categorical_crossentropy", "value": "mse"})
    mean, stddevs = 3 * TABLE @ kernel, np.array([0.5, 1, 3])
    memorized = {"label": p[:200].argmax(1), "value": mean[:200] + 0.01 * normal(200, 3)}
    held_out = {"label": labels, "value": mean + stddevs * normal(1300, 3, seed=7)}
    posterior = kbr.Posterior(net, TABLE[:200], memorized, validation_data=(TABLE, held_out))
    prediction = posterior.predict(TABLE)
    assert prediction.variance["value"].mean(0) == pytest.approx(stddevs**2, 0.15)
    assert np.abs(prediction.mean["label"] - p).mean() < 0.03
    assert posterior.predict_interval(TABLE[:2])[0]["label"] is None
    served = posterior.as_model(0.9).predict(TABLE[:2], verbose=0)
    assert (list(served["lower"]), list(served["prediction_set"])) == (["value"], ["label"])
