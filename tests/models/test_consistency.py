import dataclasses

import keras
import numpy as np
import pytest
from helpers import assert_close, mlp, mlp_logits, normal, sequential
from keras import layers, ops
from scipy import special

import keras_bayesreg as kbr
from keras_bayesreg._utils.tensor_ops import append_axes
from keras_bayesreg.models import labeler, relabeling
from keras_bayesreg.models.config import UNLABELED

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")
ENTROPY = "sparse_categorical_crossentropy"
X, Y, UNLABELED_X = normal(4, 3), np.arange(4) % 2, 3 * normal(12, 3, seed=1)


class UnitShift(kbr.layers.Transform):
    """Adds ξ, which is always 1."""

    moves_positions = False

    def transform(self, x, xi):
        return x + append_axes(xi, len(x.shape))

    def sample(self, x):
        return ops.ones((ops.shape(x)[0], 1))


def get_step_logs(net, loss, x, y, unlabeled, transform, learning_rate=0.0, **options):
    model = kbr.TangentPropModel(net, transform, **options)
    model.compile(keras.optimizers.SGD(learning_rate), loss, run_eagerly=True)
    history = model.fit(x, y, 4, steps_per_epoch=1, verbose=0, unlabeled=unlabeled).history
    return {name: values[0] for name, values in history.items()}


@pytest.fixture(autouse=True)
def _skip_ramp(monkeypatch):
    config = dataclasses.replace(UNLABELED, consistency_ramp_steps=1)
    monkeypatch.setattr(relabeling, "UNLABELED", config)


@pytest.fixture
def constant_pseudo_labels(monkeypatch):
    def compute_pseudo_labels(graph, labels, *_):
        return np.tile([0.25, 0.75], (len(labels), 1)), None

    monkeypatch.setattr(labeler, "compute_pseudo_labels", compute_pseudo_labels)


@pytest.mark.parametrize("smoothing", [0.0, 0.5])
def test_classifier_loss_is_cross_entropy_on_transformed_inputs(constant_pseudo_labels, smoothing):
    net, loss = (
        mlp(3, 2, "softmax"),
        keras.losses.CategoricalCrossentropy(label_smoothing=smoothing),
    )
    logits = mlp_logits(net.get_weights(), UNLABELED_X + 1)
    expected = -np.mean(special.log_softmax(logits, 1) @ [0.25, 0.75])
    data = X, np.eye(2)[Y], UNLABELED_X
    logs = get_step_logs(net, loss, *data, UnitShift([0.1]), unlabeled_strength=2.0)
    assert logs["unlabeled_loss"] == pytest.approx(2 * expected, 1e-4)
    assert logs["unlabeled_share"] == pytest.approx(0.75)
    assert logs["pseudo_label_min_share"] == 0


def test_multilabel_loss_is_the_mean_binary_cross_entropy(constant_pseudo_labels):
    net = mlp(3, 2, "sigmoid")
    z = mlp_logits(net.get_weights(), UNLABELED_X)
    expected = -np.mean(0.75 * special.log_expit(z) + 0.25 * special.log_expit(-z))
    logs = get_step_logs(net, "binary_crossentropy", X, np.eye(2)[Y], UNLABELED_X, None)
    assert logs["unlabeled_loss"] == pytest.approx(expected, 1e-4)
    assert "penalty" not in logs


def test_regression_loss_differentiates_both_predictions():
    net = sequential((3,), layers.Dense(1, use_bias=False, kernel_initializer="ones"))
    data = np.zeros((4, 3)), np.full(4, 2.0), UNLABELED_X  # The labeled ones have no gradient.
    logs = get_step_logs(net, "mse", *data, UnitShift([0.1]), 0.01, strength=0.0, augment=False)
    assert logs["unlabeled_loss"] == pytest.approx(9.0, 1e-4)
    assert_close(net.get_weights()[0][:, 0], np.full(3, 1 - 0.01 * 2 * 3), 1e-4)  # ∂(Σw)²/∂w


@pytest.mark.parametrize(("activation", "smoothing"), [("softmax", 0.5), ("sigmoid", 0.0)])
def test_sequence_labeling_loss_counts_confident_labels(activation, smoothing):
    net, x = sequential((5, 3), layers.Dense(2, activation)), normal(12, 5, 3)
    p, q = (net.predict_on_batch(x + shift) for shift in (0, 1))
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=smoothing)
    if activation == "sigmoid":
        p, q = (np.stack([value, 1 - value], -1) for value in (p, q))
        loss = "binary_crossentropy"
    labels = (p - smoothing / 2) / (1 - smoothing) > 0.8
    logs = get_step_logs(net, loss, x[:4], np.full((4, 5, 2), 0.5), x, UnitShift([0.1]))
    assert 0 < logs["unlabeled_share"] == pytest.approx(labels.sum(-1).mean())
    assert logs["unlabeled_loss"] == pytest.approx(-np.sum(labels * np.log(q), -1).mean(), 1e-4)


def test_multi_output_loss_is_the_weighted_sum(constant_pseudo_labels):
    x = keras.Input((3,))
    label = layers.Dense(2, "softmax", kernel_initializer="zeros", name="label")(x)
    value = layers.Dense(1, kernel_initializer="ones", name="value")(x)
    model = kbr.TangentPropModel(keras.Model(x, [label, value]), UnitShift([0.1]))
    model.compile("sgd", {"label": ENTROPY, "value": "mse"}, {"label": 2.0, "value": 0.5})
    y = {"label": Y, "value": normal(4)}
    history = model.fit(X, y, 4, steps_per_epoch=1, verbose=0, unlabeled=UNLABELED_X).history
    assert history["unlabeled_loss"] == pytest.approx([2 * np.log(2) + 0.5 * 9], 1e-4)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_predicted_map_is_transformed_with_the_input(activation):
    x, kernel = np.sign(normal(12, 8, 8, 1)), keras.initializers.Constant(np.array([9.0, -9.0]))
    net = sequential(
        (8, 8, 1), layers.Conv2D(2, 1, kernel_initializer=kernel, activation=activation)
    )
    y, loss = (
        np.eye(2)[(x[:4, ..., 0] > 0) * 1],
        "categorical_crossentropy" if activation else "mse",
    )
    arguments = net, loss, x[:4], y, x, kbr.layers.Flip()
    assert get_step_logs(*arguments, augment=True)["unlabeled_loss"] < 1e-4
    assert get_step_logs(*arguments, augment=True, targets="fixed")["unlabeled_loss"] > 1


def test_predicted_points_are_transformed_with_the_input():
    def locate_peak(x):
        return ops.sum(x * ops.arange(16.0)[:, None], axis=1)

    x = np.eye(16, dtype="float32")[2:14, :, None]
    net = sequential((16, 1), layers.Lambda(locate_peak), layers.Dense(1, None, False, "ones"))
    arguments = net, "mse", x[:4], 9 + normal(4, 1), x, kbr.layers.Flip(0, rank=1)
    assert get_step_logs(*arguments, augment=True, targets="points")["unlabeled_loss"] < 1e-4
    assert get_step_logs(*arguments, augment=True, targets="fixed")["unlabeled_loss"] > 1
