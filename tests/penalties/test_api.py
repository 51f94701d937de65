import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    array,
    assert_close,
    blob,
    derivative,
    gradient,
    mlp,
    mlp_logits,
    normal,
    sequential,
)
from keras import layers, ops
from scipy import special

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl
from keras_bayesreg import penalties

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")

X, T = normal(4, 3), normal(4, 2, seed=1)


class Gain(kl.Transform):
    def transform(self, x, xi):
        return x * ops.exp(xi)


def compute_half_squared_error(t, y):
    return ops.sum(ops.square(y - t), axis=-1) / 2


def compute_jacobian(f, x):
    """Return ∂f/∂x in float64, with shape (batch, outputs, inputs)."""
    return np.stack([derivative(lambda h, e=e: f(x + h * e)) for e in np.eye(x.shape[1])], -1)


@pytest.mark.parametrize("outputs", [2, 6], ids=["by outputs", "by tangents"])
@pytest.mark.parametrize("on", ["auto", "outputs"])
def test_tangent_penalty_and_gradient_match_float64_jacobian(outputs, on):
    net, stddevs = mlp(outputs=outputs, activation="softmax"), np.array([0.1, 0.2, 0.3])

    def compute_expected(weights):
        def compute_outputs(x):
            z = mlp_logits(weights, x)
            return z - z.mean(1, keepdims=True) if on == "auto" else special.softmax(z, axis=1)

        return np.square(compute_jacobian(compute_outputs, X) * stddevs).sum((1, 2)) / 2

    def compute_penalty():
        return kbr.tangent_penalty(net, X, kl.Noise(stddevs, seed=0), on)

    weights = net.get_weights()
    assert_close(compute_penalty(), compute_expected(weights), 1e-4)
    steps = [normal(*w.shape, seed=2).astype(float) for w in weights]
    first_derivative = derivative(
        lambda h: compute_expected([w + h * s for w, s in zip(weights, steps, strict=True)]).sum(),
        1e-4,
    )
    noise = kl.Noise(stddevs)
    actual = gradient(lambda: kbr.tangent_penalty(net, X, noise, on), net.trainable_weights)
    assert sum((g * s).sum() for g, s in zip(actual, steps, strict=True)) == pytest.approx(
        first_derivative, 1e-3
    )


def test_tikhonov_penalty_is_half_squared_jacobian():
    net = mlp()
    expected = (
        np.square(compute_jacobian(lambda x: mlp_logits(net.get_weights(), x), X)).sum((1, 2)) / 2
    )
    assert_close(penalties.tikhonov_penalty(net, X), expected, 1e-4)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (layers.Activation("softmax"), keras.losses.CategoricalCrossentropy),
        (layers.Softmax(), keras.losses.CategoricalCrossentropy),
        (layers.Activation("sigmoid"), keras.losses.BinaryCrossentropy),
    ],
)
def test_tangent_penalty_uses_logits_of_saturated_probabilities(last, loss):
    logits = mlp()
    logits.set_weights([*logits.get_weights()[:3], np.array([200.0, -200.0])])
    logits.compile(loss=loss(from_logits=True))
    expected = array(kbr.tangent_penalty(logits, X, Gain([0.1])))
    assert expected.min() > 0
    assert_close(kbr.tangent_penalty(sequential((3,), logits, last), X, Gain([0.1])), expected)


def test_taylor_penalty_residual_is_fourth_order():
    net = mlp()
    nodes, quadrature_weights = np.polynomial.hermite_e.hermegauss(30)

    def compute_loss(xi):
        return np.square(mlp_logits(net.get_weights(), X * np.exp(xi)) - T).sum(1) / 2

    def compute_residual(sigma):
        average = sum(
            s * compute_loss(sigma * n)
            for n, s in zip(nodes, quadrature_weights / quadrature_weights.sum(), strict=True)
        )
        taylor = array(
            penalties.taylor_penalty(net, X, T, Gain([sigma]), compute_half_squared_error)
        )
        return np.linalg.norm(average - compute_loss(0.0) - taylor)

    assert compute_residual(0.1) / compute_residual(0.05) == pytest.approx(16, rel=0.05)


def test_penalties_agree_at_zero_residual():
    net, transform = mlp(), Gain([0.02], seed=0)
    x = np.repeat(X[:1], 4000, axis=0)
    t = array(net(x))
    tangent = array(kbr.tangent_penalty(net, x[:1], transform))
    assert_close(
        penalties.taylor_penalty(net, x[:1], t[:1], transform, compute_half_squared_error),
        tangent,
        1e-4,
    )
    average = array(
        penalties.average_error(net, x, t, transform, compute_half_squared_error, samples=4)
    )
    assert average.mean() == pytest.approx(tangent.item(), rel=0.05)


def test_taylor_penalty_of_cross_entropy_predicts_average_error():
    net = sequential(
        (32, 32, 1), layers.AveragePooling2D(8), layers.Flatten(), layers.Dense(3, "softmax")
    )
    x, t, loss = blob(32, 32), np.array([0, 2]), keras.losses.sparse_categorical_crossentropy
    transform = kl.Translation(1 / 32)
    # One whole pixel each way: the two-point rule, with no interpolation to blur the image.
    shifts = [np.roll(x, step, axis) for axis in (1, 2) for step in (1, -1)]
    expected = sum(array(loss(t, net(shifted))) - array(loss(t, net(x))) for shifted in shifts) / 2
    assert_close(penalties.taylor_penalty(net, x, t, transform, loss), expected, 0.05)


def test_tikhonov_penalty_takes_one_pass_per_output():
    net = sequential((2000,), layers.LayerNormalization(epsilon=1e-9), layers.Dense(1))
    x, w = normal(1, 2000), array(net.layers[1].kernel)[:, 0]
    z = (x[0] - x.mean()) / x.std()
    first_derivative = (w - w.mean() - z * np.mean(w * z)) / x.std()
    assert_close(
        penalties.tikhonov_penalty(net, x), [first_derivative @ first_derivative / 2], 1e-3
    )


@pytest.mark.parametrize("as_dict", [False, True])
def test_tangent_penalty_matches_transforms_to_inputs(as_dict):
    def pack_inputs(*values):
        return dict(zip("abc", values, strict=True)) if as_dict else list(values)

    a, b, c = (
        keras.Input((3,), name="a"),
        keras.Input((3,), name="b"),
        keras.Input((1,), dtype="int32", name="c"),
    )
    net = keras.Model(pack_inputs(a, b, c), [2 * a + 3 * b, a + layers.Embedding(2, 3)(c)[:, 0]])
    x = pack_inputs(X, X, np.zeros((4, 1), "int32"))
    omega = kbr.tangent_penalty(net, x, pack_inputs(kl.Brightness(1.0), kl.Noise(0.5), None))
    assert_close(omega, [(3 * (4 + 1) + 3 * 9 / 4) / 2] * 4)
    with pytest.raises(ValueError, match="which input each transform acts on"):
        kbr.tangent_penalty(net, x, kl.Noise(1.0))


def test_exact_penalty_rejects_too_many_passes():
    with pytest.raises(ValueError, match="limit is 1024"):
        penalties.tikhonov_penalty(sequential((2000,), layers.Activation("tanh")), normal(1, 2000))


@pytest.mark.backends("tensorflow")
def test_tangent_penalty_traces_without_warning(caplog):

    net, noise = mlp(), kl.Noise(0.1)

    def compute_penalty(x):
        return kbr.tangent_penalty(net, x, noise)

    assert_close(tf.function(compute_penalty)(X), array(compute_penalty(X)))
    assert not caplog.text
