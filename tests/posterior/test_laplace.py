from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    array,
    assert_close,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    CURVE,
    LABELS,
    NEW,
    TABLE,
    T,
    X,
    append_ones,
    compute_coverage,
    compute_log_evidence,
    make_linear_model,
    make_small_network,
)
from scipy import optimize

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior


@pytest.mark.parametrize("curvature", ["full", "kron"])
def test_posterior_is_exact_for_linear_model(curvature):
    alphas, beta = np.array([0.5, 2, 30, 4]), 3.0
    net, covariance = make_linear_model(alphas, beta)
    posterior = kbr.Posterior(net, X, T, curvature=curvature, batch_size=7)
    assert posterior.log_evidence == pytest.approx(compute_log_evidence(alphas, beta), 1e-5)
    assert posterior.effective_parameters == pytest.approx(
        2 * (4 - alphas @ covariance.diagonal()), 1e-5
    )
    prediction = posterior.predict(NEW, batch_size=2)
    variance = np.einsum("ni,ij,nj->n", append_ones(NEW), covariance, append_ones(NEW)) + 1 / beta
    assert_close(prediction.mean, array(net(NEW)))
    assert_close(prediction.variance, np.column_stack([variance, variance]))

    rng = np.random.default_rng(0)
    samples = np.array([np.vstack(posterior.sample(rng)[:2])[:, 0] for _ in range(1000)])
    assert_close(np.cov(samples.T), covariance, 0.12)
    assert_close(samples.mean(0), np.vstack(net.get_weights()[:2])[:, 0], 0.02)


@pytest.mark.parametrize("alphas", [2.0, np.linspace(0.5, 9, 120)], ids=["one", "each"])
def test_posterior_is_exact_with_more_inputs_than_examples(alphas):
    x, new, diagonal = (
        normal(20, 120) + 0.5,
        normal(5, 120, seed=2),
        np.append(alphas + np.zeros(120), 3),
    )
    kernel, bias = (GaussianPrior(a, num_examples=20) for a in (alphas, 3.0))
    net = sequential((120,), layers.Dense(2, kernel_regularizer=kernel, bias_regularizer=bias))
    net.compile(loss=GaussianLikelihood(0.5))
    covariance = np.linalg.inv(np.diag(diagonal) + 0.5 * append_ones(x).T @ append_ones(x))
    posterior = kbr.Posterior(net, x, T, curvature="kron")
    gamma = 2 * (121 - diagonal @ covariance.diagonal())
    assert posterior.effective_parameters == pytest.approx(gamma, 1e-4)
    variance = np.diag(append_ones(new) @ covariance @ append_ones(new).T) + 2
    assert_close(posterior.predict(new).variance[:, 0], variance, 1e-4)


def test_predict_bounds_batch_size(monkeypatch):
    monkeypatch.setattr("keras_bayesreg.posterior.laplace._MAX_BATCH_FLOATS", 2**19)
    sizes = []
    record_size = layers.Lambda(lambda x: sizes.append(x.shape[0]) or x, output_shape=(12, 12, 1))
    net = sequential(
        (12, 12, 1), record_size, layers.Conv2D(8, 3), layers.Flatten(), layers.Dense(3, "softmax")
    )
    net.compile(loss="sparse_categorical_crossentropy")
    x = normal(400, 12, 12, 1)
    assert len(kbr.Posterior(net, x[:20], LABELS).predict(x).mean) == 400
    assert max(n for n in sizes if isinstance(n, int)) < 100


def test_posterior_follows_new_precisions_and_keeps_weights():
    net, _ = make_linear_model(np.ones(4), 1.0)
    posterior, mean = kbr.Posterior(net, X, T, curvature="kron"), array(net(NEW))
    net.layers[0].kernel_regularizer.precision, net.loss.precision = [9, 1, 4], 2.0
    net.layers[0].bias.assign([7, 7])
    covariance = make_linear_model(np.array([9.0, 1, 4, 1]), 2.0)[1]
    prediction = posterior.predict(NEW)
    assert_close(
        prediction.variance[:, 0], np.diag(append_ones(NEW) @ covariance @ append_ones(NEW).T) + 0.5
    )
    assert_close(prediction.mean, mean)


def test_evidence_estimates_unstated_precisions():
    best = optimize.minimize(
        lambda p: -compute_log_evidence(np.exp(p[[0, 0, 0, 1]]), np.exp(p[2:])), np.zeros(4)
    )
    modes = [
        make_linear_model(np.exp(best.x[[0, 0, 0, 1]]), beta)[0] for beta in np.exp(best.x[2:])
    ]
    net = sequential((3,), layers.Dense(2))
    net.set_weights(
        [
            np.stack([array(m.trainable_weights[i])[..., k] for k, m in enumerate(modes)], -1)
            for i in (0, 1)
        ]
    )
    net.compile(loss="mse")
    posterior = kbr.Posterior(net, X, T)
    assert posterior.log_evidence == pytest.approx(-best.fun, abs=0.01)
    assert posterior.noise_precision == pytest.approx(np.exp(best.x[2:]), 0.01)


@pytest.mark.parametrize("loss", [lambda: "mse", GaussianLikelihood])
def test_noise_precision_is_estimated_per_channel_unless_stated(loss):
    noise = np.array([0.01, 1, 50])
    t = TABLE[:, :3] + noise * normal(1300, 3, seed=2)
    net = sequential((4,), layers.Dense(3))
    net.set_weights([np.linalg.lstsq(TABLE[:300], t[:300], rcond=None)[0], np.zeros(3)])
    net.compile(loss=loss())
    posterior = kbr.Posterior(net, TABLE[:300], t[:300])
    assert posterior.noise_precision**-0.5 == pytest.approx(noise, 0.1)
    assert compute_coverage(posterior, TABLE[300:], t[300:]) == pytest.approx([0.95] * 3, abs=0.03)
    net.compile(loss=GaussianLikelihood(1.0))
    assert kbr.Posterior(net, TABLE[:300], t[:300]).noise_precision == 1


@pytest.mark.parametrize("loss", [GaussianLikelihood(1.0), "mse"])
def test_l2_regularizer_acts_as_gaussian_prior(loss):
    net = sequential(
        (4,), layers.Dense(1, use_bias=False, kernel_regularizer=keras.regularizers.L2(1.0))
    )
    net.compile(loss=loss)
    x, ridge = TABLE[:30].astype(float), 30 if loss == "mse" else 60  # α / β
    posterior = kbr.Posterior(net, x, CURVE[:30])
    expected = x[0] @ np.linalg.solve(x.T @ x + ridge * np.eye(4), x[0]) / posterior.noise_precision
    assert posterior.predict(x[:1]).model_variance.item() == pytest.approx(expected, 1e-4)


def test_l2_regularizer_follows_loss_weight_and_rejects_other_reductions(tmp_path):
    alphas = np.array([2.0, 2, 2, 4])
    net = sequential(
        (3,),
        layers.Dense(
            2,
            kernel_regularizer=keras.regularizers.L2(7 * 2 / 40),
            bias_regularizer=keras.regularizers.L2(7 * 4 / 40),
        ),
    )
    net.set_weights(list(map(array, make_linear_model(alphas, 3.0)[0].trainable_weights)))
    net.compile(loss=[GaussianLikelihood(3.0)], loss_weights=[7.0])
    kbr.Posterior(net, X, T).save(tmp_path / "posterior.npz")
    loaded = kbr.Posterior.load(tmp_path / "posterior.npz")
    assert loaded.log_evidence == pytest.approx(compute_log_evidence(alphas, 3.0), 1e-5)
    net.compile(loss=GaussianLikelihood(reduction="sum"))
    with pytest.raises(ValueError, match="depends on the batch size"):
        kbr.Posterior(net, X, T)
    net.compile(loss=GaussianLikelihood(reduction="mean_with_sample_weight"))
    with pytest.raises(ValueError, match="depends on the batch size or weights"):
        kbr.Posterior(net, X, T, sample_weight=np.full(len(X), 5.0))


@pytest.mark.parametrize("case", ["regression", "classification"])
def test_posterior_matches_laplace_torch(case):
    # benchmarks/posterior.py --only write_reference stores laplace-torch 0.3's outputs.
    stored = np.load(Path(__file__).parents[1] / "data" / f"laplace_torch_{case}.npz")
    net = make_small_network(3, None)
    for index, weight in enumerate(net.trainable_weights):
        weight.assign(stored[f"w{index}"])
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(loss=GaussianLikelihood(4.0) if case == "regression" else entropy)
    posterior = kbr.Posterior(net, stored["x"], stored["y"], curvature="full")
    assert posterior.log_evidence == pytest.approx(stored["log_evidence"], 1e-4)
    if case == "regression":
        assert_close(posterior.predict(stored["new"]).variance - 0.25, stored["variance"], 1e-3)
