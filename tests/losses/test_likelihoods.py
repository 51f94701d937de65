"""Each family of likelihoods, against SciPy's densities and dense float64 posteriors."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers, ops
from scipy import linalg, special, stats

import keras_bayesreg as kbr
from keras_bayesreg.callbacks import EvidenceTuning
from keras_bayesreg.losses import GaussianLikelihood, HeteroscedasticLikelihood, Likelihood
from keras_bayesreg.regularizers import GaussianPrior

RNG = np.random.default_rng(0)
X, NEW, ALPHA = normal(60, 3) / 2, normal(5, 3, seed=1), 2.0
S = (X @ [1.0, -1.0, 0.5])[:, None]
ERRORS = RNG.uniform(0.2, 1, (60, 2))


@keras.saving.register_keras_serializable("tests")
class Waiting(Likelihood):
    def negative_log_prob(self, t, z):
        return z + t * ops.exp(-z)

    def information(self, z):
        return ops.ones_like(z)

    def predict(self, z, variance):
        return ops.exp(z), ops.exp(2 * z) * variance, ops.exp(2 * z)


# Units, activation, loss, targets and weights; then of z: the density, its information, the mean
# and that mean's derivative_in_z in z, and the noise.
FAMILIES = {
    "poisson": (
        (1, "exponential", lambda: "poisson", RNG.poisson(np.exp(S)), None),
        lambda z: (stats.poisson(np.exp(z)).logpmf, np.exp(z), np.exp(z), np.exp(z), np.exp(z)),
    ),
    "own": (
        (1, None, Waiting, RNG.exponential(np.exp(S)), None),
        lambda z: (
            stats.expon(0, np.exp(z)).logpdf,
            1 + 0 * z,
            np.exp(z),
            np.exp(z),
            np.exp(2 * z),
        ),
    ),
    "heteroscedastic": (
        (2, None, HeteroscedasticLikelihood, RNG.normal(S, np.exp(X[:, :1])), None),
        lambda z: (
            stats.norm(z[:, :1], np.exp(z[:, 1:])).logpdf,
            np.column_stack([np.exp(-2 * z[:, 1]), 2 + 0 * z[:, 1]]),
            z[:, :1],
            1,
            np.exp(2 * z[:, 1:]),
        ),
    ),
    "known errors": (
        (2, None, lambda: GaussianLikelihood(1.0), RNG.normal(S, ERRORS), ERRORS**-2),
        lambda z: (lambda t: stats.norm(z, ERRORS).logpdf(t), ERRORS**-2, z, 1, 1),
    ),
}


def make_dense(units, activation=None, **kwargs):
    prior = GaussianPrior(ALPHA, num_examples=60)
    return layers.Dense(units, activation, False, kernel_regularizer=prior, **kwargs)


def compute_reference(w, t, family):
    """Return −ln p(D, w), the log evidence, γ, and the variance of z at `NEW`."""
    log_prob, information = family(X @ w)[:2]
    precisions = [X.T * column @ X + ALPHA * np.eye(3) for column in information.T]
    joint = log_prob(t).sum() + stats.norm(0, ALPHA**-0.5).logpdf(w).sum()
    evidence = joint - sum(np.linalg.slogdet(a / (2 * np.pi))[1] for a in precisions) / 2
    gamma = sum(3 - ALPHA * np.trace(np.linalg.inv(a)) for a in precisions)
    return (
        -joint,
        evidence,
        gamma,
        np.array([np.diag(NEW @ np.linalg.solve(a, NEW.T)) for a in precisions]).T,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_likelihood_matches_dense_posterior_after_loading(name, tmp_path):
    (units, activation, loss, t, weights), family = FAMILIES[name]
    net = sequential((3,), make_dense(units, activation))
    net.compile(loss=loss())
    w = array(net.layers[0].kernel)
    total, evidence, _, variance = compute_reference(w, t, family)
    assert kbr.negative_log_posterior(net, X, t, sample_weight=weights) == pytest.approx(
        total, 1e-5
    )
    kbr.Posterior(net, X, t, sample_weight=weights, batch_size=25).save(tmp_path / "p.npz")
    posterior = kbr.Posterior.load(tmp_path / "p.npz")
    assert posterior.log_evidence == pytest.approx(evidence, 1e-5)
    prediction, (mean, derivative_in_z, noise) = posterior.predict(NEW), family(NEW @ w)[2:]
    assert_close(prediction.mean, mean)
    dispersion = posterior.variance_scale  # The untrained network's errors raise it above 1.
    variance, noise = dispersion * variance, dispersion * np.array(noise)
    assert_close(prediction.model_variance, derivative_in_z**2 * variance[:, : mean.shape[1]], 1e-4)
    assert_close(prediction.variance, prediction.model_variance + noise)


@pytest.mark.parametrize("name", FAMILIES)
def test_tuning_reaches_mackay_fixed_point(name):
    (units, activation, loss, t, weights), family = FAMILIES[name]
    net = sequential((3,), make_dense(units, activation))
    net.compile(keras.optimizers.Adam(0.05), loss())
    callback = EvidenceTuning(X, t, every=1, curvature="full", sample_weight=weights)
    x, y, repeated = (None if a is None else np.tile(a, (30, 1)) for a in (X, t, weights))
    net.fit(x, y, 60, 7, 0, [callback], shuffle=False, sample_weight=repeated)
    w, alpha = array(net.layers[0].kernel), net.layers[0].kernel_regularizer.precision
    information = (
        family(X @ w)[1] * getattr(net.loss, "precision", 1)
        if name == "known errors"
        else family(X @ w)[1]
    )
    gamma = sum(
        3 - alpha * np.trace(np.linalg.inv(X.T * c @ X + alpha * np.eye(3))) for c in information.T
    )
    assert alpha == pytest.approx(gamma / np.square(w).sum(), 0.02)
    if name == "known errors":
        assert net.loss.precision == pytest.approx([1, 1], 0.4)


def make_two_head_model():
    x = keras.Input((3,))
    h = make_dense(2)(x)
    heads = {
        "size": make_dense(1, name="size")(h),
        "kind": make_dense(3, "softmax", name="kind")(h),
    }
    net = keras.Model(x, heads)
    net.compile(
        keras.optimizers.Adam(0.05),
        {"size": GaussianLikelihood(4.0), "kind": "sparse_categorical_crossentropy"},
    )
    return net, {"size": S + 0.1 * normal(60, 1, seed=5), "kind": np.digitize(S[:, 0], [-0.3, 0.3])}


def test_mixed_heads_match_dense_posterior(tmp_path):
    net, y = make_two_head_model()
    a, size, kind = (
        array(k)
        for k in (net.layers[1].kernel, net.get_layer("size").kernel, net.get_layer("kind").kernel)
    )
    b = np.hstack([size, kind])

    def jacobian(x):  # Of the four outputs, in a and b.
        return np.hstack([np.kron(x, b.T), np.kron(x @ a, np.eye(4))])

    z = X @ a @ b
    p = special.softmax(z[:, 1:], axis=1)
    h = sum(
        jacobian(x).T @ linalg.block_diag(4, np.diag(q) - np.outer(q, q)) @ jacobian(x)
        for x, q in zip(X, p, strict=True)
    )
    precision, w = h + ALPHA * np.eye(14), np.append(a, b)
    joint = (
        stats.norm(z[:, :1], 0.5).logpdf(y["size"]).sum()
        + np.log(p[np.arange(60), y["kind"]]).sum()
    )
    joint += stats.norm(0, ALPHA**-0.5).logpdf(w).sum()
    assert kbr.negative_log_posterior(net, X, y) == pytest.approx(-joint, 1e-5)
    kbr.Posterior(net, X, y).save(tmp_path / "p.npz")
    posterior = kbr.Posterior.load(tmp_path / "p.npz")
    assert posterior.log_evidence == pytest.approx(
        joint - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2, 1e-5
    )
    prediction = posterior.predict(NEW)
    assert_close(
        prediction.model_variance["size"][:, 0],
        [jacobian(x)[0] @ np.linalg.solve(precision, jacobian(x)[0]) for x in NEW],
        1e-4,
    )
    assert_close(prediction.mean["kind"].sum(1), np.ones(5))
    last = kbr.Posterior(net, X, y, weights="last_layer").predict(NEW).model_variance
    assert min(last["size"].min(), last["kind"].min()) > 0


def test_tuning_estimates_noise_of_one_head():
    net, y = make_two_head_model()
    repeated = keras.tree.map_structure(lambda a: np.concatenate([a] * 30), (X, y))
    net.fit(*repeated, 60, 6, 0, [EvidenceTuning(X, y, every=1)], shuffle=False)
    assert net.loss["size"].precision ** -0.5 == pytest.approx(0.1, 0.3)


@pytest.mark.parametrize("classes", [7, 130])
def test_direct_last_layer_matches_backward_passes(classes):
    def posterior(last):
        keras.utils.set_random_seed(0)
        net = sequential((3,), make_dense(classes), *last)
        net.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        result = kbr.Posterior(net, X, np.arange(60) % 7, curvature="kron")
        result.variance_scale = 1
        return result

    direct, general = posterior([]), posterior([layers.Rescaling(1.0, 0.5)])
    assert [p._state.laplace.linearization.is_direct for p in (direct, general)] == [True, False]
    assert direct.log_evidence == pytest.approx(general.log_evidence, 1e-5)
    assert_close(direct.predict(NEW).variance, general.predict(NEW).variance, 1e-3)
    samples = direct.sample_functions(NEW, 2000, seed=0)
    assert_close(direct.predict(NEW).mean, samples.mean(0), 0.15)
