import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_close, assert_same_weights, mlp, normal, sequential
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import GaussianPrior, MixtureOfGaussiansPrior, Prior


@keras.saving.register_keras_serializable("tests")
class Block(layers.Layer):
    def build(self, shape):
        self.dense = layers.Dense(3)
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(x)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.head = Block(), layers.Dense(2)

    def build(self, shape):
        self.block.build(shape)
        self.head.build(shape)

    def call(self, x):
        return self.head(self.block(x))


def make_mixed_model():
    tokens = keras.Input((4,), dtype="int32")
    h = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.Embedding(5, 3)(tokens))
    h = layers.SeparableConv1D(3, 2)(layers.MultiHeadAttention(2, 2)(h, h))
    h = layers.Lambda(lambda h: h[:, 0])(layers.BatchNormalization()(h))
    return keras.Model(tokens, mlp()(h)), np.arange(8).reshape(2, 4) % 5, 13


def make_subclassed_model():
    net = Subclassed()
    net(normal(1, 3))
    return net, normal(2, 3), 2


@pytest.mark.parametrize(
    "make_case",
    [make_mixed_model, make_subclassed_model, lambda: (sequential((3,), Block()), normal(2, 3), 1)],
)
def test_with_prior_shares_the_prior_and_preserves_the_original(make_case):
    net, x, num_kernels = make_case()
    prior = GaussianPrior(2.0, num_examples=10)
    clone = kbr.with_prior(net, prior)
    assert sum(weight.regularizer is prior for weight in clone.weights) == num_kernels
    assert_close(clone(x), array(net(x)))
    assert not {id(w) for w in clone.weights} & {id(w) for w in net.weights}
    assert not net.losses

    stripped = kbr.with_prior(clone, None)
    assert (type(stripped), len(stripped.weights), stripped.losses) == (
        type(net),
        len(net.weights),
        [],
    )


def test_with_priors_wrapper_trains_and_resumes_after_loading(tmp_path):
    net, x, _ = make_subclassed_model()
    prior = MixtureOfGaussiansPrior(3, num_examples=2)
    clone = kbr.with_prior(net, prior)
    means, before = prior.means, array(net(x))
    clone.compile("adam", "mse", run_eagerly=BACKEND == "tensorflow")
    clone.fit(x, normal(2, 2), verbose=0)
    assert (prior.means != means).all()
    assert_close(net(x), before)
    clone.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    for model in (clone, loaded):
        model.fit(x, normal(2, 2), verbose=0)
    assert_same_weights(loaded, clone)


def test_with_prior_selects_by_layer_and_keeps_other_regularizers():
    net = mlp(kernel_regularizer="l2", bias_regularizer=GaussianPrior(3.0, num_examples=1))
    net.layers[0].trainable = False
    prior = GaussianPrior(num_examples=1)
    first, last = kbr.with_prior(
        net, lambda layer: prior if layer is net.layers[1] else None
    ).layers
    assert isinstance(first.kernel.regularizer, keras.regularizers.L2)
    assert last.kernel.regularizer is prior
    assert first.bias.regularizer is last.bias.regularizer is not net.layers[0].bias.regularizer
    assert (first.bias.regularizer.precision, first.trainable) == (3.0, False)
    assert not any(isinstance(w.regularizer, Prior) for w in kbr.with_prior(net, None).weights)


def test_with_prior_rejects_invalid_arguments():
    class Opaque(layers.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner["layer"]

        def call(self, x):
            return self.inner(x)

    prior = GaussianPrior(num_examples=1)
    with pytest.raises(ValueError, match=r"(?s)cannot be copied.*Opaque"):
        kbr.with_prior(
            sequential((3,), Opaque({"layer": layers.Dense(1), "other": object()})), prior
        )
    with pytest.raises(ValueError, match="no weights yet"):
        kbr.with_prior(keras.Sequential([layers.Dense(1)]), prior)
    with pytest.raises(ValueError, match="`prior`"):
        kbr.with_prior(mlp(), 0.1)


def test_with_prior_clones_adapted_layers_closures_and_unregistered_objects(tmp_path):
    def make_scaled_tanh(factor):
        return lambda h: keras.ops.tanh(h) * factor

    class HalfInitializer(keras.initializers.Initializer):
        def __call__(self, shape, dtype=None):
            return keras.ops.ones(shape, dtype) / 2

    def make_network(norm):
        first = layers.Dense(3, make_scaled_tanh(2.0), kernel_initializer=HalfInitializer())
        return sequential((3,), norm, first, layers.Lambda(make_scaled_tanh(5.0)), layers.Dense(1))

    x, norm = 10 + 5 * normal(8, 3), layers.Normalization()
    norm.adapt(x)
    net, fresh = make_network(norm), make_network(layers.Normalization())
    assert_close(kbr.with_prior(net, GaussianPrior(num_examples=8))(x), array(net(x)))
    kbr.compression.save_weights(net, tmp_path / "net.kbr")
    kbr.compression.load_weights(fresh, tmp_path / "net.kbr")
    assert_close(fresh(x), array(net(x)))


@pytest.mark.backends("tensorflow")
def test_with_prior_clones_a_vocabulary(tmp_path):
    texts = keras.ops.convert_to_tensor([["a b"], ["b c c"]])
    vectorizer = layers.TextVectorization(output_mode="tf_idf")
    vectorizer.adapt(texts)
    net = keras.Sequential([keras.Input((1,), dtype="string"), vectorizer, layers.Dense(1)])
    net.save(tmp_path / "net.keras")
    try:
        keras.saving.load_model(tmp_path / "net.keras")
    except ValueError:
        pytest.skip("This Keras cannot restore such a layer itself.")
    assert_close(kbr.with_prior(net, GaussianPrior(num_examples=2))(texts), array(net(texts)))


def test_with_prior_detects_an_incomplete_config():
    class IncompleteConfig(layers.Dense):
        def __init__(self, units, gain=1.0, **kwargs):
            super().__init__(units, **kwargs)
            self._gain = gain

        def call(self, x):
            return self._gain * super().call(x)

    with pytest.raises(ValueError, match="computes something else"):
        kbr.with_prior(sequential((3,), IncompleteConfig(2, gain=3.0)), None)


def test_with_prior_preserves_a_shared_layer():
    dense, a, b = layers.Dense(2), keras.Input((3,)), keras.Input((4, 3))
    net = keras.Model([a, b], dense(a)[:, None] + layers.TimeDistributed(dense)(b))
    clone = kbr.with_prior(net, GaussianPrior(num_examples=10))
    x = [normal(2, 3), normal(2, 4, 3)]
    assert len(clone.trainable_weights) == 2
    assert_close(clone(x), array(net(x)))


def test_with_prior_leaves_no_unused_mixture_in_bidirectional():
    net = sequential((4, 3), layers.Bidirectional(layers.GRU(2)), layers.Dense(1))
    clone = kbr.with_prior(net, MixtureOfGaussiansPrior(num_examples=10))
    assert len(clone.trainable_weights) == len(net.trainable_weights) + 1


def test_with_prior_regularizes_lora_weights_but_not_quantization_scales():
    net = sequential((4,), layers.Embedding(5, 4), layers.EinsumDense("abc,cde->abde", (4, 2, 2)))
    net.layers[0].enable_lora(2)
    net.layers[1].quantize("int8")
    prior = GaussianPrior(num_examples=10)
    weight_names = {w.name for w in kbr.with_prior(net, prior).weights if w.regularizer is prior}
    assert weight_names == {"embeddings", "lora_embeddings_a", "lora_embeddings_b"}


@pytest.mark.parametrize("make_case", [lambda: layers.GRU(3), lambda: layers.Conv1DTranspose(3, 1)])
def test_with_prior_rejects_a_precision_vector_where_rows_are_not_inputs(make_case):
    with pytest.raises(ValueError, match="rows are not its inputs"):
        kbr.with_prior(sequential((4, 3), make_case()), GaussianPrior(np.ones(3), num_examples=10))


def test_with_prior_initializes_a_default_mixture_from_the_kernels():
    net = mlp()
    net.set_weights([20 * w + 5 for w in net.get_weights()])
    kernels = np.concatenate([w.ravel() for w in net.get_weights()[::2]])
    prior = MixtureOfGaussiansPrior.from_config(
        MixtureOfGaussiansPrior(num_examples=1).get_config()
    )
    kbr.with_prior(net, prior)
    assert (np.abs(kernels[:, None] - prior.means) < prior.stddevs).any(axis=1).all()


@pytest.mark.parametrize(("name", "values"), [("means", [0, 1]), ("stddevs", [0.1] * 8)])
def test_with_prior_keeps_initial_values_even_if_they_equal_the_defaults(name, values):
    prior = MixtureOfGaussiansPrior(num_examples=1, **{name: values})
    kbr.with_prior(mlp(), prior)
    assert_close(getattr(prior, name), values)
