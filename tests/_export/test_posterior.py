"""An exported posterior returns the error bars of `Posterior.predict`."""

import keras
import numpy as np
import pytest
from export_runtimes import SUFFIXES, run_file
from helpers import assert_close, normal, sequential
from keras import layers

import keras_bayesreg as kbr

X = normal(12, 7, 8, 2)


def make_posterior(model, loss, y, x=X, **options):
    model.compile(loss=loss)
    return kbr.Posterior(model, x, y, validation_data=(x, y), **options)


def make_dense_posterior():
    names = ("gelu", "silu", "elu", "selu", "softplus", "leaky_relu", "sigmoid", "tanh")
    model = sequential(
        X.shape[1:],
        layers.Flatten(),
        layers.Dense(4, "gelu"),
        *(layers.Activation(name) for name in names[1:]),
        layers.Dense(4),
        layers.LayerNormalization(),
        layers.Dense(1, "exponential"),
    )
    posterior = make_posterior(model, "poisson", np.arange(12))
    assert posterior.curvature == "full"
    return posterior


def make_convolutional_posterior():
    x = keras.Input(X.shape[1:])
    h = layers.MaxPooling2D((3, 1), 2, "same")(
        layers.Conv2D(8, (1, 3), padding="same", activation="relu")(x)
    )
    h = h + layers.ReLU(6.0)(
        layers.BatchNormalization()(layers.DepthwiseConv2D((2, 1), padding="same")(h))
    )
    h = layers.Concatenate()(
        [layers.AveragePooling2D((1, 3), 2, "same")(h), layers.Conv2D(6, (1, 2), 2)(h)]
    )
    h = layers.GlobalAveragePooling2D()(h) + layers.GlobalMaxPooling2D()(h)
    model = keras.Model(x, layers.Dense(2, "softmax")(h))
    return make_posterior(
        model, "sparse_categorical_crossentropy", np.arange(12) % 2, curvature="kron"
    )


def make_signal_posterior():
    model = sequential(
        X.shape[1:],
        layers.Reshape((7, 16)),
        layers.Conv1D(3, 2, padding="causal"),
        layers.MaxPooling1D(),
        layers.Flatten(),
        layers.Dense(2),
    )
    return make_posterior(model, "mse", normal(12, 2))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(make_dense_posterior, marks=pytest.mark.backends("tensorflow")),
        pytest.param(make_convolutional_posterior, marks=pytest.mark.backends("tensorflow")),
        make_signal_posterior,
    ],
)
def posterior(request):
    keras.utils.set_random_seed(0)
    return request.param()


@pytest.mark.parametrize("format", SUFFIXES)
def test_export_equals_predict(posterior, export_file, format):
    x = 2 * X[:5]
    actual = run_file(export_file(posterior, format, confidence_level=0.8), x)
    expected = posterior.predict(x)
    assert_close(actual["mean"], expected.mean, 1e-5)
    assert_close(actual["variance"], expected.variance, 1e-4)
    if posterior.model.loss == "sparse_categorical_crossentropy":
        assert actual["prediction_set"].tolist() == posterior.predict_set(x, 0.8).tolist()
    else:
        assert_close([actual["lower"], actual["upper"]], posterior.predict_interval(x, 0.8), 1e-4)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_export_names_the_error_bars_of_each_output(export_file, format):
    x = keras.Input((3,))
    model = keras.Model(x, {"price": layers.Dense(1)(x), "kind": layers.Dense(3, "softmax")(x)})
    model.compile(loss={"price": "mse", "kind": "sparse_categorical_crossentropy"})
    posterior = kbr.Posterior(
        model, normal(12, 3), {"price": normal(12), "kind": np.arange(12) % 3}
    )
    x = normal(4, 3, seed=1)
    actual = run_file(export_file(posterior, format, confidence_level=0.6), x)
    assert_close(actual["variance_price"], posterior.predict(x).variance["price"], 1e-4)
    assert actual["prediction_set_kind"].tolist() == posterior.predict_set(x, 0.6)["kind"].tolist()


@pytest.mark.backends("tensorflow")
def test_saved_model_holds_the_lookup_table_of_a_posterior(export_file):
    import tensorflow as tf

    lookup = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, layers.Dense(1)])
    x = tf.constant([["a"], ["b"]] * 6)
    posterior = make_posterior(model, "mse", normal(12), x)
    actual = run_file(export_file(posterior, "tf_saved_model"), x)
    assert_close(actual["variance"], posterior.predict(x).variance)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: layers.PReLU(name="unsupported"),
        lambda: layers.Lambda(lambda h: keras.ops.split(h, 2, 2)[1], name="unsupported"),
        lambda: layers.Resizing(3, 3, name="unsupported"),
    ],
)
def test_export_names_a_layer_without_a_portable_gradient(make_layer, export_file, tmp_path):
    stack = layers.Conv2D(1, 3), make_layer(), layers.Flatten(), layers.Dense(1)
    with pytest.raises(ValueError, match=r"unsupported.*SavedModel"):
        export_file(make_posterior(sequential(X.shape[1:], *stack), "mse", normal(12)), "onnx")
    assert not list(tmp_path.iterdir())
