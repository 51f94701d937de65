"""The loss scale c, defined by: compiled loss = c · mean_n[−ln p(t_n | x_n, w)].

Keras averages a cross-entropy over an example's D labels, steps or pixels, and multiplies it by
`loss_weights`. A prior that is not multiplied by c too is D times too strong.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import keras
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._model import keras_internals
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import append_axes
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.losses.output_spec import OutputSpec


def find_loss_scale() -> Tensor | float | None:
    """Return c for the current batch of the model under training, or None if it has none."""
    if (step := keras_internals.find_training_step()) is None:
        return None
    outputs = step.outputs
    if outputs is None:  # A custom step reads `model.losses`, so only static shapes are known.
        network = unwrap_model(step.model)
        if not getattr(network, "outputs", None):
            return None
        outputs = network.outputs if isinstance(network, keras.Sequential) else network.output

    model = StatelessModel(step.model)
    outputs = model.flatten_outputs(outputs)
    loss_weights = keras_internals.get_compile_arguments(step.model)["loss_weights"]
    losses, loss_weights = map(model.match_outputs, (step.model.loss, loss_weights))
    if len(losses) != len(outputs):  # Several losses share an output, or several outputs a loss.
        return None
    heads = [
        OutputHead(y, OutputSpec(()) if loss is None else OutputSpec.from_output(y, loss, weight))
        for y, loss, weight in zip(outputs, losses, loss_weights, strict=True)
    ]
    if not any(_has_loss_scale(head.spec) for head in heads):
        return None  # The targets of a custom loss need not match the outputs.
    return compute_loss_scale(heads, *map(model.match_outputs, (step.targets, step.sample_weight)))


def compute_loss_scale(
    heads: Sequence[OutputHead], targets: Sequence = (), sample_weights: Sequence = ()
) -> Tensor | float | None:
    """Return the largest c among `heads`, or None if no loss among them is a likelihood.

    The result is a tensor if it depends on the batch: on a dynamic size, a mask, `ignore_class`
    in `targets`, or `sample_weights` under the reduction `"mean_with_sample_weight"`.
    """
    batches = zip(heads, *(chain(v, repeat(None)) for v in (targets, sample_weights)), strict=False)
    candidates = (_compute_head_scale(*b) for b in batches if _has_loss_scale(b[0].spec))
    scales = [scale for scale in candidates if scale is not None]
    if all(isinstance(scale, int | float) for scale in scales):
        return max(scales, default=None)
    return functools.reduce(ops.maximum, scales)


def _has_loss_scale(spec: OutputSpec) -> bool:
    """Mean squared error has none, since it leaves the noise precision unspecified."""
    likelihood = spec.likelihood
    is_likelihood = likelihood and (likelihood is spec.loss or likelihood.precision is None)
    return bool(is_likelihood and spec.loss_weight)


def _compute_head_scale(head: OutputHead, t: Tensor, sample_weight: Tensor) -> Tensor | None:
    spec, reduction = head.spec, getattr(head.spec.loss, "reduction", "mean")
    is_symbolic = isinstance(head.y, keras.KerasTensor)
    if not is_symbolic and None in spec.shape:
        sizes = (n if isinstance(n, int) else ops.cast(n, "float32") for n in ops.shape(head.y))
        spec = dataclasses.replace(spec, shape=tuple(sizes))
    scale = spec.likelihood_scale  # This assumes a division by the number of loss values.
    if scale is None or is_symbolic:
        return scale

    # A `Likelihood` has one loss value for each example, and Keras's losses one for each position.
    shape: Any = spec.shape[:1]
    mask, axis = None, spec.loss_options.get("axis", -1) % len(spec.shape)
    if spec.likelihood is not spec.loss:
        shape = spec.shape[:axis] + spec.shape[axis + 1 :]
        mask = keras_internals.get_mask(head.y)
    elif sample_weight is not None and ops.ndim(sample_weight) > 1:
        sample_weight = None  # It weights the targets, and is not part of the reduction.
    if reduction in ("sum", "none", None):
        return scale * math.prod(shape) * backend.get_num_replicas()

    factors: list[Any] = [mask, sample_weight if reduction == "mean_with_sample_weight" else None]
    if t is not None and (ignore_class := spec.loss_options.get("ignore_class")) is not None:
        is_labeled = ops.not_equal(t, ignore_class)
        factors.append(ops.squeeze(is_labeled, axis) if ops.ndim(t) > len(shape) else is_labeled)
    factors = [append_axes(ops.cast(f, "float32"), len(shape)) for f in factors if f is not None]
    if not factors:
        return scale
    return ops.divide_no_nan(scale * math.prod(shape), ops.sum(math.prod(factors)))
