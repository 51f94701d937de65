"""Kernels have 6 weights and mixtures 3 components, so that the tests share one compiled kernel."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_close, assert_same_weights, gradient, normal, sequential
from keras import layers, optimizers
from scipy import stats

import keras_bayesreg as kbr
from keras_bayesreg.regularizers import MixtureOfGaussiansPrior

X, T = normal(8, 3), normal(8, 3, seed=1)
RUN_EAGERLY = BACKEND == "tensorflow"  # Tracing costs more than a few steps.


def make_network(prior, units=(2, 3)):
    return sequential((3,), *(layers.Dense(n, kernel_regularizer=prior) for n in units))


def train_network(net, optimizer="adam", x=X, t=T):
    net.compile(optimizer, "mse", run_eagerly=RUN_EAGERLY)
    net.fit(x, t, batch_size=4, verbose=0)


def assert_resumes_after_loading(net, path):
    net.save(path)
    loaded = keras.saving.load_model(path)
    for model in (net, loaded):
        model.fit(X, T, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(loaded, net)
    assert_close(*(m.layers[0].kernel_regularizer.stddevs for m in (loaded, net)))
    return loaded


def test_responsibilities_follow_bayes_rule():
    prior = MixtureOfGaussiansPrior(
        means=[-1, 1], stddevs=[0.5, 1], mixing=[0.3, 0.7], num_examples=1
    )
    w = normal(2, 3)
    joint = [0.3, 0.7] * stats.norm([-1, 1], [0.5, 1]).pdf(w[..., None])
    assert_close(prior.responsibilities(w), joint / joint.sum(-1, keepdims=True))


def test_zero_mixing_pins_only_the_first_component():
    prior = MixtureOfGaussiansPrior(3, num_examples=8, zero_mixing=0.9)
    initial_means = prior.means
    train_network(make_network(prior))
    assert (prior.means[0], prior.mixing[0], prior.mixing.sum()) == pytest.approx((0, 0.9, 1))
    assert (prior.means[1:] != initial_means[1:]).any()


def test_shared_mixture_stays_shared_and_resumes_after_loading(tmp_path):
    prior = MixtureOfGaussiansPrior(3, num_examples=8, precision_hyperprior=(2, 0.01))
    net = make_network(prior, units=(2, 3, 2, 3))
    train_network(net, optimizers.AdamW(0.01))
    loaded = assert_resumes_after_loading(net, tmp_path / "net.keras")
    assert len({id(layer.kernel_regularizer) for layer in loaded.layers}) == 1


def test_mixture_with_a_separate_optimizer_resumes_after_loading(tmp_path):
    net = make_network(MixtureOfGaussiansPrior(3, num_examples=8))
    by_path = {".*mixture$": optimizers.Adam(0.01)}
    optimizer_map = optimizers.OptimizerMap(optimizers.AdamW(0.01, 0.1), by_path)
    train_network(net, optimizers.MultiOptimizer(optimizer_map))
    assert_resumes_after_loading(net, tmp_path / "net.keras")


@pytest.mark.parametrize(
    "clone",
    [keras.models.clone_model, lambda net: keras.Model.from_config(net.get_config())],
    ids=["clone_model", "from_config"],
)
def test_mixture_copied_by_keras_trains_and_loads(clone, tmp_path):
    prior = MixtureOfGaussiansPrior(3, num_examples=8)
    rnn = layers.SimpleRNN(2, kernel_regularizer=prior, unroll=True)
    x = keras.Input((2, 3))
    features = layers.Bidirectional(rnn, merge_mode="sum")(x)
    net = clone(keras.Model(x, layers.Dense(3, kernel_regularizer=prior)(features)))
    train_network(net, x=normal(4, 2, 3), t=T[:4])
    assert (net.layers[-1].kernel_regularizer.means != prior.means).all()
    net.save(tmp_path / "net.keras")
    assert_same_weights(keras.saving.load_model(tmp_path / "net.keras"), net)


def test_mixture_takes_the_same_steps_in_a_tangent_prop_model():
    priors = [MixtureOfGaussiansPrior(3, num_examples=8) for _ in range(2)]
    for prior, is_wrapped in zip(priors, (False, True), strict=True):
        keras.utils.set_random_seed(0)
        net = make_network(prior)
        if is_wrapped:
            net = kbr.TangentPropModel(net, kbr.layers.Noise(0.1), strength=0.0)
        train_network(net, x=np.tile(X[:1], (12, 1)), t=np.tile(T[:1], (12, 1)))
    assert_close(priors[1].stddevs, priors[0].stddevs)


def test_freezing_a_layer_does_not_freeze_the_shared_mixture():
    prior = MixtureOfGaussiansPrior(3, num_examples=8)
    net = make_network(prior)
    net.layers[0].trainable = False
    kernel, means = array(net.layers[0].kernel), prior.means
    train_network(net)
    assert_close(net.layers[0].kernel, kernel, 0)
    assert (prior.means != means).all()


def test_non_trainable_mixture_is_constant_and_loads(tmp_path):
    prior = MixtureOfGaussiansPrior(means=[-1, 0, 2], num_examples=8, trainable=False)
    net = make_network(prior)
    train_network(net)
    loaded = assert_resumes_after_loading(net, tmp_path / "net.keras")
    assert loaded.layers[0].kernel_regularizer.means.tolist() == [-1, 0, 2]


def test_hyperpriors_match_scipy_and_count_once():
    stddevs, mixing = np.array([0.1, 0.3, 0.2]), np.array([0.5, 0.3, 0.2])

    def compute_gradient(**hyperpriors):
        """Return the gradient of the model's losses in ln(σ − min_stddev) and ln π."""
        prior = MixtureOfGaussiansPrior(
            stddevs=stddevs, mixing=mixing, num_examples=10, strength=1, **hyperpriors
        )
        net = make_network(prior)
        for layer in net.layers:
            layer.kernel.assign(np.zeros(layer.kernel.shape))
        gradients = gradient(lambda: sum(net.losses), net.trainable_weights)
        return next(g for g in gradients if g.shape == (10,))[3:9]

    def compute_reference(offsets):
        sigma, pi = 1e-3 + (stddevs - 1e-3) * np.exp(offsets[:3]), mixing * np.exp(offsets[3:])
        log_gamma = stats.gamma(3, scale=1 / 0.05).logpdf(sigma**-2).sum()
        return -(log_gamma + stats.dirichlet([4] * 3).logpdf(pi / pi.sum())) / 10

    expected = [(compute_reference(h) - compute_reference(-h)) / 2e-5 for h in 1e-5 * np.eye(6)]
    actual = compute_gradient(precision_hyperprior=(3, 0.05), mixing_hyperprior=4)
    assert_close(actual - compute_gradient(), expected, 1e-4)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize(("value", "units"), [(0.0, 2), (3e4, 2), (3e4, 2731)])
def test_mixture_stays_finite_for_weights_on_or_far_from_the_means(policy, value, units):
    keras.config.set_dtype_policy(policy)
    prior = MixtureOfGaussiansPrior(means=[0.0, 0.1, 0.2], num_examples=1, strength=1)
    initializer = keras.initializers.Constant(value)
    dense = layers.Dense(units, kernel_initializer=initializer, kernel_regularizer=prior)
    net = sequential((3,), dense)
    assert all(np.isfinite(g).all() for g in gradient(lambda: net.losses[0], net.trainable_weights))
    net.compile(optimizers.Adam(0.5), "mse", run_eagerly=RUN_EAGERLY)
    history = net.fit(0 * X, np.zeros((len(X), units)), batch_size=1, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert prior.stddevs.min() >= np.float32(prior.min_stddev)
