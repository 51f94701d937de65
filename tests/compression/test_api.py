import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import flat, mlp, normal, sequential
from keras import layers
from sklearn.datasets import load_digits

import keras_bayesreg as kbr
from keras_bayesreg.compression import api
from keras_bayesreg.compression.quantization import rate_control
from keras_bayesreg.compression.quantization.config import QuantizationConfig

PIXELS, LABELS = load_digits(return_X_y=True)
PIXELS = (PIXELS / 16).astype("float32")
TRAIN, VALIDATION = (PIXELS[:1280], LABELS[:1280]), (PIXELS[1280:], LABELS[1280:])


def train_classifier(*hidden):
    net = sequential((64,), layers.Dense(200, "relu"), *hidden, layers.Dense(10, "softmax"))
    net.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    net.fit(*TRAIN, batch_size=64, epochs=5, verbose=0)
    return net


@pytest.fixture(autouse=True)
def fewer_rate_updates(monkeypatch):
    """Shorten the runs, which also fuses their steps."""
    monkeypatch.setattr(rate_control, "CONFIG", QuantizationConfig(num_updates=25))


@pytest.fixture(scope="module")
def trained_classifier():
    keras.utils.set_random_seed(0)
    return train_classifier()


def test_compress_meets_ratio_with_plain_keras_model(trained_classifier, tmp_path, capsys):
    net = trained_classifier
    before = flat(net.weights)
    small, report = kbr.compress(
        net, *TRAIN, ratio=50, epochs=40, batch_size=128, validation_data=VALIDATION
    )
    assert "Quantizing for ratio=50" in capsys.readouterr().out
    assert (flat(net.weights) == before).all()

    size = kbr.compression.save_weights(small, tmp_path / "small.kbr")
    assert 50 <= 4 * net.count_params() / size == report.ratio < 60
    assert report.before == pytest.approx(
        net.evaluate(*VALIDATION, verbose=0, return_dict=True), 1e-4
    )
    small.set_weights(net.get_weights())
    kbr.compression.load_weights(small, tmp_path / "small.kbr")
    assert report.after == pytest.approx(
        small.evaluate(*VALIDATION, verbose=0, return_dict=True), 1e-4
    )
    assert report.after["accuracy"] > report.before["accuracy"] - 0.03

    assert small.compiled
    assert "bayesreg" not in json.dumps(keras.saving.serialize_keras_object(small))
    first = report.layers[0]
    assert first.sparsity == pytest.approx(np.mean(flat(small.layers[0].weights) == 0))
    assert first.codebook == len(np.unique(small.get_weights()[0])) - 1
    assert f"{first.bytes:,}" in str(report)


def test_compress_accepts_model_that_compiles_itself():
    class Task(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.hidden, self.head = layers.Dense(100, "relu"), layers.Dense(10, "softmax")
            self.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

        def build(self, shape):
            self.call(keras.Input(shape[1:]))

        def call(self, x):
            return self.head(self.hidden(x))

    net = Task()
    net.fit(*TRAIN, epochs=4, verbose=0)
    assert kbr.compress(net, *TRAIN, ratio=10, epochs=2, verbose=0)[1].agreement > 0.9


def test_compress_distills_scaled_regressor_from_dataset():
    x = normal(1024, 4)
    t = (1000 * np.sin(x[:, :1] + x[:, 1:2])).astype("float32")
    prior = kbr.regularizers.GaussianPrior(num_examples=1024)
    net = sequential(
        (4,),
        layers.Dense(64, "tanh", kernel_regularizer=prior),
        layers.Dense(64, "tanh"),
        layers.Dense(1),
        layers.Rescaling(1000),
    )
    net.compile(keras.optimizers.Adam(0.01), kbr.losses.GaussianLikelihood())
    net.fit(x, t, epochs=8, verbose=0)
    dataset = tf.data.Dataset.from_tensor_slices((x, t)).batch(64)
    small, report = kbr.compress(net, dataset, ratio=30, epochs=13, verbose=0)
    assert report.ratio >= 30
    assert report.agreement > 0.95
    assert "bayesreg" not in json.dumps(keras.saving.serialize_keras_object(small))


class HybridModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed = layers.Embedding(50, 16, trainable=False)
        self.inner = keras.Sequential(
            [
                layers.DepthwiseConv1D(3),
                layers.BatchNormalization(),
                layers.GRU(16, return_sequences=True),
            ]
        )
        self.attend, self.head = layers.MultiHeadAttention(2, 8), layers.Dense(1)

    def call(self, tokens):
        h = self.inner(self.embed(tokens))
        return self.head(self.attend(h, h)[:, 0])


def test_compress_quantizes_all_kernels_and_no_statistics():
    tokens = np.random.default_rng(0).integers(50, size=(32, 4))
    net = HybridModel()
    net(tokens)
    net.compile("adam", "mse", run_eagerly=True)
    small, report = kbr.compress(
        net, tokens, normal(32), ratio=12, epochs=1, batch_size=16, verbose=0
    )
    assert (type(small), small.embed.trainable, report.ratio >= 12) == (HybridModel, False, True)
    assert all(len(np.unique(w)) <= 11 for w in small.get_weights() if w.size > 40)
    assert len(np.unique(small.inner.layers[1].moving_variance.numpy())) > 4


def test_compress_leaves_original_model_unchanged():
    keras.config.set_dtype_policy("mixed_float16")
    pixels = keras.Input((64,), name="pixels")
    hidden = layers.Dense(100, "relu", kernel_regularizer="l2")
    net = keras.Model({"pixels": pixels}, layers.Dense(1, "sigmoid")(hidden(pixels)))
    options = {"metrics": ["accuracy"], "steps_per_execution": 4}
    net.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", **options)
    x, y = {"pixels": TRAIN[0]}, TRAIN[1] == 0
    net.fit(x, y, epochs=2, verbose=0)

    def get_state():
        values = flat([*net.weights, *net.optimizer.variables]).tolist()
        return values, net.get_config(), net.get_compile_config(), len(net.trainable_weights)

    before = get_state()
    _, report = kbr.compress(net, x, y, ratio=60, epochs=8, batch_size=64, verbose=0)
    assert report.after["accuracy"] > 0.98
    assert get_state() == before


@pytest.mark.parametrize("named", [False, True])
def test_compress_replaces_gaussian_losses_with_weighted_squared_errors(named):
    x = keras.Input((1,))
    y = layers.Dense(2)(layers.Dense(400)(x))
    net = keras.Model(x, [layers.Identity(name=name)(y) for name in "za"])
    losses = {"z": kbr.losses.GaussianLikelihood(9.0), "a": kbr.losses.GaussianLikelihood(0.5)}
    weights = {"z": 1.0, "a": 2.0}
    net.compile(
        None, *(d if named else list(d.values()) for d in (losses, weights)), run_eagerly=True
    )
    x = normal(64, 1)
    z, a = net.predict(x, verbose=0)
    held_out = x, [z + 1, a + 3]
    _, report = kbr.compress(net, x, ratio=3, epochs=1, validation_data=held_out, verbose=0)
    assert report.before["loss"] == pytest.approx(9 * 1**2 + 2 * 0.5 * 3**2, 1e-4)


def test_compress_keeps_invariance_of_tangent_prop_model():
    net = sequential((2,), layers.Dense(200, "relu"), layers.Dense(1))
    model = kbr.TangentPropModel(net, kbr.layers.Noise([0.0, 3.0]), augment=True)
    model.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=20)
    x = normal(30, 1) * [1, 1]  # The data alone cannot tell which input matters.
    model.fit(np.tile(x, (200, 1)), np.tile(x[:, 0], 200), verbose=0)
    small, _ = kbr.compress(model, x, ratio=8, epochs=190, batch_size=32, verbose=0)
    assert type(small) is keras.Sequential
    new = normal(200, 2) * [0.7, 3]
    assert np.abs(small.predict(new, 200, 0)[:, 0] - new[:, 0]).mean() < 0.15


def test_compress_keeps_effect_of_class_weights():
    x = normal(2000, 4)
    y = x[:, 0] + np.random.default_rng(0).logistic(size=2000) > 3
    net = sequential((4,), layers.Dense(200, "relu"), layers.Dense(1, "sigmoid"))
    net.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["recall"])
    net.fit(x, y, 100, 3, 0, class_weight={0: 1.0, 1: 20.0})
    _, report = kbr.compress(net, x, y, ratio=10, epochs=3, verbose=0)
    assert report.after["recall"] > 0.6
    assert (report.agreement > 0.93, report.measured_on) == (True, "held-out")


def test_compress_meets_speedup_and_ratio_with_kept_layer():
    norm = layers.BatchNormalization(momentum=0.9)
    net = train_classifier(norm, layers.Dense(30, "relu", name="kept"), layers.Dense(100, "relu"))
    last = net.layers[-1].name
    options = {"epochs": 9, "batch_size": 64, "validation_data": VALIDATION, "verbose": 0}
    small, report = kbr.compress(net, *TRAIN, speedup=4, ratio=12, keep=[last], **options)
    cost = sum(w.size for w in kbr.compression.slim(small).get_weights() if w.ndim == 2)
    assert report.multiply_adds == (64 * 200 + 200 * 30 + 30 * 100 + 100 * 10, cost)
    assert (report.speedup >= 4, report.ratio >= 12, report.agreement > 0.9) == (True,) * 3
    assert report.layers[0].units[0] < 100 < report.layers[0].units[1]
    assert (flat(small.get_layer(last).weights) == flat(net.get_layer(last).weights)).all()


def test_compress_returns_smallest_model_within_max_drop(trained_classifier, monkeypatch):
    def zero_units(distiller, weights, ratio, num_steps, keep_zeros):
        weights = [weights[0].round(2) * (np.arange(200) < 2000 / ratio), *weights[1:]]
        trials.append((np.count_nonzero(weights[0]), compute_accuracy(*weights), num_steps))
        return weights

    def compute_accuracy(w1, b1, w2, b2):
        return np.mean(
            (np.maximum(VALIDATION[0] @ w1 + b1, 0) @ w2 + b2).argmax(1) == VALIDATION[1]
        )

    net, trials = trained_classifier, []
    monkeypatch.setattr(api, "share_weights", zero_units)
    options = {
        "max_drop": 0.1,
        "epochs": 8,
        "batch_size": 128,
        "validation_data": VALIDATION,
        "verbose": 0,
    }
    small, _ = kbr.compress(net, *TRAIN, **options)
    acceptable_sizes = [
        size
        for size, accuracy, _ in trials
        if accuracy >= compute_accuracy(*net.get_weights()) - 0.1
    ]
    assert 0 < len(acceptable_sizes) < len(trials)
    assert np.count_nonzero(small.get_weights()[0]) == min(acceptable_sizes)
    assert sum(steps for *_, steps in trials) < 3 * 80


def test_compress_raises_with_best_model_if_ratio_is_missed(trained_classifier, tmp_path):
    with pytest.raises(kbr.compression.RatioNotReached, match="short of ratio=5000") as error_info:
        kbr.compress(trained_classifier, *TRAIN, ratio=5000, epochs=1, batch_size=640, verbose=0)
    best = error_info.value
    assert kbr.compression.save_weights(best.model, tmp_path / "best.kbr") == best.report.bytes
    assert 50 < best.report.ratio < 5000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratio": 1}, "`ratio`"),
        ({"epochs": 0}, "`epochs`"),
        ({"model": mlp()}, "Compile"),
        ({"x": np.full((4, 3), np.nan)}, "`x` holds NaN"),
        ({"x": np.zeros((0, 3)), "y": np.zeros((0, 2))}, "no examples"),
        ({"y": np.zeros((5, 2))}, "same number of examples"),
        ({"ratio": None}, "needs a budget"),
        ({"max_drop": 0.1}, "only one of the two"),
        ({"ratio": None, "max_drop": 0.1}, "needs `validation_data`"),
        ({"speedup": 1000}, "Cannot reach speedup=1000"),
        ({"keep": ["hidden"], "ratio": 3}, r"Cannot reach ratio=3.*'hidden' \(\d+"),
        ({"callbacks": [print]}, "must hold Keras callbacks"),
        ({"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "cannot hold ReduceLROnPlateau"),
        ({"callbacks": [keras.callbacks.EarlyStopping()]}, "cannot select the best epoch"),
        ({"keep": ["missing"]}, "no such layer"),
        ({"sample_weight": np.full(4, np.nan)}, "`sample_weight` holds NaN"),
        (
            {"x": tf.data.Dataset.from_tensors((normal(4, 3), normal(4, 2))).repeat(), "y": None},
            "endless",
        ),
        ({"x": iter([]), "y": None}, "generator"),
    ],
)
def test_compress_rejects_invalid_argument(change, message):
    net = mlp()
    net.layers[0].name = "hidden"
    net.compile("adam", "mse")
    with pytest.raises(ValueError, match=message):
        kbr.compress(**{"model": net, "x": normal(4, 3), "y": normal(4, 2), "ratio": 2, **change})


def test_compress_keeps_unregistered_losses_metrics_and_schedules():
    def compute_quartic_loss(t, y):
        return keras.ops.mean((y - t) ** 4, axis=-1)

    def compute_max_output(t, y):
        return keras.ops.max(y, axis=-1)

    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01

        def get_config(self):
            return {}

    net = sequential((3,), layers.Dense(100), layers.Dense(2))
    net.compile(
        keras.optimizers.SGD(Constant()),
        compute_quartic_loss,
        metrics=[compute_max_output],
        run_eagerly=True,
    )
    x, t = normal(8, 3), normal(8, 2)
    _, report = kbr.compress(net, x, t, ratio=3, epochs=1, validation_data=(x, t), verbose=0)
    assert report.before == pytest.approx(net.evaluate(x, t, verbose=0, return_dict=True), 1e-4)
