"""Estimating a classifier's temperature from its training data."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from keras_bayesreg.posterior.predictive import PredictionRows


@dataclasses.dataclass(frozen=True)
class TemperatureConfig:
    """Empirical constants of the temperature.

    They were tuned on held-out training rows of Banking77 and EuroSAT embeddings, MNIST, and
    scikit-learn's digits and breast cancer data, with 2 to 600 labels a class.

    Attributes:
        max_temperature: The bound on the temperature, and on its inverse.
        num_folds: The folds of the cross-validation.
        min_held_out: Folds are run until this many rows have been held out.
        num_iterations: The L-BFGS iterations of each fold.
        tolerance: The held-out NLL, in nats over all examples, that is given up to stay nearer 1.
        nll_floor_range: The bounds on 1/√N, the training NLL down to which a network with trained
            features is believed. A lower one is taken for memorization.
        nll_margin: What is added to the training NLL of such a network in any case.
    """

    max_temperature: float = 16.0
    num_folds: int = 5
    min_held_out: int = 1000
    num_iterations: int = 30
    tolerance: float = 1.0
    nll_floor_range: tuple[float, float] = (0.01, 0.03)
    nll_margin: float = 0.003


_CONFIG = TemperatureConfig()


def estimate_probe_temperature(rows: PredictionRows, is_categorical: bool) -> float:
    """Return the temperature of a model that is linear in `rows.features`."""
    z, indices = _cross_validate(rows, is_categorical)
    if not len(indices):
        return 1.0
    compute_nll = _make_nll_of_log_temperature(
        z, rows.t[indices], rows.weights[indices], is_categorical
    )
    best = _minimize_nll(compute_nll)
    tolerance = _CONFIG.tolerance / len(np.unique(rows.example_indices))
    log_temperature = _find_last_within(compute_nll, best, 0.0, compute_nll(best) + tolerance)
    # New data never calls for more confidence than the training data does.
    training_nll = _make_nll_of_log_temperature(rows.z, rows.t, rows.weights, is_categorical)
    return math.exp(max(log_temperature, _minimize_nll(training_nll)))


def estimate_network_temperature(
    rows: PredictionRows, is_categorical: bool, num_examples: float
) -> float:
    """Return the temperature, at least 1, of a network whose features have seen the labels."""
    compute_nll = _make_nll_of_log_temperature(rows.z, rows.t, rows.weights, is_categorical)
    best = max(_minimize_nll(compute_nll), 0.0)
    floor = np.clip(num_examples**-0.5, *_CONFIG.nll_floor_range)
    max_nll = max(compute_nll(best) + _CONFIG.nll_margin, floor)
    return math.exp(
        _find_last_within(compute_nll, best, math.log(_CONFIG.max_temperature), max_nll)
    )


def _cross_validate(rows: PredictionRows, is_categorical: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return held-out logits of logistic regressions like the model, and the rows they are for."""
    z, t, weights = rows.z.astype("float64"), rows.t, rows.weights / rows.weights.mean()
    features = (rows.features - rows.features.mean(axis=0)).astype("float64")
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    is_spanned = eigenvalues > 1e-6 * eigenvalues.max()
    eigenvalues, features = eigenvalues[is_spanned], features @ eigenvectors[:, is_spanned]

    # The ridge is the one at which the gradient along the model's own kernel vanishes.
    p = _compute_nll_terms(z, t, is_categorical)[1]
    z = z - z.mean(axis=1, keepdims=True) if is_categorical else z
    kernel = features.T @ z / eigenvalues[:, None]
    gradient = np.sum(weights * (t - p) * (z - z.mean(axis=0)))
    ridge = max(gradient / (np.square(kernel).sum() or 1), 1e-9)
    ridges = np.append(np.full(len(kernel), ridge), 0)[:, None]
    curvatures = max(np.mean(p * (1 - p)), 1e-7) * np.append(eigenvalues, len(z))[:, None] + ridges
    # With this preconditioning, a few iterations are enough.
    features = (np.column_stack([features, np.ones(len(z))]) / np.sqrt(curvatures.T)).astype(
        "float32"
    )

    labels = t.argmax(axis=1) if is_categorical else (t[:, 0] > 0.5).astype(int)
    _, first_rows, examples = np.unique(
        rows.example_indices, return_index=True, return_inverse=True
    )
    num_folds = min(_CONFIG.num_folds, int(np.bincount(labels[first_rows]).max()))
    folds = (np.argsort(np.argsort(labels[first_rows], kind="stable")) % num_folds)[examples]
    logits, indices = [z[:0]], [np.arange(0)]
    for fold in range(min(num_folds, math.ceil(_CONFIG.min_held_out * num_folds / len(z)))):
        train = folds != fold
        if len(held_out := np.flatnonzero(~train & np.isin(labels, labels[train]))):
            data = features[train], t[train], weights[train]
            logits.append(
                features[held_out] @ _fit_logistic(*data, ridges / curvatures, is_categorical)
            )
            indices.append(held_out)
    return np.concatenate(logits), np.concatenate(indices)


def _fit_logistic(
    features: np.ndarray,
    t: np.ndarray,
    weights: np.ndarray,
    ridges: np.ndarray,
    is_categorical: bool,
) -> np.ndarray:
    shape = features.shape[1], t.shape[1]

    def compute_loss_and_gradient(vector: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = vector.reshape(shape)
        terms, p = _compute_nll_terms(features @ kernel.astype("float32"), t, is_categorical)
        loss = np.sum(weights * terms, dtype="float64") + np.sum(ridges * kernel**2) / 2
        return loss, (features.T @ (weights * (p - t)) + ridges * kernel).ravel()

    options = {"maxiter": _CONFIG.num_iterations, "ftol": 1e-4, "gtol": 0}
    start = np.zeros(math.prod(shape))
    result = optimize.minimize(
        compute_loss_and_gradient, start, (), "L-BFGS-B", True, options=options
    )
    return result.x.reshape(shape)


def _compute_nll_terms(z: np.ndarray, t: np.ndarray, is_categorical: bool) -> tuple:
    """Return each entry's cross-entropy term, and its probability."""
    if not is_categorical:
        return np.logaddexp(0, z) - t * z, special.expit(np.maximum(z, -30))
    z = z - z.max(axis=1, keepdims=True)
    odds = np.exp(np.maximum(z, -30))  # Subnormal numbers would slow the matrix products.
    total = odds.sum(axis=1, keepdims=True)
    return t * (np.log(total) - z), odds / total


def _make_nll_of_log_temperature(
    z: np.ndarray, t: np.ndarray, weights: np.ndarray, is_categorical: bool
) -> Callable[[float], float]:
    """Return the mean NLL of a label, as a function of the logarithm of the temperature."""
    z, total_weight = z.astype("float64"), weights.sum() / (t.shape[1] if is_categorical else 1)
    return lambda log_temperature: float(
        np.sum(weights * _compute_nll_terms(z / math.exp(log_temperature), t, is_categorical)[0])
        / total_weight
    )


def _minimize_nll(compute_nll: Callable[[float], float]) -> float:
    limit, options = math.log(_CONFIG.max_temperature), {"xatol": 0.01}
    # The slope breaks the tie between temperatures at which separable data has an NLL of zero.
    return optimize.minimize_scalar(
        lambda u: compute_nll(u) + 1e-9 * u, bounds=(-limit, limit), options=options
    ).x


def _find_last_within(
    fn: Callable[[float], float], start: float, end: float, limit: float
) -> float:
    """Return the point nearest `end`, on the way from `start`, at which `fn` is at most `limit`."""
    return (
        end
        if fn(end) <= limit
        else optimize.brentq(lambda u: fn(u) - limit, start, end, xtol=0.005)
    )
