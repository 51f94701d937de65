import json

import keras
import numpy as np
import pytest
from helpers import array, assert_close, flat, normal, sequential
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from keras_bayesreg.compression import slim
from keras_bayesreg.compression.pruning import dead_units
from keras_bayesreg.compression.pruning.units import UnitGraph


def randomize_weights(net):
    rng = np.random.default_rng(0)
    net.set_weights([rng.uniform(0.1, 1, w.shape) * _sample_signs(w, rng) for w in net.weights])
    return net


def _sample_signs(weight, rng):
    return 1 if "variance" in weight.name else rng.choice([-1, 1], weight.shape)


def zero_slice(weight, index):
    values = weight.numpy()
    values[index] = 0
    weight.assign(values)


def slim_and_compare(net):
    """Slim a network, and compare it with the original on inputs that `slim` never saw."""
    before, slim_model = flat(net.weights), slim(net)
    x = 2 * normal(5, *net.input_shape[1:])
    assert_close(slim_model(x), ops.convert_to_numpy(net(x)), 1e-4)
    assert (flat(net.weights) == before).all()
    return slim_model


def count_macs(model):
    return sum(UnitGraph(model, normal(2, *model.input_shape[1:])).macs.values())


def get_kernel_shape(model, name):
    return tuple(model.get_layer(name).weights[0].shape)


def test_slim_removes_dead_units_and_folds_constant_ones(tmp_path):
    net = randomize_weights(
        sequential(
            (6,),
            layers.Dense(5, "sigmoid", name="a"),
            layers.Dropout(0.5),
            layers.Dense(4, "relu", use_bias=False, name="b"),
            layers.Dense(3, "softmax", name="c"),
        )
    )
    a, b, c = (net.get_layer(name).kernel for name in "abc")
    zero_slice(a, np.s_[:2])  # Two inputs are never read.
    zero_slice(a, np.s_[:, 0])  # This unit is constant.
    zero_slice(c, 3)  # Nothing reads this one...
    zero_slice(b, np.s_[1, :3])  # ...and it alone read this one.
    slim_model = slim_and_compare(net)
    assert [get_kernel_shape(slim_model, name) for name in "abc"] == [(4, 3), (3, 3), (3, 3)]
    assert (count_macs(net), count_macs(slim_model)) == (30 + 20 + 12, 12 + 9 + 9)
    assert "bayesreg" not in json.dumps(keras.saving.serialize_keras_object(slim_model))
    slim_model.save(tmp_path / "slim_model.keras")
    x = normal(2, 6)
    assert_close(
        keras.saving.load_model(tmp_path / "slim_model.keras")(x),
        ops.convert_to_numpy(net(x)),
        1e-4,
    )


@pytest.mark.parametrize(("padding", "expected_filters"), [("valid", 2), ("same", 3)])
def test_slim_keeps_constant_channel_before_padding(padding, expected_filters):
    first, second = layers.Conv1D(3, 3, name="a"), layers.Conv1D(2, 3, padding=padding)
    net = randomize_weights(sequential((9, 2), first, second))
    zero_slice(first.kernel, np.s_[..., 0])
    assert get_kernel_shape(slim_and_compare(net), "a") == (3, 2, expected_filters)


def make_branched_model():
    x = keras.Input((8, 8, 2))
    skip = layers.Conv2D(4, 3, padding="same", name="stem")(x)
    inner = keras.Sequential(
        [
            keras.Input((8, 8, 4)),
            layers.Conv2D(5, 1, name="wide"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(),
            layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, name="depth"),
            layers.Conv2D(4, 1, name="narrow"),
        ]
    )
    h = layers.Concatenate()([ops.tanh(skip + inner(skip)), layers.Conv2D(3, 1, name="side")(x)])
    h = layers.Flatten()(layers.MaxPooling2D(4)(h))
    return randomize_weights(keras.Model(x, layers.Dense(2, name="last")(h))), inner


def test_slim_traces_sums_concatenation_and_nested_models():
    net, inner = make_branched_model()
    zero_slice(
        inner.get_layer("narrow").kernel, np.s_[:, :, :2]
    )  # Both copies of the first channel.
    for channel in (0, 1, 6):
        zero_slice(net.get_layer("last").kernel, np.s_[channel::7])
    zero_slice(inner.get_layer("wide").kernel, np.s_[:, :, 0])  # The branch still reads channel 1.
    slim_model = slim_and_compare(net)
    widths = {
        name: slim_model.get_layer(name).filters for name in ("stem", "wide", "narrow", "side")
    }
    assert widths == {"stem": 3, "wide": 4, "narrow": 3, "side": 2}
    assert (get_kernel_shape(slim_model, "depth"), get_kernel_shape(slim_model, "last")) == (
        (3, 3, 4, 2),
        (16, 2),
    )
    assert count_macs(net) == 64 * (72 + 20 + 90 + 40 + 6) + 56


def test_slim_traces_squeeze_and_excitation():
    x = keras.Input((None, 2))
    h = layers.Conv1D(4, 40, name="a")(x)
    squeeze, last = layers.Dense(2), layers.Dense(1)
    pooled = layers.Reshape((1, 4))(layers.GlobalAveragePooling1D()(h))
    net = randomize_weights(keras.Model(x, last(h * layers.Dense(4, "sigmoid")(squeeze(pooled)))))
    zero_slice(squeeze.kernel, 0)
    zero_slice(last.kernel, 0)
    slim_model, signal = slim(net), normal(2, 50, 2)
    assert get_kernel_shape(slim_model, "a") == (40, 2, 3)
    assert_close(slim_model(signal), ops.convert_to_numpy(net(signal)), 1e-4)


@settings(max_examples=4)
@given(st.integers(0, 999), st.sampled_from([0.3, 0.7]))
def test_slim_preserves_function_for_random_zero_slices(seed, probability):
    (net, _), rng = make_branched_model(), np.random.default_rng(seed)
    for weight in (w for w in net.weights if "variance" not in w.name):
        zero_slice(weight, np.s_[..., rng.random(weight.shape[-1]) < probability / 2])
        if len(weight.shape) > 1:
            zero_slice(weight, np.s_[..., rng.random(weight.shape[-2]) < probability, :])
    assert slim_and_compare(net).count_params() < net.count_params()


@pytest.mark.parametrize(
    "between",
    [
        layers.LayerNormalization,
        layers.Softmax,
        layers.UnitNormalization,
        lambda: layers.Rescaling([1.0, 2.0, 3.0, 4.0]),
        lambda: layers.Lambda(lambda x: ops.roll(x, 1, -1)),
    ],
)
def test_slim_keeps_units_of_unsupported_layers(between):
    net = randomize_weights(sequential((3,), layers.Dense(4, name="a"), between(), layers.Dense(2)))
    zero_slice(net.layers[-1].kernel, 0)
    assert get_kernel_shape(slim_and_compare(net), "a") == (3, 4)


def test_slim_keeps_subclassed_model_and_units_tied_to_inputs():
    class Twice(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = layers.Dense(3)

        def call(self, x):
            return self.dense(self.dense(x))

    x, own = keras.Input((3,)), Twice()
    own(normal(1, 3))
    zero_slice(own.dense.kernel, 0)
    assert slim(own).count_params() == 12
    assert slim_and_compare(keras.Model(x, own.call(x))).count_params() == 12


def test_slim_returns_whole_model_if_outputs_differ(monkeypatch):
    net = randomize_weights(sequential((3,), layers.Dense(4), layers.Dense(2)))
    zero_slice(net.layers[0].kernel, np.s_[:, 0])
    monkeypatch.setattr(
        dead_units,
        "_get_input_rows",
        lambda *args: np.full((2, 4), 9.0)[:, : len(args[1].ids["inputs"])],
    )
    with pytest.warns(UserWarning, match="outputs would change"):
        assert slim_and_compare(net).count_params() == net.count_params()


def test_slim_does_not_fold_constant_that_depends_on_length():
    x, hidden = keras.Input((None, 4)), layers.Dense(6, "softplus", name="hidden")
    net = randomize_weights(keras.Model(x, layers.Dense(1)(ops.sum(hidden(x), axis=1))))
    zero_slice(hidden.kernel, np.s_[:, 0])
    zero_slice(net.layers[-1].kernel, 1)
    slim_model = slim(net)
    assert get_kernel_shape(slim_model, "hidden") == (4, 5)
    for length in (1, 7):
        assert_close(slim_model(normal(3, length, 4)), array(net(normal(3, length, 4))))


def test_slim_keeps_training_argument_and_output_names_of_nested_models():
    base = sequential((4,), layers.Dense(8), layers.BatchNormalization())
    heads = [sequential((8,), layers.Dense(1), name=name) for name in ("age", "price")]
    x = keras.Input((4,))
    features = base(x, training=False)
    net = randomize_weights(keras.Model(x, [head(features) for head in heads]))
    for head in heads:
        zero_slice(head.weights[0], np.s_[::2])
    slim_model, batch = slim(net), 3 + normal(16, 4)
    assert slim_model.output_names == ["age", "price"]
    assert slim_model.count_params() == 4 * 4 + 4 + 4 * 4 + 2 * 5
    assert_close(slim_model(batch, training=True)[1], array(net(batch)[1]))


def test_slim_resizes_dropout_noise_shape():
    dropout = layers.Dropout(0.2, noise_shape=(None, 1, 8))
    net = sequential((5, 3), layers.Dense(8, name="hidden"), dropout, layers.Dense(1))
    zero_slice(net.layers[-1].kernel, np.s_[::2])
    slim_model = slim_and_compare(net)
    assert get_kernel_shape(slim_model, "hidden") == (3, 4)
    assert slim_model(normal(2, 5, 3), training=True).shape == (2, 5, 1)


@pytest.mark.filterwarnings("ignore:.*position_embedding.* was passed an input with a mask")
def test_slim_removes_attention_heads_and_keeps_padding_mask(tmp_path):
    from keras_hub.layers import TokenAndPositionEmbedding, TransformerEncoder

    encoders = [TransformerEncoder(6, 4, name=name) for name in "ab"]
    stack = [
        TokenAndPositionEmbedding(9, 8, 8, mask_zero=True),
        *encoders,
        layers.GlobalAveragePooling1D(),
    ]
    net = randomize_weights(sequential((None,), *stack))
    zero_slice(next(w for w in encoders[0].weights if w.shape == (4, 2, 8)), np.s_[1:])
    slim_model, tokens = slim(net), np.array([[3, 4, 5, 0, 0], [1, 2, 0, 0, 0]])
    assert [slim_model.get_layer(f"{n}_self_attention_layer").num_heads for n in "ab"] == [1, 4]
    assert_close(slim_model(tokens), array(net(tokens)), 1e-4)
    slim_model.save(tmp_path / "slim.keras")
    assert_close(keras.saving.load_model(tmp_path / "slim.keras")(tokens), array(net(tokens)), 1e-4)
