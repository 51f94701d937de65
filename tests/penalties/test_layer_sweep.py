"""Keras's layers and their main options, through `fit`, against differences."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, derivative, flat, normal
from keras import layers as kl

import keras_bayesreg as kbr

X = normal(4, 6, 6, 2)


def make_sequence_body(*stack):
    return lambda h: keras.Sequential([kl.Reshape((3, 48)), kl.Dense(4), *stack])(h)


def make_attention_body(layer):
    def apply_attention(h):
        h = make_sequence_body()(h)
        return layer([h, h]) if isinstance(layer, kl.Attention) else layer(h, h)

    return apply_attention


def make_activation_body(*names):
    return lambda h: kl.Concatenate()([kl.Activation(name)(3 * h) for name in names])


BODIES = {
    "max pool": lambda: kl.MaxPooling2D(),
    "max pool, stride 1, same": lambda: kl.MaxPooling2D(3, 1, "same"),
    "max pool, beside a branch": lambda: (
        lambda h: kl.Concatenate()([kl.MaxPooling2D(3, 1, "same")(h), h])
    ),
    "max pool, overlapping": lambda: kl.MaxPooling2D(3, 2),
    "max pool 1d": lambda: make_sequence_body(kl.MaxPooling1D(2, 1, "same")),
    "max pool 3d": lambda: keras.Sequential(
        [kl.Reshape((4, 6, 6, 1)), kl.MaxPooling3D(2, 1, "same")]
    ),
    "average pool": lambda: kl.AveragePooling2D(3, 2, "same"),
    "global pools": lambda: lambda h: kl.GlobalMaxPooling2D()(h) + kl.GlobalAveragePooling2D()(h),
    "strided convolution": lambda: kl.Conv2D(2, 3, 2, "same"),
    "dilated convolution": lambda: kl.Conv2D(2, 2, dilation_rate=2),
    "grouped convolution": lambda: kl.Conv2D(2, 3, groups=2),
    "causal convolution": lambda: make_sequence_body(kl.Conv1D(2, 2, padding="causal")),
    "transposed convolution": lambda: kl.Conv2DTranspose(2, 3, 2, "same"),
    "depthwise": lambda: keras.Sequential(
        [kl.DepthwiseConv2D(3, 2, "same", 2), kl.SeparableConv2D(2, 2)]
    ),
    "nearest": lambda: kl.UpSampling2D(),
    "bilinear": lambda: (
        lambda h: kl.UpSampling2D(interpolation="bilinear")(h) + kl.UpSampling2D()(h)
    ),
    "bicubic": lambda: kl.Resizing(8, 5, "bicubic"),
    "crop and pad": lambda: keras.Sequential(
        [kl.Cropping2D(1), kl.ZeroPadding2D(2), kl.Permute((2, 1, 3))]
    ),
    "frozen batch normalization": lambda: kl.BatchNormalization(trainable=False),
    "normalizations": lambda: keras.Sequential([kl.GroupNormalization(2), kl.LayerNormalization()]),
    "other normalizations": lambda: keras.Sequential(
        [kl.RMSNormalization(), kl.UnitNormalization()]
    ),
    "smooth activations": lambda: make_activation_body(
        "gelu", "silu", "elu", "softplus", "mish", "softsign"
    ),
    "kinked activations": lambda: make_activation_body(
        "relu", "relu6", "selu", "leaky_relu", "hard_sigmoid", "hard_silu"
    ),
    "activation layers": lambda: keras.Sequential(
        [kl.PReLU("ones"), kl.ReLU(0.5, 0.1), kl.Softmax(1)]
    ),
    "merges": lambda: lambda h: kl.Maximum()([h * h, kl.Average()([h, kl.Minimum()([h, -h])])]),
    "multi-head attention": lambda: make_attention_body(kl.MultiHeadAttention(2, 2)),
    "grouped attention": lambda: make_attention_body(kl.GroupQueryAttention(2, 2, 1)),
    "additive attention": lambda: make_attention_body(kl.AdditiveAttention()),
    "recurrent": lambda: make_sequence_body(
        kl.Bidirectional(kl.LSTM(2), backward_layer=kl.GRU(2, go_backwards=True))
    ),
    "unrolled": lambda: make_sequence_body(kl.SimpleRNN(2, unroll=True, go_backwards=True)),
    "time distributed": lambda: make_sequence_body(
        kl.TimeDistributed(kl.EinsumDense("ab,bc->ac", 2, "tanh"))
    ),
}

KINKED = {
    *(name for name in BODIES if "max" in name),
    "global pools",
    "kinked activations",
    "activation layers",
    "merges",
}


@pytest.mark.parametrize("name", BODIES)
def test_training_step_matches_finite_differences(name):
    x = keras.Input(X.shape[1:])
    first = kl.Conv2D(4, 1, activation="tanh")
    net = keras.Model(x, kl.Dense(2)(kl.Flatten()(BODIES[name]()(first(x)))))
    plain = keras.Model(x, net.output)
    targets, start = plain.predict_on_batch(X), array(first.kernel)

    def compute_penalty(kernel, h=1e-3):
        first.kernel.assign(kernel)
        return (
            np.square(derivative(lambda h: array(plain.predict_on_batch(X + h)), h)).sum(1).mean()
            / 2
        )

    model = kbr.TangentPropModel(net, kbr.layers.Brightness(1.0), strength=1.0, fraction=1.0)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    before, expected = net.get_weights(), compute_penalty(start)
    assert model.fit(X, targets, verbose=0).history["penalty"][0] == pytest.approx(expected, 0.03)

    if name not in KINKED:  # There the penalty jumps as a weight moves.
        update = start - array(first.kernel)
        net.set_weights(before)
        norm = np.linalg.norm(update)
        actual = derivative(lambda t: compute_penalty(start + t * update / norm, 1e-2), 1e-2)
        assert actual == pytest.approx(norm, rel=0.05)


def test_training_step_on_float8_model_updates_scaling_state_once():
    def train_model(is_wrapped):
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input(X.shape[1:]), kl.Flatten(), kl.Dense(2, "softmax")])
        net.layers[-1].quantize("float8")
        model = (
            kbr.TangentPropModel(net, kbr.layers.Noise(1.0), estimator="exact")
            if is_wrapped
            else net
        )
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
        logs = model.train_on_batch(X, np.arange(4) % 2, return_dict=True)
        return net, logs

    (plain, _), (net, logs) = train_model(False), train_model(True)
    assert_close(flat(net.weights), flat(plain.weights))
    kernel = array(net.layers[-1].kernel)
    expected = 0.01 * np.square(kernel - kernel.mean(1, keepdims=True)).sum() / 2
    assert logs["penalty"] == pytest.approx(expected, 1e-4)
