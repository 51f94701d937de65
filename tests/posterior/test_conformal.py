import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    mlp,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    LABELS,
    NEW,
    T,
    X,
    make_linear_model,
)
from scipy import stats

import keras_bayesreg as kbr


def make_regressor(**options):
    net = make_linear_model(np.ones(4), 3.0)[0]
    return kbr.Posterior(net, X, T, **options)


def make_classifier(activation="softmax", **options):
    net = mlp(3, 3, activation)
    net.compile(loss="categorical_crossentropy" if activation == "softmax" else "bce")
    return kbr.Posterior(net, X, np.eye(3)[LABELS], **options)


def test_interval_without_validation_data_is_gaussian():
    posterior = make_regressor()
    prediction = posterior.predict(NEW)
    expected = stats.norm(prediction.mean, prediction.variance**0.5).interval(0.8)
    assert_close(np.array(posterior.predict_interval(NEW, 0.8)), expected)


@pytest.mark.parametrize(
    ("num_examples", "level", "rank"), [(19, 0.95, 19), (50, 0.9, 46), (99, 0.5, 50)]
)
def test_interval_scales_posterior_stddev_by_conformal_order_statistic(num_examples, level, rank):
    x, t = normal(num_examples, 3, seed=4), normal(num_examples, 2, seed=5) ** 3
    held_out, new = map(make_regressor().predict, (x, NEW))
    scores = np.sort(np.abs(t - held_out.mean) / held_out.variance**0.5, axis=0)
    lower, upper = make_regressor(validation_data=(x, t)).predict_interval(NEW, level)
    assert_close((upper - lower) / 2, scores[rank - 1] * new.variance**0.5)
    assert_close((upper + lower) / 2, new.mean)


def test_set_without_validation_data_is_smallest_with_enough_probability():
    posterior = make_classifier()
    p, is_member = posterior.predict(3 * X).mean, posterior.predict_set(3 * X, 0.69)
    total, smallest = np.sum(p * is_member, axis=1), np.where(is_member, p, 1).min(axis=1)
    assert is_member.dtype == bool
    assert np.all((total >= 0.69) & (total - smallest < 0.69))
    assert np.all(np.where(is_member, 0, p).max(axis=1) < smallest)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_set_covers_true_labels_at_confidence_level(activation):
    x, y = (
        normal(6000, 3, seed=4),
        np.eye(3, dtype=bool)[np.random.default_rng(0).integers(3, size=6000)],
    )
    data = tf.data.Dataset.from_tensor_slices((x[:5000], y[:5000])).batch(2500)
    is_member = make_classifier(activation, validation_data=data).predict_set(x, 0.8)
    assert is_member[:5000][y[:5000]].mean() == pytest.approx(0.8, abs=1e-3)
    assert is_member[5000:][y[5000:]].mean() == pytest.approx(0.8, abs=0.04)


def test_step_intervals_count_examples_and_skip_zero_weights():
    net = sequential((None, 1), layers.Conv1D(1, 1))
    net.compile(loss="mse")
    x, t, is_kept = normal(20, 100, 1), normal(20, 100, 1, seed=1), normal(20, 100, seed=2) > 0
    validation_data = x, np.where(is_kept[..., None], t, 1e3), is_kept
    posterior = kbr.Posterior(net, x[:, :7], t[:, :7], validation_data=validation_data)
    lower, upper = posterior.predict_interval(x, 0.8)
    is_inside = ((lower <= t) & (t <= upper))[..., 0]
    assert np.mean(is_inside, axis=1, where=is_kept).mean() == pytest.approx(
        0.8 * 21 / 20, abs=0.003
    )
    with pytest.raises(ValueError, match=r"at least 99 examples.*Received: 20"):
        posterior.predict_interval(x, 0.99)


@pytest.mark.parametrize("is_conformal", [False, True])
def test_regions_survive_saving_and_serving(is_conformal, tmp_path):
    for make, y, names in (
        (make_regressor, T, ["lower", "upper"]),
        (make_classifier, np.eye(3)[LABELS], ["prediction_set"]),
    ):
        posterior = make(validation_data=(2 * X, y) if is_conformal else None)
        posterior.save(tmp_path / "posterior.npz")
        served = (
            kbr.Posterior.load(tmp_path / "posterior.npz").as_model(0.6).predict(NEW, verbose=0)
        )
        expected = (
            posterior.predict_interval(NEW, 0.6) if names[1:] else [posterior.predict_set(NEW, 0.6)]
        )
        assert set(served) == {"mean", "variance", *names}
        assert_close(np.array([served[name] for name in names]), expected)
        assert_close(served["variance"], posterior.predict(NEW).variance, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_regressor().predict_interval(NEW, 95), "confidence_level=95"),
        (lambda: make_regressor().predict_interval(NEW, None), "confidence_level=None"),
        (lambda: make_regressor().predict_set(NEW), "Use `predict_interval`"),
        (lambda: make_classifier().predict_interval(NEW), "Use `predict_set`"),
        (lambda: make_regressor(validation_data=X), "`validation_data` must be"),
        (lambda: make_regressor(validation_data=(X, T[:, 0])), "`validation_data`.*shaped like"),
        (lambda: make_regressor(validation_data=(X[:9], T[:9])).as_model(0.95), "at least 19"),
    ],
)
def test_regions_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_conformal_interval_rejects_changed_prior():
    posterior = make_regressor(validation_data=(X, T))
    posterior.model.layers[0].bias_regularizer.precision = 9.0
    with pytest.raises(ValueError, match="has changed since"):
        posterior.predict_interval(NEW)


def test_count_interval_has_poisson_coverage_at_any_rate():
    net = sequential((1,), layers.Dense(1, "exponential", False, "ones"))
    net.compile(loss="poisson")
    x, rates = normal(2000, 1) / 2, np.geomspace(0.02, 200, 50)[:, None]
    posterior = kbr.Posterior(net, x, np.random.default_rng(0).poisson(np.exp(x)))
    posterior.variance_scale = 0
    lower, upper = posterior.predict_interval(np.log(rates))
    coverage = stats.poisson(rates).cdf(upper) - stats.poisson(rates).cdf(np.ceil(lower) - 1)
    assert coverage.min() > 0.95
    assert coverage.mean() < 0.985
