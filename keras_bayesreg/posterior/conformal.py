"""Prediction intervals and sets: split conformal, or from the predictive density.

With several targets in an example, the guarantee is on their mean coverage, and only the examples
need be exchangeable (conformal risk control; Angelopoulos et al., 2024).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import special

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like
from keras_bayesreg._utils.validation import validate_finite
from keras_bayesreg.losses.discrete import Categorical
from keras_bayesreg.posterior.predictive import Calibration, OutputPredictor, PredictionRows

_MAX_STORED_SCORES = 4096  # More are thinned, which rounds a threshold up.


class ConformalScores(NamedTuple):
    """The distribution of one output's nonconformity scores on the validation data.

    A regressor has a column of |t − mean| / stddev for each channel. A classifier has one column of
    −p(true label).

    Attributes:
        calibration: What the scores were computed under. It must not depend on their labels.
        scores: In ascending order, with shape (K, columns).
        cumulative: The fraction of the targets up to each score, with examples weighted equally.
        num_examples: For each column, the number of examples that have a target in it.
    """

    calibration: Calibration
    scores: np.ndarray
    cumulative: np.ndarray
    num_examples: np.ndarray

    def compute_threshold(self, confidence_level: float) -> np.ndarray:
        """Return each column's ⌈(n + 1) · level⌉-th score of n."""
        min_examples = math.ceil(confidence_level / (1 - confidence_level) - 1e-9)
        if self.num_examples.min() < min_examples:
            raise ValueError(
                f"confidence_level={confidence_level} needs at least {min_examples} examples in "
                f"`validation_data` (for a sigmoid, with a positive label). Received: "
                f"{self.num_examples.min()}"
            )
        fraction = confidence_level * (1 + 1 / self.num_examples) - 1e-9
        indices = np.minimum(np.sum(self.cumulative < fraction, axis=0), len(self.scores) - 1)
        return self.scores[indices, np.arange(len(indices))]


def compute_conformal_scores(predictor: OutputPredictor, rows: PredictionRows) -> ConformalScores:
    """Score the validation `rows` of one output."""
    mean, model_variance, noise = rows.compute_moments(predictor)
    is_counted, examples = rows.weights > 0, rows.example_indices
    if predictor.family.is_classifier:
        is_exclusive = isinstance(predictor.family, Categorical)
        is_true = (
            np.arange(mean.shape[1]) == rows.t.argmax(1)[:, None] if is_exclusive else rows.t > 0.5
        )
        row_indices, labels = np.nonzero(is_true & is_counted)
        scores, examples = -mean[row_indices, labels][:, None], examples[row_indices]
        is_counted = np.ones(scores.shape, bool)
    else:
        variance = model_variance + noise / get_precision_weights(predictor, rows)
        scores = np.abs(rows.t - mean) / np.sqrt(variance)

    counts = np.zeros((examples.max(initial=0) + 1, scores.shape[1]))
    np.add.at(counts, examples, is_counted)
    num_examples = np.count_nonzero(counts, axis=0)
    weights = is_counted / np.maximum(counts[examples] * num_examples, 1)
    order = np.argsort(np.where(is_counted, scores, -np.inf), axis=0)
    kept = np.arange(len(scores))[:: -math.ceil(len(scores) / _MAX_STORED_SCORES) or -1][::-1]
    cumulative = np.cumsum(np.take_along_axis(weights, order, 0), axis=0)[kept]
    scores = np.take_along_axis(scores, order, 0)[kept]
    return ConformalScores(predictor.calibration, scores, cumulative, num_examples)


def get_precision_weights(predictor: OutputPredictor, rows: PredictionRows) -> np.ndarray | float:
    """Return the factor on each target's noise precision. Only Gaussian weights are precisions."""
    if predictor.family.precision is None:
        return 1.0
    return np.where(rows.weights > 0, rows.weights, 1)


def make_region_function(
    predictor: OutputPredictor, scores: ConformalScores | None, confidence_level: Any
) -> Callable[[Tensor, Tensor], dict[str, Tensor]]:
    """Return a function from z and its variance to `lower` and `upper`, or `prediction_set`."""
    if not 0 < (level := float(validate_finite("confidence_level", confidence_level))) < 1:
        raise ValueError(
            "`confidence_level` must lie strictly between 0 and 1. "
            f"Received: confidence_level={confidence_level!r}"
        )
    family = predictor.family
    if scores is not None:
        predictor, threshold = (
            predictor._replace(calibration=scores.calibration),
            scores.compute_threshold(level),
        )
    else:
        threshold = np.asarray(
            level - 1 if family.is_classifier else special.ndtri((1 + level) / 2)
        )

    def compute_interval(z: Tensor, variance: Tensor) -> dict[str, Tensor]:
        mean, model_variance, noise = predictor.compute_moments(z, variance)
        half_width = cast_like(threshold, mean) * ops.sqrt(model_variance + noise)
        lower, upper = mean - half_width, mean + half_width
        if math.isfinite(family.min_target):
            lower = ops.maximum(lower, family.min_target)
        if scores is None:
            upper += family.compute_upper_correction(mean, noise, float(threshold))
        return {"lower": lower, "upper": upper}

    def compute_set(z: Tensor, variance: Tensor) -> dict[str, Tensor]:
        p = predictor.compute_moments(z, variance)[0]
        if scores is None and isinstance(family, Categorical):
            return {"prediction_set": _select_most_probable(p, level)}
        return {"prediction_set": p >= cast_like(-threshold, p)}

    return compute_set if family.is_classifier else compute_interval


def _select_most_probable(p: Tensor, level: float) -> Tensor:
    """Return the smallest set of classes whose probabilities sum to at least `level`."""
    descending = ops.top_k(p, p.shape[-1])[0]
    is_needed = ops.cumsum(descending, axis=-1) - descending < level
    return p >= ops.min(ops.where(is_needed, descending, 1.0), axis=-1, keepdims=True)
