"""Scoring one output against its targets, example by example."""

import numpy as np
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import (
    append_axes,
    cast_like,
    conform_targets,
    sum_per_example,
    to_numpy,
    upcast_to_float32,
)
from keras_bayesreg.losses.likelihood import Likelihood
from keras_bayesreg.losses.masking import apply_mask
from keras_bayesreg.losses.output_head import OutputHead


def compute_example_losses(head: OutputHead, targets: Tensor, weights: Tensor = None) -> Tensor:
    """Return each example's weighted loss, averaged over positions where Keras averages.

    `weights` holds one weight for each position, and requires `supports_position_weights`.
    """
    loss, loss_weight = head.spec.loss, head.spec.loss_weight
    if isinstance(loss, Likelihood):
        terms = loss.compute_terms(targets, head.y)
        terms = terms if weights is None else terms * append_axes(weights, len(terms.shape))
        return loss_weight * sum_per_example(terms)
    values = _compute_unreduced_loss(head, targets)
    if len(values.shape) == 0:
        raise ValueError(f"`loss` must give one value per example. {loss!r} gives a scalar.")
    mask = apply_mask(apply_mask(ops.ones_like(values), head.y), values)  # With `ignore_class`'s.
    mask = mask if weights is None else mask * cast_like(weights, mask)
    return loss_weight * ops.divide_no_nan(sum_per_example(mask * values), sum_per_example(mask))


def supports_position_weights(head: OutputHead, targets: Tensor, weights: Tensor) -> bool:
    """Return whether the loss has a value at each position of `weights`. Dice loss has none."""
    if isinstance(head.spec.loss, Likelihood):
        return True
    return len(_compute_unreduced_loss(head, targets).shape) == len(weights.shape) > 0


def compute_loss_per_squared_error(head: OutputHead, targets: Tensor) -> Tensor:
    """Return a regressor's loss divided by its mean squared error, and 1 for other outputs."""
    loss = head.spec.loss
    if loss is None or head.spec.label_family or targets is None:
        return 1.0
    if [n for n in targets.shape[1:] if n != 1] != [n for n in head.y.shape[1:] if n != 1]:
        return 1.0
    y = ops.stop_gradient(upcast_to_float32(head.y))
    if isinstance(loss, Likelihood):
        return ops.stop_gradient(ops.mean(loss.information(y))) / 2
    t = conform_targets(targets, y)
    actual_loss, min_loss = (ops.mean(getattr(loss, "call", loss)(t, mean)) for mean in (y, t))
    ratio = ops.abs(actual_loss - min_loss) / ops.mean(ops.square(y - t))
    return ops.where(ops.isfinite(ratio), ratio, ops.ones_like(ratio))


def find_label_errors(head: OutputHead, targets: Tensor, weights: Tensor = None) -> np.ndarray:
    """Return whether each predicted label is wrong, without masked or zero-weight positions."""
    spec, z, t = head.spec, upcast_to_float32(head.scores), upcast_to_float32(targets)
    if tuple(t.shape) == tuple(z.shape):
        t = ops.moveaxis(t, spec.channel_axis, -1)
    z = ops.moveaxis(z, spec.channel_axis, -1)
    is_wrong = to_numpy(spec.label_family.find_errors(spec.label_family.convert_targets(t, z), z))
    is_counted = to_numpy(apply_mask(ops.ones(is_wrong.shape), head.y)) > 0
    if weights is not None:
        is_counted &= append_axes(to_numpy(weights), is_wrong.ndim) > 0
    if (ignore_class := spec.loss_options.get("ignore_class")) is not None:
        is_counted &= to_numpy(t).reshape(is_wrong.shape) != ignore_class
    return is_wrong[is_counted]


def _compute_unreduced_loss(head: OutputHead, targets: Tensor) -> Tensor:
    y = upcast_to_float32(head.y)
    t = conform_targets(targets, y) if y.shape[-1] == 1 else cast_like(targets, y)
    return getattr(head.spec.loss, "call", head.spec.loss)(t, y)
