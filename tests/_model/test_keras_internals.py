import itertools

import keras
import numpy as np
import pytest
from helpers import array, normal, sequential
from keras import layers

from keras_bayesreg._model import keras_internals


class StepRecorder(keras.regularizers.Regularizer):
    """Records the model and the shapes of each `TrainingStep` that a regularizer finds."""

    def __init__(self):
        self.records = []

    def __call__(self, w):
        step = keras_internals.find_training_step()
        self.records.append(
            step and (step.model, *(t is not None and t.shape[1] for t in step[1:]))
        )
        return keras.ops.sum(w)


def test_get_attributes_excludes_properties():
    attributes = keras_internals.get_attributes(layers.Dense(3, "relu"))
    assert (attributes["units"], attributes["activation"]) == (3, keras.activations.relu)
    assert "trainable" not in attributes


def test_find_members_finds_sublayers_in_containers():
    holder, first, second = layers.Layer(), layers.Dense(1), layers.Dense(1)
    holder.sublayers = {"first": first, "others": [second]}
    assert set(keras_internals.find_members(holder, keras.Layer)) == {first, second}


def test_get_compile_arguments_returns_the_received_objects():
    model, loss = sequential((1,), layers.Dense(1)), keras.losses.Huber()
    model.compile("sgd", loss, loss_weights=0.5)
    arguments = keras_internals.get_compile_arguments(model)
    assert (arguments["loss"], arguments["loss_weights"]) == (loss, 0.5)


def test_get_metric_direction_reads_compiled_metrics():
    model = sequential((1,), layers.Dense(1, "sigmoid"))
    model.compile("sgd", "mse", metrics=["accuracy", "mae"], run_eagerly=True)
    model.test_on_batch(normal(2, 1), np.ones((2, 1)))
    directions = [keras_internals.get_metric_direction(model, n) for n in ("accuracy", "mae", "x")]
    assert directions == ["up", "down", None]


def test_get_mask_reads_tensors_and_placeholders():
    x = np.array([[[1.0], [0.0]]], "float32")
    assert array(keras_internals.get_mask(layers.Masking()(x))).tolist() == [[1, 0]]
    assert keras_internals.get_mask(layers.Masking()(keras.Input((2, 1)))).shape == (None, 2)
    assert keras_internals.get_mask(layers.Dense(1)(x)) is None


def test_can_assign_variables_requires_a_scope_on_jax():
    assert keras_internals.can_assign_variables() == (keras.config.backend() != "jax")
    with keras.StatelessScope():
        assert keras_internals.can_assign_variables()


def test_is_nested_call_distinguishes_direct_calls():
    class Probe(layers.Layer):
        def call(self, x):
            return x * float(keras_internals.is_nested_call(self))

    x = np.ones((1, 1), "float32")
    assert (array(Probe()(x)).item(), array(sequential((1,), Probe())(x)).item()) == (0, 1)


def test_is_nested_call_ignores_fit():
    results, model = [], sequential((1,), layers.Dense(1))
    record = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: results.append(keras_internals.is_nested_call(layers.Identity()))
    )
    model.compile("sgd", "mse")
    model.fit(normal(2, 1), normal(2, 1), epochs=0, callbacks=[record], verbose=0)
    assert results == [False]


def test_find_training_step_returns_the_outer_model_and_its_batch():
    recorder = StepRecorder()
    inner = sequential((2,), layers.Dense(5, kernel_regularizer=recorder))
    inner.compile("sgd", "mse")
    outer = sequential((2,), inner, layers.Dense(3))
    outer.compile("sgd", lambda t, y: y * t[:, :1])
    outer.train_on_batch(normal(6, 2), normal(6, 4), np.ones((6, 3)))
    assert recorder.records[-1] == (outer, 3, 4, 3)


def test_find_training_step_needs_a_compiled_loss():
    recorder = StepRecorder()
    model = sequential((2,), layers.Dense(5, kernel_regularizer=recorder))
    assert model.losses
    model.compile("sgd", "mse")
    assert model.losses
    recorder(np.ones(1))
    assert recorder.records == [None, (model, False, False, False), None]


def test_call_once_per_step_caches_within_one_evaluation_of_losses():
    counter = itertools.count()

    class Counting(keras.regularizers.Regularizer):
        def __call__(self, w):
            return keras_internals.call_once_per_step(counter.__next__)

    dense = layers.Dense(1, kernel_regularizer=Counting(), bias_regularizer=Counting())
    model = sequential((1,), dense)
    assert (model.losses, model.losses, Counting()(None)) == ([0, 0], [1, 1], 2)


def test_get_fit_arguments_prefers_those_of_the_outermost_call():
    class Overriding(keras.Sequential):
        def fit(self, x, *args, extra=None, **kwargs):
            return super().fit(x[:2], args[0][:2], class_weight={0: 2.0}, callbacks=[Interrupt()])

    class Interrupt(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            raise InterruptedError(keras_internals.get_fit_arguments(self.model))

    model, x, y = Overriding([keras.Input((1,)), layers.Dense(1)]), normal(4, 1), np.zeros(4)
    model.compile("sgd", "mse")
    with pytest.raises(InterruptedError) as error:
        model.fit(x, y, 3, validation_split=0.5, extra=7, callbacks=[])
    arguments = error.value.args[0]
    assert arguments.pop("x") is x
    assert arguments.pop("y") is y
    assert isinstance(arguments.pop("callbacks"), keras.callbacks.CallbackList)
    expected = {"batch_size": 3, "validation_split": 0.5, "extra": 7, "class_weight": {0: 2.0}}
    assert arguments == expected
    assert keras_internals.get_fit_arguments(model) == {}
