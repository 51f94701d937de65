"""Running a model from several threads, after its settings change, and with unusual layers."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import array, assert_close, flat, gradient, mlp, normal, sequential
from keras import layers, ops

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior, MixtureOfGaussiansPrior

X, LABELS = normal(16, 3), np.arange(16) % 3


def get_logged_penalty(net, transform, x, y, compile_options=(), **options):
    model = kbr.TangentPropModel(net, transform, strength=1.0, **options)
    model.compile(keras.optimizers.SGD(0.0), "mse", **dict(compile_options))
    return model.fit(x, y, batch_size=len(x), verbose=0).history["penalty"][0]


def test_read_only_calls_are_thread_safe():
    net, noise = (
        mlp(3, 3, "softmax", kernel_regularizer=GaussianPrior(num_examples=16)),
        kl.Noise(0.1),
    )
    net.compile(loss="sparse_categorical_crossentropy")
    posterior = kbr.Posterior(net, X, LABELS)
    calls = [
        lambda: posterior.predict(X).variance,
        lambda: array(net(X)),
        lambda: array(kbr.tangent_penalty(net, X, noise)),
        lambda: kbr.negative_log_posterior(net, X, LABELS),
        lambda: array(kbr.with_prior(net, None)(X)),
        lambda: net.get_config()["layers"][-1]["config"]["activation"] == "softmax",
    ]
    expected, attributes = [call() for call in calls], [set(vars(layer)) for layer in net.layers]
    with ThreadPoolExecutor(6) as executor:
        actual = list(executor.map(lambda call: call(), calls * 12))
    for value, reference in zip(actual, expected * 12, strict=True):
        np.testing.assert_allclose(value, reference, 1e-5)
    assert [set(vars(layer)) for layer in net.layers] == attributes


def test_check_cache_is_invalidated_by_a_changed_setting():
    mask = layers.Masking(0.0)
    net = sequential((3, 1), mask, layers.GlobalAveragePooling1D())
    for value in (0.0, -9.0):
        mask.mask_value, x = value, np.array([[[1.0], [1.0], [value]]], "float32")
        error = kbr.penalties.average_error(net, x, net(x), kl.Noise(1e-4), "mse", samples=2)
        assert array(error).item() < 1e-6


class Standardized(layers.Conv1D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel / ops.sqrt(ops.sum(ops.square(kernel))))


@pytest.mark.parametrize(
    ("first", "scope"),
    [
        (lambda: Standardized(2, 2), contextlib.nullcontext),
        (lambda: layers.Conv1D(2, 2, activation="tanh"), keras.RematScope),
        (lambda: layers.DepthwiseConv1D(2, depth_multiplier=2), contextlib.nullcontext),
        (lambda: layers.LayerNormalization(1), contextlib.nullcontext),
    ],
    ids=["convolution_op", "remat", "depthwise", "normalization"],
)
def test_posterior_jacobian_matches_autodiff(first, scope):
    def make_network():
        keras.utils.set_random_seed(0)
        return sequential((3, 1), first(), layers.Flatten(), layers.Dense(1))

    plain, x, prior = make_network(), X[:5, :, None], GaussianPrior(num_examples=5)
    with scope():
        net = make_network()
    for weight in net.weights:
        weight.regularizer = prior
    net.compile(loss=GaussianLikelihood(1.0))
    j = np.array([flat(gradient(lambda e=e: plain(e[None]), plain.weights)) for e in x])
    expected = np.diag(j @ np.linalg.inv(j.T @ j + np.eye(j.shape[1])) @ j.T)
    assert_close(kbr.Posterior(net, x, normal(5)).predict(x).model_variance[:, 0], expected, 1e-4)


@pytest.mark.backends("torch")
def test_torch_module_wrapper_is_rejected():
    import torch

    net = sequential((3,), layers.Dense(3), layers.TorchModuleWrapper(torch.nn.Linear(3, 1)))
    net.compile("adam", "mse")
    for call in (kbr.Posterior, lambda *args: kbr.compress(*args, ratio=2)):
        with pytest.raises(ValueError, match="TorchModuleWrapper"):
            call(net, X, X[:, 0])


class Doubled(layers.BatchNormalization):
    def call(self, inputs, training=None, mask=None):
        return super().call(inputs, training, mask) * (2 if training else 1)


@pytest.mark.parametrize("kind", ["renorm", "subclass"])
def test_freeze_statistics_reproduces_training_pass(kind):
    if kind == "renorm" and "renorm" not in layers.BatchNormalization().get_config():
        pytest.skip("This Keras has no batch renormalization.")
    net = sequential(
        (1,), Doubled() if kind == "subclass" else layers.BatchNormalization(renorm=True)
    )
    x, weights = 10 * normal(64, 1), net.get_weights()
    slope = np.polyfit(x.ravel(), array(net(x, training=True)).ravel(), 1)[0]
    net.set_weights(weights)
    assert get_logged_penalty(net, kl.Noise(1.0), x, x) == pytest.approx(slope**2 / 2, 1e-3)


@pytest.mark.filterwarnings("ignore:.*received `from_logits=True`")
@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        ("sigmoid", "sparse_categorical_crossentropy"),
        ("softmax", keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
        ("softmax", "crossentropy"),
        ("softmax", "ce"),
    ],
)
def test_likelihood_matches_compiled_loss(activation, loss):
    net = mlp(3, 3, activation)
    net.compile(loss=loss)
    expected = 16 * net.evaluate(3 * X, LABELS, verbose=0)
    assert kbr.negative_log_posterior(net, 3 * X, LABELS) == pytest.approx(expected, 1e-5)


def test_loss_subclass_with_other_values_is_rejected():
    class Focal(keras.losses.SparseCategoricalCrossentropy):
        def call(self, t, y):
            return super().call(t, y) ** 2

    net = mlp(3, 3, "softmax")
    net.compile(loss=Focal())
    with pytest.raises(ValueError, match="does not compute the likelihood"):
        kbr.Posterior(net, X, LABELS)


def test_inactive_relu_output_has_zero_variance():
    net = sequential((1,), layers.Dense(1, "relu", kernel_initializer="ones"))
    net.compile(loss=GaussianLikelihood(1.0))
    posterior = kbr.Posterior(net, [[9.0], [8.0]], [9.0, 8.0], curvature="kron")
    assert posterior.predict([[-5.0]]).model_variance == 0


def test_softmax_accepts_positional_mask():
    x = keras.Input((3,))
    net = keras.Model(x, layers.Dense(1)(layers.Softmax()(x, x < 9)))
    assert array(kbr.tangent_penalty(net, X, kl.Brightness(1.0))).max() < 1e-10


def test_loss_config_needs_no_serializable_schedule_or_metric():
    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1

    prior, error = GaussianPrior(num_examples=16), functools.partial(keras.losses.huber, delta=0.1)
    results = []
    for net, metrics in (
        (mlp(kernel_regularizer=prior), []),
        (kbr.with_prior(mlp(), prior), [error]),
    ):
        net.compile(keras.optimizers.SGD(Constant()), GaussianLikelihood(1.0), metrics=metrics)
        results.append(kbr.negative_log_posterior(net, X, X[:, :2]))
    assert results[0] == pytest.approx(results[1])


def test_mixture_prior_trains_with_ftrl():
    net = mlp(kernel_regularizer=MixtureOfGaussiansPrior(3, num_examples=16))
    net.compile(keras.optimizers.Ftrl(0.3), "mse")
    losses = net.fit(X, X[:, :2], batch_size=2, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert np.isfinite(flat(net.weights)).all()


def test_lazy_build_keeps_dtype_policy():
    class Late(keras.Model):
        def build(self, _):
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    keras.config.set_dtype_policy("mixed_bfloat16")
    net = Late()
    get_logged_penalty(net, kl.Noise(0.1), X, X[:, 0])
    assert net.dense.dtype_policy.name == "mixed_bfloat16"


def test_gradient_check_accepts_dropout():
    net = sequential((3,), layers.Dense(8, "hard_sigmoid"), layers.Dropout(0.3), layers.Dense(1))
    assert get_logged_penalty(net, kl.Noise(0.1), X, X[:, 0]) > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.backends("torch")
def test_train_step_accepts_jit_compile_on_pytorch():
    net = sequential((3,), layers.Dense(1, kernel_initializer="ones"))
    actual = get_logged_penalty(net, kl.Brightness(1.0), X, X[:, 0], {"jit_compile": True})
    assert actual == pytest.approx(3**2 / 2)


@pytest.mark.parametrize(
    "options", [{"penalty": "taylor", "on": "logits"}, {"estimator": "exact", "fraction": 0.5}]
)
def test_ineffective_argument_is_rejected_except_in_stored_config(options):
    with pytest.raises(ValueError, match="needs"):
        kbr.TangentPropModel(mlp(), kl.Noise(0.1), **options)
    stored = {**kbr.TangentPropModel(mlp(), kl.Noise(0.1)).get_config(), **options}
    name, value = next(iter(options.items()))
    assert getattr(kbr.TangentPropModel.from_config(stored), name) == value
