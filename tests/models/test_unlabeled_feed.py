import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import BACKEND, assert_close, flat, mlp, mlp_logits, normal, sequential
from keras import layers
from scipy import special

import keras_bayesreg as kbr
from keras_bayesreg.models.labeler import WindowLabeler

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")
ENTROPY = "sparse_categorical_crossentropy"
X, Y, UNLABELED = normal(4, 3), np.arange(4) % 2, 3 * normal(12, 3, seed=1)


def make_model(net=None, loss=ENTROPY, optimizer=None, **compile_options):
    model = kbr.TangentPropModel(net or mlp(3, 2, "softmax"), seed=0)
    model.compile(optimizer or keras.optimizers.SGD(0.0), loss, **compile_options)
    return model


def get_fit_logs(x=X, y=Y, unlabeled=UNLABELED, loss=ENTROPY, **options):
    options = {"batch_size": 4, "steps_per_epoch": 1, "verbose": 0, **options}
    model = make_model(loss=loss, run_eagerly=True)
    history = model.fit(x, y, unlabeled=unlabeled, **options).history
    return {name: values[-1] for name, values in history.items()}


def test_fit_moves_the_boundary_to_the_gap_between_clusters():
    y = np.arange(400) % 2
    x = np.random.default_rng(0).normal(np.outer(3 * y - 1.5, [1, 0]), [0.4, 1.0])
    labeled = np.array([[-1.0, -1.5], [1.0, 1.5]])  # Their bisector cuts through both clusters.
    assert np.mean((x @ labeled[1] > 0) != y) > 0.1
    net = sequential((2,), layers.Dense(2, "softmax"))
    model = make_model(net, optimizer=keras.optimizers.Adam(0.05), steps_per_execution=20)
    model.fit(labeled, np.arange(2), steps_per_epoch=200, verbose=0, unlabeled=x)
    assert np.mean(net.predict_on_batch(x).argmax(1) != y) < 0.03


def test_fit_keeps_a_minority_class():
    y = (np.arange(1000) % 10 == 0).astype(int)
    x = normal(1000, 8) + np.outer(3 * y, np.eye(8)[0])
    net = sequential((8,), layers.Dense(32, "relu"), layers.Dense(1, "sigmoid"))
    model = make_model(
        net, "binary_crossentropy", keras.optimizers.Adam(0.01), steps_per_execution=20
    )
    history = model.fit(x[:100], y[:100], steps_per_epoch=300, verbose=0, unlabeled=x[100:]).history
    assert np.mean(net.predict_on_batch(x[y == 1]) > 0.5) > 0.6  # Bayes's rule recalls 0.78.
    assert history["pseudo_label_min_share"] == [pytest.approx(0.1, abs=0.03)]


def test_warmup_restarts_with_each_fit_but_not_on_resuming():
    model = make_model()

    def get_losses(**options):
        options = {"epochs": 25, "steps_per_epoch": 1, "verbose": 0, **options}
        return np.array(
            model.fit(X, Y, 4, unlabeled=UNLABELED, **options).history["unlabeled_loss"]
        )

    model.optimizer.iterations.assign(10_000)
    losses = get_losses()
    assert not losses[:5].any()
    assert_close(losses[10:], np.full(15, losses[-1]))
    assert_close(get_losses(initial_epoch=23), losses[23:])


@pytest.mark.parametrize(("is_frozen", "expected"), [(False, [80, 240]), (True, [80])])
def test_relabeling_stops_only_for_constant_features(monkeypatch, is_frozen, expected):
    model, steps, label_window = make_model(steps_per_execution=20), [], WindowLabeler.label_window
    model.model.layers[0].trainable = not is_frozen

    def record_step(self, window):
        steps.append(int(model.optimizer.iterations.numpy()))
        return label_window(self, window)

    monkeypatch.setattr(WindowLabeler, "label_window", record_step)
    model.fit(X, Y, 4, steps_per_epoch=400, verbose=0, unlabeled=UNLABELED)
    assert steps == expected


def test_fit_is_reproducible():
    def train_model():
        model = make_model(optimizer=keras.optimizers.SGD(0.1))
        model.fit(X, Y, 2, steps_per_epoch=30, verbose=0, unlabeled=UNLABELED)
        return flat(model.model.weights).tolist()

    assert train_model() == train_model()


class UnlabeledBatches(keras.utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return UNLABELED[4 * index : 4 * index + 4]


@pytest.mark.parametrize(
    "make_unlabeled",
    [
        lambda: tf.data.Dataset.from_tensor_slices((UNLABELED, np.zeros(12))).batch(5),
        UnlabeledBatches,
        lambda: pd.DataFrame(UNLABELED, columns=list("abc"))[list("cab")],
    ],
    ids=["tf.data", "PyDataset", "reordered columns"],
)
def test_unlabeled_data_forms_give_the_same_loss(make_unlabeled):
    actual = get_fit_logs(pd.DataFrame(X, columns=list("abc")), Y, make_unlabeled())
    assert actual["unlabeled_loss"] == pytest.approx(get_fit_logs()["unlabeled_loss"], 1e-4)
    assert actual["unlabeled_loss"] > 0


def test_validation_split_keeps_the_column_order():
    x, y = pd.DataFrame(np.tile(X, (2, 1)), columns=list("abc")), np.tile(Y, 2)
    unlabeled = pd.DataFrame(UNLABELED, columns=list("abc"))[list("cab")]
    actual = get_fit_logs(x, y, unlabeled, validation_split=0.5)
    assert actual["unlabeled_loss"] == pytest.approx(get_fit_logs()["unlabeled_loss"], 1e-4)


def test_infinite_data_is_read_one_window_at_a_time():
    counter = itertools.count()
    unlabeled = (normal(1000, 3) for _ in counter)
    labeled = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(500)
    model = make_model()
    history = model.fit(labeled, steps_per_epoch=1, verbose=0, unlabeled=unlabeled).history
    assert np.isfinite(history["unlabeled_loss"]).all()
    assert next(counter) < 5


def test_pydataset_gets_epoch_hooks_and_sets_the_epoch_length():
    class ShardedDataset(keras.utils.PyDataset):
        num_batches, num_epochs = 505, 0

        def __getitem__(self, index):
            return X[:2], Y[:2]

        def on_epoch_end(self):
            self.num_epochs += 1

    model, dataset = make_model(sequential((3,), layers.Dense(2, "softmax"))), ShardedDataset()
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", True)
    )
    history = model.fit(dataset, verbose=0, callbacks=[stop], unlabeled=UNLABELED)
    assert history.params["steps"] == 505
    assert dataset.num_epochs > 0


def test_variable_length_token_ids_train_without_a_transform():
    stack = layers.Embedding(9, 4), layers.GlobalAveragePooling1D(), layers.Dense(2, "softmax")
    net = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    rng = np.random.default_rng(0)
    unlabeled = tf.data.Dataset.range(3, 6).map(lambda n: tf.random.uniform((6, n), 0, 9, "int32"))
    x = rng.integers(9, size=(4, 7))
    history = (
        make_model(net).fit(x, Y, 2, steps_per_epoch=4, verbose=0, unlabeled=unlabeled).history
    )
    assert history["unlabeled_loss"] == [pytest.approx(np.log(2), 0.05)]  # Logits start near 0.


def test_weights_metrics_and_validation_use_only_labeled_examples():
    x, y = normal(8, 3), np.arange(8) % 2
    losses = -special.log_softmax(mlp_logits(mlp(3, 2).get_weights(), x), 1)[np.arange(8), y]
    logs = get_fit_logs(x, y, validation_split=0.5, class_weight={0: 3, 1: 1})
    assert logs["loss"] == pytest.approx(np.mean(losses[:4] * [3, 1, 3, 1]), 1e-4)
    assert logs["val_loss"] == pytest.approx(losses[4:].mean(), 1e-4)
    assert "val_unlabeled_loss" not in logs


@pytest.mark.parametrize(("policy", "transform"), [("float32", None), ("mixed_float16", 0.1)])
def test_batch_statistics_ignore_unlabeled_data_and_training_resumes(tmp_path, policy, transform):
    keras.config.set_dtype_policy(policy)
    norm = layers.BatchNormalization(momentum=0.0)
    prior = kbr.regularizers.GaussianPrior(num_examples=4)
    net = sequential((3,), norm, layers.Dropout(0.1), layers.Dense(2, "softmax"))
    transform = transform and kbr.layers.Noise(transform)
    model = kbr.TangentPropModel(
        kbr.with_prior(net, prior), transform, augment=False, unlabeled_strength=0.5
    )
    model.compile("sgd", ENTROPY, jit_compile=BACKEND != "torch")
    options = {"batch_size": 4, "steps_per_epoch": 2, "verbose": 0, "unlabeled": UNLABELED + 5}
    model.fit(X, Y, **options)
    assert_close(model.model.layers[0].moving_mean, X.mean(0), 1e-2)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.run_eagerly = BACKEND == "tensorflow"
    loaded.fit(X, Y, epochs=2, initial_epoch=1, **options)
    assert loaded.unlabeled_strength == 0.5
    assert loaded.optimizer.iterations.numpy() > model.optimizer.iterations.numpy()
    assert np.isfinite(flat(loaded.weights)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unlabeled": normal(12, 4)}, r"`unlabeled` \(4,\)"),
        ({"unlabeled": tf.data.Dataset.from_tensor_slices(UNLABELED)}, "must be batched"),
        ({"unlabeled": UNLABELED[:0]}, "`unlabeled` holds no examples"),
        ({"unlabeled": np.where(UNLABELED > 5, np.nan, UNLABELED)}, "`unlabeled` holds NaN"),
        ({"unlabeled": 255 * UNLABELED}, "Scale both"),
        ({"unlabeled": iter([UNLABELED])}, "generator `unlabeled` ran out"),
        ({"unlabeled": None}, "`fit` needs `unlabeled`"),
        ({"loss": "mse", "y": normal(4, 2)}, "Pass a `transform`"),
        ({"sample_weight": np.ones(4), "class_weight": {0: 2}}, "`class_weight`"),
        ({"y": None}, "no targets"),
        ({"y": None, "unlabeled": None}, "no targets"),
    ],
)
def test_fit_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        get_fit_logs(**arguments)
