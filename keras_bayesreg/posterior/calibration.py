"""Choosing each output's `Calibration`, on validation data or else by cross-validation."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._types import Batch
from keras_bayesreg.losses.discrete import Categorical
from keras_bayesreg.posterior import conformal, evidence, temperature
from keras_bayesreg.posterior.cross_validation import CrossValidator, split_fold
from keras_bayesreg.posterior.held_out import fit_calibration
from keras_bayesreg.posterior.jacobians import count_weights, get_trainable_weights
from keras_bayesreg.posterior.laplace import Laplace
from keras_bayesreg.posterior.outputs import OutputLikelihood
from keras_bayesreg.posterior.predictive import (
    Calibration,
    OutputPredictor,
    PredictionRows,
    collect_rows,
)


@dataclasses.dataclass(frozen=True)
class CalibrationConfig:
    """Empirical constants, tuned on the data of `RetrainingConfig` and `TemperatureConfig`.

    Attributes:
        max_examples: The most training examples that are cross-validated.
        max_bytes: The most memory that those take.
        network_sample_size: The examples that set the temperature of a network with trained
            features.
        max_positions: The most steps or pixels that are kept of each example.
        min_examples_per_weight: From this ratio, a regressor cannot overfit by more than 11%, which
            γ accounts for.
        max_model_fraction: The largest fraction of a regressor's error that is attributed to the
            weights. The data cannot separate that from the noise.
        error_margin: Raises a test error from n held-out targets by the factor 1 + margin / √n. A
            small sample more often misses the largest errors than it overstates them.
        max_kappa: A classifier's variance moderates a typical input's logits by at least this
            factor. The temperature makes up for it.
        variance_exponent: The power of a temperature above 1 that the variance takes over.
    """

    max_examples: int = 32_768
    max_bytes: int = 2**28
    network_sample_size: int = 500
    max_positions: int = 1024
    min_examples_per_weight: float = 20.0
    max_model_fraction: float = 0.5
    error_margin: float = 2.5
    max_kappa: float = 0.9
    variance_exponent: float = 0.5


_CONFIG = CalibrationConfig()


def calibrate_outputs(
    laplace: Laplace, batches: adapters.BatchReader, validation: adapters.BatchReader | None
) -> tuple[list[Calibration], list[conformal.ConformalScores] | None]:
    """Return each output's calibration, and its conformal scores if there is `validation` data."""
    calibrations = dict.fromkeys(range(len(laplace.likelihood.outputs)), Calibration())
    calibrations |= _calibrate_classifiers(laplace, batches)
    if validation is None:
        return list((calibrations | _calibrate_regressors(laplace, batches)).values()), None
    predictors = make_predictors(laplace, calibrations.values())
    rows = collect_rows(laplace, validation, _CONFIG.max_positions)
    if not all(len(output_rows.z) for output_rows in rows):
        raise ValueError(
            "`validation_data` must hold a target with a positive weight for each output."
        )
    scores = list(map(conformal.compute_conformal_scores, predictors, rows))
    return list(map(fit_calibration, predictors, rows)), scores


def make_predictors(laplace: Laplace, calibrations: Iterable[Calibration]) -> list[OutputPredictor]:
    """Return a predictor for each output, at the present noise precisions."""
    families = (output.family for output in laplace.likelihood)
    return list(map(OutputPredictor, families, laplace.precisions.noise, calibrations))


def _calibrate_classifiers(
    laplace: Laplace, batches: adapters.BatchReader
) -> dict[int, Calibration]:
    outputs = {i: o for i, o in enumerate(laplace.likelihood) if o.family.is_classifier}
    if not outputs:
        return {}
    is_linear = _is_linear(laplace)
    chunks = _sample_chunks(
        batches, _CONFIG.max_examples if is_linear else _CONFIG.network_sample_size
    )
    num_sampled = sum(map(arrays.count_examples, chunks))
    rows = collect_rows(laplace, chunks, math.ceil(_CONFIG.max_examples / num_sampled), is_linear)
    new_rows = _collect_held_out_rows(laplace, chunks) if is_linear and num_sampled > 1 else rows
    calibrations = {}
    for index, output in outputs.items():
        if not len(rows[index].z):
            continue
        arguments = rows[index], isinstance(output.family, Categorical)
        if is_linear:
            value = temperature.estimate_probe_temperature(*arguments)
        else:
            value = temperature.estimate_network_temperature(*arguments, batches.num_examples)
        typical_rows = new_rows[index] if len(new_rows[index].z) else rows[index]
        calibrations[index] = _split_temperature(output, value, typical_rows)
    return calibrations


def _split_temperature(output: OutputLikelihood, value: float, rows: PredictionRows) -> Calibration:
    """Divide a temperature between a constant and the variance, which grows away from the data."""
    predictor = OutputPredictor(output.family, np.ones(1), Calibration(0.0, temperature=value))
    p = rows.compute_moments(predictor)[0]
    log_variances, relevance = np.log(rows.variance + 1e-30), p * (1 - p) + 1e-30
    typical_variance = math.pi / 8 * math.exp(np.average(log_variances, weights=relevance))
    kappa = min(_CONFIG.max_kappa, value**-_CONFIG.variance_exponent)
    scale = min((kappa**-2 - 1) / typical_variance, 1.0)
    return Calibration(scale, temperature=value / math.sqrt(1 + scale * typical_variance))


def _calibrate_regressors(
    laplace: Laplace, batches: adapters.BatchReader
) -> dict[int, Calibration]:
    outputs = {i: o for i, o in enumerate(laplace.likelihood) if not o.family.is_classifier}
    needs_retraining = _can_overfit(laplace, batches.num_examples)
    if not any(
        _has_open_noise(o) and (needs_retraining or not o.has_noise_precision)
        for o in outputs.values()
    ):
        return {}
    chunks = _sample_chunks(batches, _CONFIG.max_examples)
    validator = CrossValidator(laplace, chunks)
    training_error = validator.training_errors.pearson
    if needs_retraining:
        test_error, num_targets = validator.estimate_test_error()
        test_error = test_error * (1 + _CONFIG.error_margin / math.sqrt(max(num_targets, 1)))
        rows = _collect_held_out_rows(laplace, chunks)
    else:
        gamma = sum(map(np.sum, laplace.compute_gammas()))
        test_error = training_error / max(1 - gamma / laplace.num_targets, 0.1)

    calibrations, start = {}, 0
    predictors = make_predictors(laplace, [Calibration()] * len(laplace.likelihood.outputs))
    for index, output in outputs.items():
        channels = slice(start, start := start + validator.channel_counts[index])
        errors = (
            predictors[index].noise_precision * e[channels] for e in (training_error, test_error)
        )
        if needs_retraining and _has_open_noise(output):
            calibrations[index] = _split_error(predictors[index], rows[index], *errors)
        elif not output.has_noise_precision:
            calibrations[index] = _shrink_dispersion(
                test_error[channels], laplace.num_targets / len(test_error)
            )
    return calibrations


def _split_error(
    predictor: OutputPredictor,
    rows: PredictionRows,
    training_error: np.ndarray,
    test_error: np.ndarray,
) -> Calibration:
    """Divide each channel's test error, in units of the noise variance, into noise and model."""
    _, model_variance, noise = rows.compute_moments(predictor)
    relative_variance = np.mean(model_variance / np.maximum(noise, 1e-30), axis=0) + 1e-30
    # In a linear model, the noise is the geometric mean of the training and test errors.
    model_fraction = np.minimum(
        1 - np.sqrt(training_error / test_error), _CONFIG.max_model_fraction
    )
    scale = float(np.min(model_fraction * test_error / relative_variance))
    return Calibration(scale, test_error - scale * relative_variance)


def _shrink_dispersion(dispersion: np.ndarray, num_targets: float) -> Calibration:
    """Shrink Pearson's dispersion to 1 where it is within three standard errors of that."""
    excess, squared_error = dispersion - 1, 3**2 * 2 / num_targets
    dispersion = 1 + excess * np.maximum(1 - squared_error / np.maximum(excess**2, 1e-30), 0)
    return Calibration(float(np.mean(dispersion)), dispersion)


def _has_open_noise(output: OutputLikelihood) -> bool:
    """Return whether the size of the noise is neither stated by the loss nor tuned into it."""
    is_untuned = output.compiled.estimated and np.all(output.get_compiled_precision() == 1)
    return bool(is_untuned or not output.has_noise_precision)


def _is_linear(laplace: Laplace) -> bool:
    """Return whether z is linear in all trainable weights, so that the posterior is their own."""
    linearization = laplace.linearization
    num_trainable = len(get_trainable_weights(linearization.model))
    return linearization.is_direct and len(linearization.weights) == num_trainable


def _can_overfit(laplace: Laplace, num_examples: int) -> bool:
    """Return whether the training error can be further below the test error than γ accounts for."""
    num_weights = count_weights(get_trainable_weights(laplace.linearization.model))
    if _is_linear(laplace) or num_examples >= _CONFIG.min_examples_per_weight * num_weights:
        return False
    for output, statistics in zip(laplace.likelihood, laplace.statistics, strict=True):
        if not output.has_noise_precision and not output.family.is_classifier:
            return True
        # A model that is no better than a constant has fitted nothing, and so no noise.
        if output.has_noise_precision and np.any(
            evidence.compute_unexplained_fraction(statistics) < 1
        ):
            return True
    return False


def _collect_held_out_rows(laplace: Laplace, chunks: list[Batch]) -> list[PredictionRows]:
    """Return rows whose variance is that of new inputs, since the curvature omits them."""
    train, held_out = split_fold(chunks, 0)
    num_held_out = sum(map(arrays.count_examples, held_out))
    return collect_rows(
        laplace.fit_copy(train), held_out, math.ceil(_CONFIG.max_examples / num_held_out)
    )


def _sample_chunks(batches: adapters.BatchReader, max_examples: int) -> list[Batch]:
    """Return a uniform sample of the examples with a positive weight, in memory."""
    rng, chunks = np.random.default_rng(0), []
    num_weighted = batches.num_examples
    if batches.peek_chunk()[2] is not None:
        num_weighted = sum(int(np.sum(arrays.compute_example_weights(b) > 0)) for b in batches)
    for batch in batches:
        example_bytes = arrays.count_bytes(batch) / arrays.count_examples(batch)
        size = min(max_examples, _CONFIG.max_bytes / example_bytes)
        indices = np.flatnonzero(arrays.compute_example_weights(batch))
        indices = indices[rng.random(len(indices)) < size / num_weighted]
        if len(indices):
            chunks.append(arrays.slice_examples(batch, indices))
    return arrays.concatenate_by_shape(chunks)
