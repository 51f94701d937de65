import keras
import numpy as np
import pytest
from helpers import mlp, normal

from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg.losses.compile_config import CompiledLossConfig, clone_compile_arguments
from keras_bayesreg.losses.evaluation import compute_loss_per_squared_error


def make_head(activation, loss):
    model = StatelessModel(mlp(3, 2, activation))
    return CompiledLossConfig(loss).make_heads(model, model(normal(4, 3)))[0]


@pytest.mark.parametrize(
    ("activation", "loss", "is_classifier", "is_regression"),
    [
        ("softmax", "sparse_categorical_crossentropy", True, False),
        (None, keras.losses.BinaryCrossentropy(from_logits=True), True, False),
        ("sigmoid", "dice", True, False),
        ("softmax", None, True, False),
        ("sigmoid", "mse", False, True),
        ("sigmoid", "mae", False, True),
        ("sigmoid", keras.losses.Huber(), False, True),
        ("exponential", "poisson", False, True),
        (None, "hinge", False, False),
    ],
)
def test_output_spec_takes_meaning_from_loss(activation, loss, is_classifier, is_regression):
    spec = make_head(activation, loss).spec
    assert (spec.is_classifier, spec.is_regression) == (is_classifier, is_regression)


@pytest.mark.parametrize("offset", [0.0, 1e-3])
def test_loss_per_squared_error_is_continuous_at_binary_targets(offset):
    head, targets = make_head(None, "mae"), np.eye(4, 2, dtype="float32") + offset
    residuals = keras.ops.convert_to_numpy(head.y) - targets
    actual = compute_loss_per_squared_error(head, keras.ops.array(targets))
    assert float(actual) == pytest.approx(np.abs(residuals).mean() / np.mean(residuals**2), 1e-4)


def test_clone_compile_arguments_copies_unregistered_objects():
    class Schedule(keras.optimizers.schedules.CosineDecay):
        pass

    def max_error(y_true, y_pred):
        return keras.ops.max(y_true - y_pred)

    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(Schedule(0.5, 9)))
    metric, model = keras.metrics.MeanMetricWrapper(max_error, name="worst"), mlp()
    model.compile(optimizer, "mse", metrics=[metric])
    clones = clone_compile_arguments(model)
    assert clones["optimizer"] is not optimizer
    assert float(clones["optimizer"].inner_optimizer.learning_rate) == 0.5
    assert clones["metrics"][0] is not metric
    assert float(clones["metrics"][0](np.array([3.0]), np.array([1.0]))) == 2
