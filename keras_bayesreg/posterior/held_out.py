"""Fitting a `Calibration` to validation data, by maximum likelihood.

The logarithm of each factor has a unit Gaussian prior around its starting value, which matters only
where the data is scarce or separable.
"""

import math

import numpy as np
from scipy import optimize

from keras_bayesreg.losses.discrete import Categorical
from keras_bayesreg.posterior.conformal import get_precision_weights
from keras_bayesreg.posterior.predictive import Calibration, OutputPredictor, PredictionRows


def fit_calibration(predictor: OutputPredictor, rows: PredictionRows) -> Calibration:
    """Return the calibration of one output that best predicts the validation `rows`."""
    fit = _fit_classifier if predictor.family.is_classifier else _fit_regressor
    return fit(predictor, rows, num_examples=len(np.unique(rows.example_indices)))


def _fit_classifier(
    predictor: OutputPredictor, rows: PredictionRows, num_examples: int
) -> Calibration:
    start = np.log([predictor.calibration.variance_scale, predictor.calibration.temperature])

    def make_calibration(logs: np.ndarray) -> Calibration:
        return Calibration(math.exp(logs[0]), temperature=math.exp(logs[1]))

    def compute_objective(logs: np.ndarray) -> float:
        p = rows.compute_moments(predictor._replace(calibration=make_calibration(logs)))[0]
        log_likelihoods = rows.t * np.log(p + 1e-30)
        if not isinstance(predictor.family, Categorical):
            log_likelihoods += (1 - rows.t) * np.log(1 - p + 1e-7)
        nll = -np.sum(rows.weights * log_likelihoods) / rows.weights.mean(axis=1).sum()
        return nll + np.sum(np.square(logs - start)) / (2 * num_examples)

    options = {"initial_simplex": start + np.eye(3, 2), "xatol": 0.03, "fatol": 1e-4}
    return make_calibration(
        optimize.minimize(compute_objective, start, (), "Nelder-Mead", options=options).x
    )


def _fit_regressor(
    predictor: OutputPredictor, rows: PredictionRows, num_examples: int
) -> Calibration:
    mean, model_variance, noise = rows.compute_moments(predictor)
    noise = np.maximum(noise / get_precision_weights(predictor, rows), 1e-30)
    # From here on, variances are in units of the noise, and weights sum to 1 in each channel.
    squared_errors, model_variance = np.square(rows.t - mean) / noise, model_variance / noise
    weights = (rows.weights > 0) / np.maximum(np.sum(rows.weights > 0, axis=0), 1)
    errors = np.maximum(np.sum(weights * squared_errors, axis=0), 1e-12)
    variances = np.maximum(np.sum(weights * model_variance, axis=0), 1e-30)
    # The start scales the textbook variance to the error, of which the model gets half at most.
    variance_scale = np.min(errors / np.maximum(1 + variances, 2 * variances))
    start = np.log(np.append(variance_scale, errors - variance_scale * variances))

    def compute_objective_and_gradient(logs: np.ndarray) -> tuple[float, np.ndarray]:
        model_part, noise_part, offset = (
            np.exp(logs[0]) * model_variance,
            np.exp(logs[1:]),
            logs - start,
        )
        total = model_part + noise_part
        objective = np.sum(weights * (np.log(total) + squared_errors / total))
        derivative = weights * (1 - squared_errors / total) / total
        gradient = np.append(np.sum(derivative * model_part), derivative.sum(axis=0) * noise_part)
        return objective + offset @ offset / num_examples, gradient + 2 * offset / num_examples

    scales = np.exp(
        optimize.minimize(compute_objective_and_gradient, start, (), "L-BFGS-B", True).x
    )
    return Calibration(float(scales[0]), scales[1:])
