import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import array, assert_close, derivative, gradient, normal, sequential
from keras import layers, ops

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl

pytestmark = pytest.mark.usefixtures("uncompiled_kernels")


def chain_layers(*stack):
    def apply_layers(h):
        for layer in stack:
            h = layer(h)
        return h

    return apply_layers


def apply_u_net(h):
    down = layers.Conv2D(2, 3, strides=2, padding="same", activation="tanh")(h)
    return h + layers.UpSampling2D(interpolation="bilinear")(down)


def apply_attention(h):
    h = layers.Reshape((6, 12))(h)
    return layers.MultiHeadAttention(2, 3)(h, h)


BODIES = {
    "convolution": lambda: chain_layers(
        layers.Conv2D(2, 3, activation="tanh"), layers.Conv2DTranspose(2, 2)
    ),
    "depthwise": lambda: chain_layers(
        layers.DepthwiseConv2D(3, activation="tanh"), layers.SeparableConv2D(2, 2)
    ),
    "pooling": lambda: chain_layers(
        layers.Conv2D(2, 1), layers.MaxPooling2D(), layers.AveragePooling2D(2)
    ),
    "normalization": lambda: chain_layers(
        layers.BatchNormalization(),
        layers.GroupNormalization(1),
        layers.LayerNormalization(axis=(1, 2)),
    ),
    "attention": lambda: apply_attention,
    "recurrent": lambda: chain_layers(
        layers.Reshape((3, 24)), layers.LSTM(3, return_sequences=True), layers.GRU(3)
    ),
    "resizing": lambda: chain_layers(layers.Conv2D(2, 1, activation="tanh"), layers.Resizing(8, 9)),
    "u-net": lambda: apply_u_net,
}


def assert_matches_differences(net, x, tolerance, h=2e-3):
    transform = kl.Rotation(0.5)
    tau = 0.5 * array(transform.tangents(x))[:, 0]

    def compute_penalty():
        return kbr.tangent_penalty(net, x, transform, on="outputs")

    change = derivative(lambda h: array(net((x + h * tau).astype(x.dtype))), h)
    assert_close(compute_penalty(), np.square(change).sum(1) / 2, tolerance)

    weights = net.trainable_weights
    gradients, start = gradient(compute_penalty, weights), [array(w) for w in weights]
    norm = np.sqrt(sum(np.square(g).sum() for g in gradients))

    def compute_penalty_at(h):
        for weight, w, g in zip(weights, start, gradients, strict=True):
            weight.assign(w + h * g / norm)
        return array(compute_penalty()).sum()

    # A long step may cross a kink, and a short one is dominated by rounding error.
    assert pytest.approx(norm, rel=tolerance) in (
        derivative(compute_penalty_at, step) for step in (5 * h, h / 4)
    )


@pytest.mark.parametrize("name", BODIES)
def test_tangent_penalty_matches_differences_through_layer(name):
    x = keras.Input((6, 6, 2))
    net = keras.Model(x, layers.Dense(3)(layers.Flatten()(BODIES[name]()(x))))
    assert_matches_differences(net, normal(2, 6, 6, 2), 0.02)


@pytest.mark.backends("torch")
def test_fallback_corrects_wrong_third_derivative():
    import torch

    fused = layers.Lambda(lambda h: torch.layer_norm(h, (3,)), output_shape=(3,))
    net = sequential((6, 6, 2), layers.Flatten(), layers.Dense(3), fused, layers.Dense(3))
    assert_matches_differences(net, normal(2, 6, 6, 2), 0.02)


@pytest.mark.backends("tensorflow")
def test_fallback_replaces_missing_second_derivative():

    def apply_lstm(x):  # Like cuDNN's kernel, but for a CPU.
        state, peepholes = (
            tf.zeros((tf.shape(x)[0], 2)),
            dict.fromkeys(("wci", "wcf", "wco"), [0.0] * 2),
        )
        steps = tf.raw_ops.BlockLSTM(
            seq_len_max=6,
            x=tf.transpose(x, (1, 0, 2)),
            cs_prev=state,
            h_prev=state,
            w=normal(5, 8),
            b=tf.zeros(8),
            **peepholes,
        )
        return steps.h[-1]

    fused = layers.Lambda(apply_lstm, output_shape=(2,))
    net = sequential((6, 6, 2), layers.Reshape((6, 12)), layers.Dense(3), fused, layers.Dense(3))
    assert_matches_differences(net, normal(2, 6, 6, 2), 0.02)


@pytest.mark.backends("tensorflow")  # So many kinks need the small steps of float64.
def test_tangent_penalty_matches_differences_through_mobilenet():
    keras.config.set_dtype_policy("float64")
    x = keras.Input((32, 32, 3), dtype="float64")
    net = keras.applications.MobileNetV2(
        alpha=0.35, input_tensor=x, weights=None, classes=3, classifier_activation=None
    )
    net = keras.Model(x, net.output)
    for layer in net.layers:  # With untrained statistics the signal would vanish.
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    x = normal(8, 32, 32, 3).astype("float64")
    net(x, training=True)
    assert_matches_differences(net, x[:1], 1e-3, h=1e-11)


@pytest.mark.backends("tensorflow")
def test_wrong_backward_pass_gives_correct_penalty_or_raises():
    def make_model(before):
        rotation = layers.Lambda(
            lambda x: ops.image.affine_transform(x, ops.array([[0.8, 0.5, 0, -0.3, 1.3, 0, 0, 0]])),
            name="rotation",
        )
        return sequential((6, 6, 2), *before, rotation, layers.Flatten(), layers.Dense(3, "tanh"))

    assert_matches_differences(make_model([]), normal(1, 6, 6, 2), 0.02)
    with pytest.raises(ValueError, match="layer 'rotation'"):
        kbr.tangent_penalty(make_model([layers.Conv2D(2, 1)]), normal(1, 6, 6, 2), kl.Rotation(0.1))


@pytest.mark.parametrize(
    "make_centering",
    [lambda: layers.Rescaling(1.0, -1e3), lambda: layers.Normalization(mean=1e3, variance=1.0)],
)
def test_tangent_penalty_is_invariant_to_input_offset(make_centering):
    inputs = keras.Input((6, 6, 2))
    features = apply_u_net(make_centering()(inputs))
    net, x = keras.Model(inputs, layers.Dense(3)(layers.Flatten()(features))), normal(2, 6, 6, 2)
    centered, rotation = keras.Model(net.layers[1].output, net.output), kl.Rotation(0.5)
    tau = 0.5 * array(rotation.tangents(x))[:, 0]
    change = derivative(lambda h: array(centered((x + h * tau).astype("float32"))), 2e-3)
    assert_close(kbr.tangent_penalty(net, x + 1e3, rotation), np.square(change).sum(1) / 2, 0.01)
