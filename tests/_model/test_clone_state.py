"""A clone keeps the state that its config omits."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers
from scipy.special import softmax

from keras_bayesreg._model.cloning import clone_model


class Temperature(keras.Layer):
    def __init__(self, temperature=1.0, **kwargs):
        super().__init__(**kwargs)
        self.temperature, self.offsets, self._gain = temperature, np.zeros(3, "float32"), 1.0

    def call(self, logits):
        return keras.ops.softmax(
            self._gain * keras.ops.add(logits, self.offsets) / self.temperature
        )


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3, "relu")

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x):
        return self.dense(x)


def test_clone_model_copies_attributes_assigned_after_construction():
    model, x = sequential((None, 3), Temperature()), normal(2, 5, 3)
    model.layers[0].temperature, model.layers[0].offsets = 3.0, np.float32([1, 0, 2])
    clone = clone_model(model)
    model.layers[0].offsets[:] = 0
    assert_close(clone(x), softmax((x + np.array([1, 0, 2])) / 3, axis=-1))


def test_clone_model_copies_settings_of_sublayers_outside_the_config():
    model, x = sequential((4,), Block()), normal(8, 4)
    dense = model.layers[0].dense
    dense.activation, dense.trainable = keras.activations.tanh, False
    clone = clone_model(model)
    assert_close(clone(x), np.tanh(x @ array(dense.kernel)))
    assert not clone.layers[0].dense.trainable
    assert not clone.compiled


def test_clone_model_rejects_private_state_at_an_open_length():
    model = sequential((None, 3), Temperature())
    model.layers[0]._gain = 5.0
    with pytest.raises(ValueError, match="computes something else"):
        clone_model(model)
