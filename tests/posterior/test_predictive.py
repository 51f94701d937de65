import keras
import numpy as np
import pytest
from helpers import (
    array,
    assert_close,
    flat,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    LABELS,
    NEW,
    T,
    X,
    append_ones,
    compute_mlp_jacobian,
    make_small_network,
)
from scipy import special

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior


def test_binary_prediction_matches_monte_carlo_integral():
    net = make_small_network(1, "sigmoid")
    net.compile(loss="binary_crossentropy")
    j, new, p = (
        compute_mlp_jacobian(net, X)[:, 0],
        compute_mlp_jacobian(net, NEW)[:, 0],
        array(net(X)),
    )
    variance = np.diag(
        new @ np.linalg.inv(2 * np.eye(j.shape[1]) + j.T @ (p * (1 - p) * j)) @ new.T
    )
    samples = special.expit(
        special.logit(array(net(NEW))) + np.sqrt(variance)[:, None] * normal(100_000)
    )
    posterior = kbr.Posterior(net, X, LABELS % 2)
    posterior.variance_scale = 1
    prediction = posterior.predict(NEW)
    np.testing.assert_allclose(prediction.mean[:, 0], samples.mean(1), atol=0.01)
    np.testing.assert_allclose(prediction.variance[:, 0], samples.var(1), rtol=0.25)


def test_two_class_softmax_prediction_equals_sigmoid():
    # The difference of two logits has twice the prior variance, and their sum must not matter.
    def predict_with_kernel(kernel, activation, loss, precision):
        layer = layers.Dense(
            len(kernel.T),
            activation,
            False,
            keras.initializers.Constant(kernel),
            kernel_regularizer=GaussianPrior(precision, num_examples=20),
        )
        net = sequential((3,), layer)
        net.compile(loss=loss)
        posterior = kbr.Posterior(net, X, LABELS % 2)
        posterior.variance_scale = 1
        return posterior.predict(NEW)

    w = normal(3, 1)
    one = predict_with_kernel(w, "sigmoid", "binary_crossentropy", 0.05)
    two = predict_with_kernel(
        np.hstack([-w, w]) / 2, "softmax", "sparse_categorical_crossentropy", 0.1
    )
    assert_close(two.mean[:, 1:], one.mean)
    assert_close(two.variance[:, 1:], one.variance, 1e-4)


@pytest.mark.parametrize("curvature", ["full", "kron", "diagonal"])
def test_sample_functions_matches_model_variance(curvature):
    net = sequential(
        (4,),
        layers.Embedding(5, 2),
        layers.Conv1D(3, 2, activation="tanh"),
        layers.Flatten(),
        layers.Dense(2),
    )
    net.compile(loss=GaussianLikelihood(1.0))
    x = np.random.default_rng(0).integers(4, size=(20, 4))
    posterior, new = kbr.Posterior(net, x, normal(20, 2), curvature=curvature), x[:4] + 1
    prediction, samples = posterior.predict(new), posterior.sample_functions(new, 600, seed=0)
    assert_close(np.mean(np.square(samples - prediction.mean), 0), prediction.model_variance, 0.15)
    assert_close(posterior.sample_functions(new[2:], 3, seed=0), samples[:3, 2:], 1e-4)


def test_softmax_prediction_is_continuous_where_top_class_changes():
    net = sequential((2,), layers.Dense(3, "softmax", use_bias=False))
    net.set_weights([np.array([[1.0, 1, 0], [1, -1, 0]])])
    net.compile(loss="sparse_categorical_crossentropy")
    posterior = kbr.Posterior(net, X[:, :2] * [1, 0.1], LABELS)
    posterior.variance_scale = 1
    left, right = posterior.predict([[3.0, -1e-4], [3.0, 1e-4]]).mean
    assert_close(left, right, 1e-3)


def make_pixel_network(num_channels, activation, kernel_size=1):
    prior = GaussianPrior(2.0, num_examples=3)
    options = {"activation": activation, "kernel_regularizer": prior, "bias_regularizer": prior}
    head = layers.Conv2D(num_channels, kernel_size, padding="same", **options)
    return sequential((None, None, 1), layers.Conv2D(2, 3, padding="same", activation="tanh"), head)


def compute_pixel_features(net, x):
    """Return the patches of the last layer's input, with a 1 appended."""
    size = net.layers[1].kernel_size[0]
    padded = np.pad(array(net.layers[0](x)), [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    return append_ones(patches.reshape(x.size, -1))


@pytest.mark.parametrize("curvature", ["auto", "full"])
def test_pixel_variance_matches_dense_reference_at_another_size(curvature, tmp_path):
    net, x, new = (
        make_pixel_network(2, None, kernel_size=3),
        normal(3, 24, 24, 1),
        normal(2, 5, 7, 1),
    )
    net.compile(loss=GaussianLikelihood([4.0, 0.5]))
    weights = np.random.default_rng(0).integers(3, size=(3, 24, 24))
    posterior = kbr.Posterior(
        net, x, normal(3, 24, 24, 2), curvature=curvature, sample_weight=weights
    )
    posterior.save(tmp_path / "posterior.npz")
    a, a_new = compute_pixel_features(net, x), compute_pixel_features(net, new)
    precisions = [beta * weights.ravel() * a.T @ a + 2 * np.eye(19) for beta in (4.0, 0.5)]
    expected = np.stack([np.sum(a_new @ np.linalg.inv(p) * a_new, 1) for p in precisions], -1)
    expected = expected.reshape(2, 5, 7, 2)
    assert_close(
        kbr.Posterior.load(tmp_path / "posterior.npz").predict(new).model_variance, expected, 1e-4
    )
    served = posterior.as_model().predict(new, verbose=0)
    assert_close(served["variance"], expected + np.array([0.25, 2]), 1e-4)
    assert_close(posterior.sample_functions(new, 400, seed=0).var(0), expected, 0.2)


def test_pixel_probabilities_match_dense_reference_with_ignored_pixels():
    net, x, new = make_pixel_network(3, "softmax"), normal(3, 4, 4, 1), 3 * normal(1, 3, 2, 1)
    net.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    y = np.random.default_rng(0).choice([0, 1, 2, 255], (3, 4, 4))
    posterior = kbr.Posterior(net, x, y, curvature="full")
    posterior.variance_scale = 1

    is_labeled = y.ravel() != 255
    a, p = compute_pixel_features(net, x)[is_labeled], array(net(x)).reshape(-1, 3)[is_labeled]
    h = sum(np.kron(np.outer(v, v), np.diag(q) - np.outer(q, q)) for v, q in zip(a, p, strict=True))
    w, log_p = (
        flat(net.layers[1].trainable_weights),
        np.log(p[range(len(p)), y.ravel()[is_labeled]]),
    )
    log_evidence = log_p.sum() - w @ w - np.linalg.slogdet(np.eye(9) + h / 2)[1] / 2
    assert posterior.log_evidence == pytest.approx(log_evidence, 1e-5)

    j = np.array([np.kron(v, np.eye(3)) for v in compute_pixel_features(net, new)])
    roots = np.linalg.cholesky(j @ np.linalg.inv(h + 2 * np.eye(9)) @ j.swapaxes(1, 2))
    logits = np.log(array(net(new))).reshape(-1, 3, 1) + roots @ normal(3, 50_000)
    expected = special.softmax(logits, axis=1).mean(-1)
    np.testing.assert_allclose(posterior.predict(new).mean.reshape(-1, 3), expected, atol=0.015)


@pytest.mark.parametrize("weights", ["last_layer", "all"])
def test_masked_steps_equal_zero_sample_weights(weights):
    x, t, is_kept = normal(4, 5, 3), normal(4, 5, 2), np.arange(5) < np.arange(2, 6)[:, None]
    x, stack = x * is_kept[..., None], [layers.Dense(2, "tanh"), layers.Dense(2)]
    evidences = []
    for first, sample_weight in (([layers.Masking()], None), ([], is_kept)):
        net = sequential((5, 3), *first, *stack)
        net.compile(loss=GaussianLikelihood(1.0))
        posterior = kbr.Posterior(net, x, t, weights=weights, sample_weight=sample_weight)
        evidences.append(posterior.log_evidence)
    assert evidences[0] == pytest.approx(evidences[1], 1e-5)


def test_all_weights_posterior_rejects_another_output_length():
    net = sequential((None, 3), layers.Dense(2, "tanh"), layers.Dense(2))
    net.compile(loss=GaussianLikelihood(1.0))
    with pytest.raises(ValueError, match="the shape of the first"):
        kbr.Posterior(net, X[None], T[None], weights="all").predict(NEW[None])
