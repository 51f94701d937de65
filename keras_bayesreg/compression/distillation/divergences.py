"""The distillation loss between two outputs, and the agreement between them.

Source: Hinton, Vinyals and Dean, 2015.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import to_numpy, upcast_to_float32
from keras_bayesreg.compression.distillation.config import CONFIG
from keras_bayesreg.losses.likelihood import Likelihood
from keras_bayesreg.losses.masking import apply_sequence_mask
from keras_bayesreg.losses.output_head import OutputHead


def compute_divergences(teacher: OutputHead, student_scores: Tensor) -> Tensor:
    """Return each channel's divergence from `teacher`, summed over positions: (batch, channels).

    For labels that is the KL divergence at the temperature. Over exclusive classes, class c has the
    term p ln(p / q) − p + q, which is zero only at q = p, so classes can be weighted freely. Any
    other output has its squared error.
    """
    z, z_student = (
        ops.stop_gradient(upcast_to_float32(teacher.scores)),
        upcast_to_float32(student_scores),
    )
    if not has_labels(teacher):
        terms = ops.square(z_student - z)
        if isinstance(teacher.spec.loss, Likelihood):
            terms *= teacher.spec.loss.information(z)
        return _sum_positions(terms, teacher)
    z, z_student = z / CONFIG.temperature, z_student / CONFIG.temperature
    if teacher.spec.is_categorical:
        log_p, log_q = (ops.log_softmax(t, teacher.spec.channel_axis) for t in (z, z_student))
        terms = ops.exp(log_p) * (log_p - log_q - 1) + ops.exp(log_q)
    else:
        terms = ops.sigmoid(z) * (z - z_student) + ops.softplus(z_student) - ops.softplus(z)
    return _sum_positions(terms, teacher)


def compute_channel_weights(heads: Sequence[OutputHead], is_pooled: bool) -> np.ndarray:
    """Return weights for the divergences of one output, under which a constant has a loss of 1.

    Each target is measured in its own units, and rare labels count more.

    Args:
        heads: The teacher's output on several batches.
        is_pooled: Whether the number of channels varies, so that all share one weight.
    """
    heads = [head for head in heads if count_channels(head) == count_channels(heads[0])]
    baseline = _compute_baseline_divergences(heads)
    baseline = baseline.sum(keepdims=True) if is_pooled else baseline
    if not baseline.any():  # The output is constant.
        return np.full(len(baseline), 1 / len(baseline))
    if has_labels(heads[0]):
        num_examples = sum(len(head.y) for head in heads)
        smoothed = baseline + CONFIG.label_pseudo_count * baseline.sum() / num_examples
        weights = np.maximum(smoothed.mean() / smoothed, CONFIG.min_label_weight)
    else:
        weights = 1 / _floor_variances(baseline)
    return weights / (weights @ baseline)


def count_channels(head: OutputHead) -> int:
    return head.y.shape[head.spec.channel_axis] if len(head.y.shape) > 1 else 1


def count_agreement(teacher: OutputHead, student: OutputHead) -> np.ndarray:
    """Return statistics for `compute_agreement`, which add up over batches: (4, channels)."""
    z, z_student = (upcast_to_float32(head.scores) for head in (teacher, student))
    z, z_student = (_list_positions(t, teacher) for t in (z, z_student))
    if not has_labels(teacher):
        return np.sum([np.ones_like(z), z, z**2, (z - z_student) ** 2], axis=1)
    if teacher.spec.is_categorical:
        is_positive, is_student_positive = (
            t.argmax(1)[:, None] == np.arange(t.shape[1]) for t in (z, z_student)
        )
    else:
        is_positive, is_student_positive = z > 0, z_student > 0
    return np.sum(
        [
            is_positive,
            is_positive & is_student_positive,
            ~is_positive,
            ~is_positive & ~is_student_positive,
        ],
        axis=1,
    )


def compute_agreement(head: OutputHead, statistics: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the agreement on one output, and on each of its channels.

    For a target that is R² between the two models. For a class, it is the fraction of the teacher's
    predictions of that class that the student repeats; for a binary label, the lower such
    fraction of its two outcomes.
    """
    if not has_labels(head):
        count, total, total_square, squared_error = statistics
        variation = total_square - total**2 / count + CONFIG.resolution**2 * total_square
        by_channel = 1 - squared_error / (_floor_variances(variation) if variation.any() else count)
        return float(by_channel.mean()), by_channel
    counts, matches = statistics[::2], statistics[1::2]
    recalls = np.where(counts > 0, matches / np.maximum(counts, 1), 1.0)
    num_outcomes = 1 if head.spec.is_categorical else 2
    overall = matches[:num_outcomes].sum() / counts[:num_outcomes].sum()
    return float(overall), recalls[:num_outcomes].min(axis=0)


def has_labels(head: OutputHead) -> bool:
    return head.spec.is_classifier and head.spec.label_family is not None


def _compute_baseline_divergences(heads: Sequence[OutputHead]) -> np.ndarray:
    """Return the mean divergence of each channel from the best constant."""
    spec = heads[0].spec
    z = np.concatenate([_list_positions(upcast_to_float32(head.scores), head) for head in heads])
    floor = np.zeros(z.shape[1])
    if has_labels(heads[0]):
        z = ops.array(z / CONFIG.temperature, "float32")
        p = ops.mean(ops.softmax(z) if spec.is_categorical else ops.sigmoid(z), axis=0)
        constant = CONFIG.temperature * to_numpy(spec.label_family.invert_activation(p))
    else:  # Rounding errors in a constant target must not count as its variance.
        constant, floor = z.mean(axis=0), np.square(CONFIG.resolution * z.mean(axis=0))
    shape = [1] * len(spec.shape)
    shape[spec.channel_axis] = -1
    constant = ops.array(constant.reshape(shape), "float32")
    divergences = [to_numpy(compute_divergences(head, constant)) for head in heads]
    return np.maximum(np.concatenate(divergences).mean(axis=0), 0) + floor


def _floor_variances(variances: np.ndarray) -> np.ndarray:
    """Bound the variances of an output's targets from below. At least one must be positive."""
    reference = np.sort(variances[variances > 0])[-CONFIG.num_scaled_targets :][0]
    return np.maximum(variances, CONFIG.min_relative_variance * reference)


def _sum_positions(terms: Tensor, head: OutputHead) -> Tensor:
    terms = _move_channels_last(apply_sequence_mask(terms, head.y), head)
    position_axes = tuple(range(1, len(terms.shape) - 1))
    return ops.sum(terms, position_axes) if position_axes else terms


def _list_positions(values: Tensor, head: OutputHead) -> np.ndarray:
    """Return `values` at the unmasked positions of `head`, with shape (positions, channels)."""
    mask = apply_sequence_mask(ops.ones_like(values), head.y)
    values, mask = (to_numpy(_move_channels_last(t, head)) for t in (values, mask))
    return values[mask[..., 0] > 0]


def _move_channels_last(values: Tensor, head: OutputHead) -> Tensor:
    if len(values.shape) == 1:
        return values[:, None]
    is_last = head.spec.channel_axis in (-1, len(values.shape) - 1)
    return values if is_last else ops.moveaxis(values, head.spec.channel_axis, -1)
