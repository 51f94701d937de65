import keras
import numpy as np
import pytest
from helpers import (
    array,
    assert_close,
    assert_same_weights,
    mlp,
    normal,
    sequential,
)
from keras import layers
from posterior.references import (
    CURVE,
    TABLE,
    fit_repeated,
)
from sklearn.linear_model import BayesianRidge

import keras_bayesreg as kbr
from keras_bayesreg.callbacks import EvidenceTuning
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior, MixtureOfGaussiansPrior


def fit_with_tuning(net, x, t, rate=0.03, rounds=12, steps=25):
    """Train on the whole batch, with many steps to an epoch since epochs are slow to start."""
    schedule = keras.optimizers.schedules.CosineDecay(rate, rounds * steps, alpha=0.05)
    net.compile(keras.optimizers.Adam(schedule), GaussianLikelihood(), steps_per_execution=steps)
    repeated = np.tile(x, (steps, 1)), np.tile(t, steps)
    callbacks = [EvidenceTuning(x, t, every=1)]
    return net.fit(*repeated, len(x), rounds, verbose=0, callbacks=callbacks, shuffle=False).history


def test_tuning_matches_bayesian_ridge(tmp_path):
    x = normal(40, 8)
    t = 0.3 * x @ normal(8, seed=1) + 0.5 * normal(40, seed=2)
    prior = GaussianPrior(num_examples=40, name="kernel")
    net = sequential((8,), layers.Dense(1, use_bias=False, kernel_regularizer=prior))
    history = fit_with_tuning(net, x, t)
    reference = BayesianRidge(fit_intercept=False, compute_score=True).fit(x, t)
    assert history["kernel_precision"][-1] == pytest.approx(reference.lambda_, 0.02)
    assert history["noise_precision"][-1] == pytest.approx(reference.alpha_, 0.02)
    assert history["log_evidence"][-1] == pytest.approx(reference.scores_[-1], abs=0.01)
    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    assert loaded.layers[0].kernel_regularizer.precision == prior.precision
    assert loaded.loss.precision == net.loss.precision


@pytest.mark.parametrize("loss_weights", [None, 4.0])
def test_tuning_is_invariant_to_label_averaging(loss_weights):
    x = normal(40, 3)
    t = (x @ normal(3, seed=1) + 0.5 * normal(40, seed=2) > 0)[:, None]

    def kernel(labels, **options):
        prior = GaussianPrior(num_examples=40)
        dense = layers.Dense(labels, "sigmoid", False, "ones", kernel_regularizer=prior)
        net, y = sequential((3,), dense), np.tile(t, (25, labels))
        net.compile(keras.optimizers.Adam(0.05), "bce", steps_per_execution=25, **options)
        callbacks = [EvidenceTuning(x, y[:40], every=1)]
        net.fit(np.tile(x, (25, 1)), y, 40, 12, 0, callbacks, shuffle=False)
        return array(dense.kernel)

    assert_close(kernel(4, loss_weights=loss_weights), np.tile(kernel(1), 4), 0.03)


@pytest.mark.parametrize("order", [1, -1])
def test_tuning_restores_noise_precision_with_best_weights(order):
    x, net = normal(32, 3), mlp(kernel_regularizer=GaussianPrior(num_examples=32))
    t = x @ normal(3, 2, seed=1)
    net.compile(keras.optimizers.Adam(0.05), GaussianLikelihood())
    stopping = keras.callbacks.EarlyStopping(
        patience=4, restore_best_weights=True, start_from_epoch=3
    )
    callbacks, held_out = [stopping, EvidenceTuning(x, t, every=2)][::order], (x, t + 0.7)
    history = net.fit(x, t, 8, 30, 0, callbacks, validation_data=held_out).history
    assert stopping.stopped_epoch > stopping.best_epoch
    best = history["val_loss"][stopping.best_epoch]
    assert net.evaluate(*held_out, verbose=0) == pytest.approx(best, 1e-5)


def test_tuning_ranks_noise_and_zero_inputs_last():
    x = normal(100, 5) * [1, 1, 1, 1, 0]
    t = np.sin(x[:, 0]) + 0.5 * x[:, 1] + 0.1 * normal(100, seed=1)
    inputs, rest = GaussianPrior(np.ones(5), num_examples=100), GaussianPrior(num_examples=100)
    fit_with_tuning(
        sequential(
            (5,),
            layers.Dense(6, "tanh", kernel_regularizer=inputs),
            layers.Dense(1, kernel_regularizer=rest),
        ),
        x,
        t,
        rounds=20,
    )
    assert inputs.precision[2:].min() > 100 * inputs.precision[:2].max()


def test_evidence_selects_true_degree_and_variance_grows_off_data():
    x = np.linspace(-1, 1, 40, dtype="float32")[:, None]
    t = (1 - x + 2 * x**3)[:, 0] + 0.1 * normal(40)

    def compute_features(x, degree):
        return np.polynomial.legendre.legvander(x[:, 0], degree)

    posteriors = {}
    for degree in (1, 3, 9):
        net = sequential(
            (degree + 1,),
            layers.Dense(1, use_bias=False, kernel_regularizer=GaussianPrior(num_examples=40)),
        )
        fit_with_tuning(net, compute_features(x, degree), t, rate=0.1, rounds=6)
        posteriors[degree] = kbr.Posterior(net, compute_features(x, degree), t)
    assert max(posteriors, key=lambda degree: posteriors[degree].log_evidence) == 3
    near, far = posteriors[3].predict(compute_features(np.array([[0.0], [2.0]]), 3)).variance[:, 0]
    assert near == pytest.approx(0.1**2, rel=0.5)
    assert far > 10 * near


def test_tuning_resumes_from_backup_without_retracing(tmp_path):
    x, t, traces = normal(16, 3), normal(16, 2, seed=1), []

    class TraceCounter(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            traces.append(training)
            return x

    def run(directory, interrupt_epoch=None):
        priors = iter([MixtureOfGaussiansPrior(3, num_examples=16), GaussianPrior(num_examples=16)])
        net = sequential((3,), TraceCounter(), kbr.with_prior(mlp(), lambda layer: next(priors)))
        net.compile(keras.optimizers.Adam(0.05), GaussianLikelihood())

        def interrupt_training(epoch, logs):
            if epoch == interrupt_epoch:
                raise KeyboardInterrupt

        callbacks = [
            EvidenceTuning(x, t, every=1),
            keras.callbacks.BackupAndRestore(tmp_path / directory),
        ]
        net.fit(
            x,
            t,
            epochs=4,
            shuffle=False,
            verbose=0,
            callbacks=[*callbacks, keras.callbacks.LambdaCallback(interrupt_training)],
        )
        return net

    whole = run("whole")
    # TensorFlow traces twice for a step that makes variables, and PyTorch calls at every step.
    assert sum(traces) == {"tensorflow": 2, "jax": 1, "torch": 4}[keras.config.backend()]
    with pytest.raises(KeyboardInterrupt):
        run("cut", interrupt_epoch=2)
    resumed = run("cut")
    assert_same_weights(resumed, whole, 1e-4)
    assert resumed.loss.precision == pytest.approx(whole.loss.precision, 1e-3)


@pytest.mark.parametrize(
    ("examples", "loss", "message"),
    [
        (None, GaussianLikelihood(), "no `GaussianPrior`"),
        (8, "mse", "GaussianLikelihood"),
        (9, GaussianLikelihood(), "num_examples=9"),
    ],
)
def test_tuning_rejects_untunable_model(examples, loss, message):
    net = mlp(kernel_regularizer=examples and GaussianPrior(num_examples=examples))
    net.compile("adam", loss)
    x, t = normal(8, 3), normal(8, 2)
    with pytest.raises(ValueError, match=message):
        net.fit(x, t, callbacks=[EvidenceTuning(x, t)], verbose=0)


@pytest.mark.parametrize("t", [CURVE + 30, 30 * CURVE], ids=["shifted", "scaled"])
def test_tuning_learns_unscaled_targets(t):
    plain = sequential((4,), layers.Dense(32, "tanh"), layers.Dense(1))
    net, errors = kbr.with_prior(plain, GaussianPrior(num_examples=300)), []
    tuning = [EvidenceTuning(TABLE[:300], t[:300], every=1)]
    for model, loss, callbacks in ((plain, "mse", []), (net, GaussianLikelihood(), tuning)):
        model.compile(keras.optimizers.Adam(0.003), loss, steps_per_execution=60)
        fit_repeated(model, TABLE[:300], t[:300], 10, 8, callbacks=callbacks, batch_size=50)
        errors.append(np.sqrt(np.mean(np.square(array(model(TABLE[300:])) - t[300:]))))
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("stop_after", [3, 11])
def test_tuning_updates_despite_early_stop(stop_after):
    net = mlp(4, 1, kernel_regularizer=(prior := GaussianPrior(num_examples=32)))
    net.compile("adam", GaussianLikelihood())
    stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=stop_after)
    net.fit(
        TABLE[:32],
        CURVE[:32],
        epochs=10_000,
        verbose=0,
        callbacks=[EvidenceTuning(TABLE[:32], CURVE[:32]), stop],
    )
    assert 1 not in (prior.precision, net.loss.precision)


def test_tuning_reads_class_weight_and_requires_sample_weight():
    x, y = TABLE[:32], CURVE[:32, 0] > 0.8
    weights = np.where(y, 9.0, 1.0)

    def run(callback_weights=None, **options):
        net = mlp(4, 1, "sigmoid", kernel_regularizer=GaussianPrior(num_examples=32))
        net.compile("adam", "bce")
        callbacks = [EvidenceTuning(x, y, sample_weight=callback_weights)]
        return net.fit(x, 1.0 * y, callbacks=callbacks, verbose=0, **options).history[
            "log_evidence"
        ]

    expected = run(weights, sample_weight=weights)
    assert run(class_weight={"0": 1.0, "1": 9.0}) == pytest.approx(expected)
    with pytest.raises(ValueError, match="`sample_weight`"):
        run(sample_weight=weights)


def test_tuning_of_centered_prior_matches_bayesian_ridge(tmp_path):
    pretrained = sequential((4,), layers.Dense(1, use_bias=False))
    start, prior = array(pretrained.layers[0].kernel), GaussianPrior(num_examples=40)
    x = TABLE[:40].astype(float)
    t = x @ (start + 0.2 * normal(4, 1)) + 0.3 * normal(40, 1, seed=3)
    net = kbr.with_prior(pretrained, prior, centered=True)
    net.compile(keras.optimizers.Adam(0.02), GaussianLikelihood(), steps_per_execution=30)
    fit_repeated(
        net, x, t, 30, 8, batch_size=40, shuffle=False, callbacks=[EvidenceTuning(x, t, every=1)]
    )
    reference = (
        pytest.importorskip("sklearn.linear_model")
        .BayesianRidge(fit_intercept=False)
        .fit(x, (t - x @ start)[:, 0])
    )
    assert prior.precision == pytest.approx(reference.lambda_, 0.03)
    assert_close(array(net.trainable_weights[0]) - start, reference.coef_[:, None], 0.02)
    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    expected = kbr.negative_log_posterior(net, x, t)
    assert kbr.negative_log_posterior(loaded, x, t) == pytest.approx(expected, 1e-5)
    by_array = kbr.with_prior(net, GaussianPrior(prior.precision, num_examples=40, mean=start))
    by_array.compile(loss=net.loss)
    assert kbr.Posterior(by_array, x, t).log_evidence == pytest.approx(
        kbr.Posterior(loaded, x, t).log_evidence, 1e-5
    )


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_tuning_rejects_exactly_the_examples_that_fit_holds_out(is_wrapped):
    x, t = normal(40, 3), normal(40, 2)

    def fit(num_examples, **options):
        net = mlp(kernel_regularizer=GaussianPrior(num_examples=num_examples))
        model = (
            kbr.TangentPropModel(net, kbr.layers.Noise(0.1), augment=True) if is_wrapped else net
        )
        model.compile("adam", GaussianLikelihood(), run_eagerly=True)
        callbacks = [EvidenceTuning(x[:num_examples], t[:num_examples])]
        return model.fit(x, t, 10, verbose=0, callbacks=callbacks, **options).history

    with pytest.raises(ValueError, match="trains on 30 examples, and EvidenceTuning has 40"):
        fit(40, validation_split=0.25, steps_per_epoch=1)
    assert "log_evidence" in fit(30, validation_split=0.25)
    assert "log_evidence" in fit(40, validation_data=(x[:20], t[:20]), steps_per_epoch=2)


def test_tuning_of_large_network_estimates_diagonal_from_sample(monkeypatch):
    x, labels, precisions = normal(2000, 3, 2), np.arange(2000) % 3, []
    monkeypatch.setattr("keras_bayesreg.callbacks.evidence_tuning.MAX_AUTO_WEIGHTS", 0)
    for curvature in (None, "diagonal"):
        keras.utils.set_random_seed(0)
        stack = layers.Conv1D(4, 2, activation="tanh"), layers.Flatten(), layers.Dense(3, "softmax")
        prior = GaussianPrior(30.0, num_examples=2000)
        net = kbr.with_prior(sequential((3, 2), *stack), prior)
        net.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", run_eagerly=True)
        net.fit(
            x, labels, 2000, verbose=0, callbacks=[EvidenceTuning(x, labels, curvature=curvature)]
        )
        precisions.append(prior.precision)
    assert precisions[0] == pytest.approx(precisions[1], 0.1)
    assert precisions[0] != 30
