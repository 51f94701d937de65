"""Small networks, data and references that several test modules share."""

import subprocess
import sys

import keras
import numpy as np
from keras import layers

from keras_bayesreg._backend import backend

BACKEND = keras.config.backend()


def array(tensor):
    return np.array(keras.ops.convert_to_numpy(tensor), dtype="float64")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-5):
    """Compare in norm, so that entries near zero need no tolerance of their own."""
    actual, expected = array(actual), np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def assert_same_weights(a, b, tolerance=1e-5):
    assert_close(flat(a.trainable_weights), flat(b.trainable_weights), tolerance)


def flat(tensors):
    return np.concatenate([array(tensor).ravel() for tensor in tensors])


def sequential(shape, *stack, **kwargs):
    return keras.Sequential([keras.Input(shape), *stack], **kwargs)


def mlp(inputs=3, outputs=2, activation=None, seed=0, **kwargs):
    keras.utils.set_random_seed(seed)
    hidden = layers.Dense(5, "tanh", bias_initializer="random_normal", **kwargs)
    return sequential((inputs,), hidden, layers.Dense(outputs, activation, **kwargs))


def mlp_logits(weights, x):
    """Compute what `mlp` does before its last activation, in float64."""
    w1, b1, w2, b2 = (np.asarray(w, "float64") for w in weights)
    return np.tanh(x.astype("float64") @ w1 + b1) @ w2 + b2


def derivative(f, h=1e-5):
    """Differentiate a float64 function of one number at zero."""
    return (f(h) - f(-h)) / (2 * h)


def gradient(f, variables):
    """Differentiate the sum of `f()` in these Keras variables, as a user's own loop would."""

    def total(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return [keras.ops.sum(f())]

    (value,), pull = backend.vjp(total, [keras.ops.copy(v.value) for v in variables])
    return [array(g) for g in pull([keras.ops.ones_like(value)])]


def blob(*sides, batch=2):
    """Make smooth, lopsided data that fades before the border: (batch, *sides, 1)."""
    rng = np.random.default_rng(0)
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in sides), indexing="ij")
    examples = [
        np.exp(-sum(((a - rng.uniform(-0.2, 0.2)) / rng.uniform(0.25, 0.4)) ** 2 for a in axes))
        for _ in range(batch)
    ]
    return np.stack(examples)[..., None].astype("float32")


def run_python(*arguments, **kwargs):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
