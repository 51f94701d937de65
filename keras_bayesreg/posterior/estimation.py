"""Measuring what the evidence updates need from a `Laplace`, and applying them."""

import math

import keras
import numpy as np

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._model import traversal
from keras_bayesreg._types import Batch
from keras_bayesreg.posterior import evidence
from keras_bayesreg.posterior.laplace import Laplace, Precisions

_LEVERAGE_SAMPLE_SIZE = 500  # Enough examples to divide γ between the outputs.
_DIFFERENCE_STEP = 1e-3


def validate_priors(laplace: Laplace, batches: adapters.BatchReader) -> None:
    """Raise for a regularizer whose α in training cannot be known from this data."""
    for prior in traversal.find_priors(laplace.linearization.model):
        is_used = any(group.prior is prior for group in laplace.groups)
        if is_used and prior.num_examples != batches.num_examples:
            raise ValueError(
                f"Prior '{prior.name}' has num_examples={prior.num_examples}, but the data has "
                f"{batches.num_examples} examples. Give both the whole training set, without any "
                "part that `validation_split` holds out."
            )
    if not any(group.l2 for group in laplace.groups):
        return
    is_weighted = batches.peek_chunk()[2] is not None
    for loss in keras.tree.flatten(laplace.likelihood.loss_config.loss):
        reduction = getattr(loss, "reduction", "sum_over_batch_size")
        if reduction in ("sum", "none", None) or (is_weighted and "weight" in reduction):
            raise ValueError(
                f"With reduction={reduction!r}, the strength of `L2` depends on the batch size or "
                "weights. Leave the loss's `reduction` at its default."
            )


def maximize_evidence(laplace: Laplace, batches: adapters.BatchReader) -> None:
    """Fit `laplace`, and iterate the updates of the precisions that no prior or loss states."""
    for _ in range(8):
        laplace.fit(batches)
        log_evidence = laplace.compute_log_evidence()
        gamma_fractions = compute_gamma_fractions(laplace, batches)
        for _ in range(100):
            laplace.estimates = update_precisions(laplace, gamma_fractions, max_factor=100)
            previous, log_evidence = log_evidence, laplace.compute_log_evidence()
            if abs(log_evidence - previous) < 1e-3 + 1e-6 * abs(log_evidence):
                break
        if not laplace.is_stale:
            return
    laplace.fit(batches)


def update_precisions(
    laplace: Laplace, gamma_fractions: list[np.ndarray], max_factor: float
) -> Precisions:
    """Return every precision after one update. A β that the loss states keeps its value.

    Args:
        laplace: A fitted approximation, which is not modified.
        gamma_fractions: The result of `compute_gamma_fractions`.
        max_factor: The largest factor by which a precision may change.
    """
    old, outputs = laplace.precisions, laplace.likelihood.outputs
    sizes = (group.sizes for group in laplace.groups)
    exact = list(
        map(evidence.GroupStatistics, laplace.compute_gammas(), laplace.squared_norms, sizes)
    )
    adjusted, gamma = exact, sum(np.sum(group.gamma) for group in exact)
    if len(laplace.blocks) > 1:
        labels_per_target = (
            sum(o.family.count_labels(o.shape) for o in outputs) / laplace.likelihood.size
        )
        adjusted = evidence.cap_gamma_by_labels(exact, labels_per_target * laplace.num_targets)
        gamma = min(gamma, evidence.CONFIG.max_gamma_per_target * laplace.num_targets)

    gaussian = [
        s for o, s in zip(outputs, laplace.statistics, strict=True) if o.has_noise_precision
    ]
    if gaussian and sum(map(traversal.is_float_matrix, laplace.linearization.weights)) > len(
        outputs
    ):
        adjusted = evidence.inflate_gamma_by_noise(adjusted, gaussian)

    betas = list(old.noise)
    for index, output in enumerate(outputs):
        if output.compiled.estimated:
            arguments = betas[index], laplace.statistics[index], gamma * gamma_fractions[index]
            betas[index] = evidence.update_noise_precision(*arguments, max_factor)

    alphas = list(old.prior)
    for index, group in enumerate(laplace.groups):
        if not group.l2:
            statistics = (adjusted if group.prior else exact)[index]
            alphas[index] = evidence.update_prior_precision(alphas[index], statistics, max_factor)
        elif len(outputs) == 1:  # `L2` fixes α / β.
            alphas[index] = alphas[index] * evidence.compute_noise_ratio(betas, old.noise)
    return Precisions(alphas, betas)


def compute_gamma_fractions(laplace: Laplace, batches: adapters.BatchReader) -> list[np.ndarray]:
    """Return the fraction of γ that each channel of each output uses: its relative leverage."""
    likelihood, leverages = laplace.likelihood, np.ones(laplace.likelihood.size)
    is_uniform = likelihood.size == 1 or laplace.linearization.is_direct
    can_predict = laplace.curvature != "sampled"
    if any(o.compiled.estimated for o in likelihood) and can_predict and not is_uniform:
        leverages = laplace.compute_leverages(batches.sample_examples(_LEVERAGE_SAMPLE_SIZE))
    return [
        leverages[columns].reshape(-1, output.num_channels).sum(0) / (leverages.sum() or 1)
        for output, columns in zip(likelihood, likelihood.get_columns(), strict=True)
    ]


def compute_gradient_ratio(laplace: Laplace, batches: adapters.BatchReader) -> float:
    """Return the likelihood's gradient away from the priors' means, over the priors' own."""
    linearization, precisions = laplace.linearization, laplace.precisions
    get_value, derivative = linearization.get_value, 0.0
    steps = [
        (weight, _DIFFERENCE_STEP * group.compute_offset(weight, get_value))
        for group in laplace.groups
        for weight in (group.weights if group.prior else ())
    ]
    shifted_values = {
        sign: {id(w): keras.ops.array(get_value(w) + sign * step) for w, step in steps}
        for sign in (1, -1)
    }
    for batch in batches:  # Both sides share one pass, as a data set may augment.
        for sign, values in shifted_values.items():
            latents = linearization.compute_latents(arrays.convert_to_tensors(batch[0]), values)
            log_p = laplace.likelihood.compute_log_likelihood(latents, batch, precisions.noise)
            derivative += sign * log_p / (2 * _DIFFERENCE_STEP)
    groups = zip(laplace.groups, precisions.prior, laplace.squared_norms, strict=True)
    return derivative / (sum(np.sum(a * norm) for g, a, norm in groups if g.prior) or math.inf)


def compute_initial_precisions(laplace: Laplace, batch: Batch) -> Precisions:
    """Return precisions that scale the whole objective to the untrained model's errors."""
    likelihood, old = laplace.likelihood, laplace.precisions
    latents = laplace.linearization.compute_latents(arrays.convert_to_tensors(batch[0]))
    outputs = zip(likelihood, likelihood.attach_targets(latents, batch), old.noise, strict=True)
    betas = [
        evidence.lower_initial_noise_precision(beta, output.compute_statistics(labeled))
        if output.compiled.estimated
        else beta
        for output, labeled, beta in outputs
    ]
    factor = evidence.compute_noise_ratio(betas, old.noise)
    return Precisions([factor * alpha for alpha in old.prior], betas)
