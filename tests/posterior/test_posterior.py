import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    array,
    assert_close,
    mlp,
    sequential,
)
from keras import layers
from posterior.references import (
    CURVE,
    LABELS,
    NEW,
    TABLE,
    T,
    X,
    make_linear_model,
)
from scipy import sparse

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior


def test_posterior_is_independent_of_data_container():
    net, weights = make_linear_model(np.ones(4), 1.0)[0], np.linspace(1, 3, 20)
    expected = kbr.Posterior(net, X, T, sample_weight=weights).log_evidence
    frames = (pd.DataFrame(a).convert_dtypes() for a in (X, T))
    dataset = tf.data.Dataset.from_tensor_slices((X, T, weights)).batch(19)
    for data in (frames, (sparse.coo_matrix(X), T)):
        actual = kbr.Posterior(net, *data, sample_weight=weights)
        assert actual.log_evidence == pytest.approx(expected, 1e-5)
    assert kbr.Posterior(net, dataset).log_evidence == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="`sample_weight` must be None"):
        kbr.Posterior(net, dataset, sample_weight=weights)


@pytest.mark.parametrize("dtype", ["uint8", bool])
def test_posterior_is_independent_of_label_encoding(dtype):
    net, one_hot = mlp(3, 3, "softmax"), np.eye(3, dtype=dtype)[LABELS]
    results = []
    for kind, y in (("sparse_", LABELS), ("", one_hot)):
        net.compile(loss=f"{kind}categorical_crossentropy")
        posterior = kbr.Posterior(net, X, y)
        error = kbr.penalties.error_curve(net, X, y, kbr.layers.Noise(1.0), [0.0])
        results.append([posterior.log_evidence, posterior.variance_scale, *error])
    assert results[1] == pytest.approx(results[0])


def test_posterior_ignores_zero_weight_examples():
    net = mlp(3, 3, "softmax", kernel_regularizer=GaussianPrior(0.01, num_examples=20))
    net.layers[1].kernel.assign(10 * net.layers[1].kernel)
    net.compile(loss="sparse_categorical_crossentropy")
    y = array(net(X)).argmax(1)
    expected = kbr.Posterior(net, X, y)
    x, y, weights = np.vstack([X, X]), np.append(y, (y + 1) % 3), np.repeat([1, 0], 20)
    with pytest.raises(ValueError, match="num_examples=20, but the data has 40"):
        kbr.Posterior(net, x, y, sample_weight=weights)
    net.layers[0].kernel_regularizer.num_examples = 40
    actual = kbr.Posterior(net, x, y, sample_weight=weights)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, 1e-5)
    assert actual.variance_scale == pytest.approx(expected.variance_scale, 1e-4)
    assert actual.temperature == pytest.approx(expected.temperature, 1e-4)
    assert actual.variance_scale < 1
    with pytest.raises(ValueError, match="zero for every example"):
        kbr.Posterior(net, x, y, sample_weight=0 * weights)


@pytest.mark.parametrize(
    ("units", "loss", "y", "message"),
    [
        (2, "mae", T, "GaussianLikelihood"),
        (2, None, T, "Compile"),
        (2, "mse", T[:, 0], "shaped like the outputs"),
        (2, keras.losses.SparseCategoricalCrossentropy(True), LABELS, "integers from 0 to 1"),
        (2, "sparse_categorical_crossentropy", LABELS % 2, "End the model in a softmax"),
        (5000, "mse", T, 'curvature="kron"'),
    ],
)
def test_posterior_rejects_invalid_model_or_targets(units, loss, y, message):
    net = sequential((3,), layers.Dense(units))
    net.compile(loss=loss)
    with pytest.raises(ValueError, match=message):
        kbr.Posterior(net, X, y, curvature="full")


def test_progress_bar_appears_only_after_delay(monkeypatch, capsys):
    net = mlp(4, 1)
    net.compile(loss="mse")
    monkeypatch.setattr("keras_bayesreg._data.adapters._PROGRESS_DELAY_SECONDS", 100)
    kbr.Posterior(net, TABLE[:9], CURVE[:9])
    assert not capsys.readouterr().out
    monkeypatch.setattr("keras_bayesreg._data.adapters._PROGRESS_DELAY_SECONDS", -1)
    kbr.Posterior(net, TABLE[:9], CURVE[:9])
    assert "9/9" in capsys.readouterr().out


def test_posterior_leaves_loss_and_prior_unchanged():
    net = mlp(kernel_regularizer=(prior := GaussianPrior(2.0, num_examples=20)))
    net.compile(loss=GaussianLikelihood())
    assert np.all(kbr.Posterior(net, X, T, validation_data=(X, T)).noise_precision != 1)
    assert (net.loss.precision, net.loss.estimated, prior.precision) == (1, True, 2)


def test_posterior_accepts_nan_only_if_network_imputes_it():
    inputs = keras.Input((3,))
    head, x = layers.Dense(2), np.where(X > 1, np.nan, X)
    imputing = keras.Model(inputs, head(keras.ops.where(keras.ops.isnan(inputs), 0.0, inputs)))
    plain = keras.Model(inputs, head(inputs))
    for net in (imputing, plain):
        net.compile(loss="mse")
    expected = kbr.Posterior(plain, np.nan_to_num(x), T)
    assert_close(
        kbr.Posterior(imputing, x, T).predict(x).variance,
        expected.predict(np.nan_to_num(x)).variance,
    )
    for call in (lambda: kbr.Posterior(plain, x, T), lambda: expected.predict(x)):
        with pytest.raises(ValueError, match="`x` holds NaN"):
            call()


@pytest.mark.backends("tensorflow")
def test_posterior_accepts_frame_with_strings():
    frame = pd.DataFrame({"site": ["a", "b"] * 10, "area": X[:, 0]})
    inputs = {
        "site": keras.Input((1,), dtype="string", name="site"),
        "area": keras.Input((1,), name="area"),
    }
    one_hot = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(inputs["site"])
    head = layers.Dense(2)
    net = keras.Model(inputs, head(layers.Concatenate()([one_hot, inputs["area"]])))
    numeric, x = sequential((4,), head), np.column_stack([np.eye(3)[[1, 2] * 10], X[:, 0]])
    for model in (net, numeric):
        model.compile(loss="mse")
    expected = kbr.Posterior(numeric, x, T).predict(x).variance
    assert_close(kbr.Posterior(net, frame, T).predict(frame[["area", "site"]]).variance, expected)


@pytest.mark.parametrize("uses_indices", [False, True])
def test_as_model_equals_predict_after_fitting_on_integers(uses_indices):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            values = keras.ops.bitwise_and(x, 1) if uses_indices else x
            return self.dense(keras.ops.cast(values, "float32"))

    net, x = Network(), np.abs(3 * X).astype("int32")
    net(x)
    net.compile(loss="mse")
    posterior, new = kbr.Posterior(net, x, T), x if uses_indices else NEW
    assert_close(posterior.as_model().predict(new, verbose=0)["mean"], posterior.predict(new).mean)
