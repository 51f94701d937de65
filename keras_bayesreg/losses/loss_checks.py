"""Checking that a Keras loss computes the likelihood that its class implies."""

from typing import Any

import numpy as np
from keras import ops

from keras_bayesreg._model.stateless import ModelOutput
from keras_bayesreg._utils.autodiff import compute_relative_error
from keras_bayesreg._utils.tensor_ops import sum_per_example, to_numpy
from keras_bayesreg.losses.evaluation import compute_example_losses
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.losses.output_spec import OutputSpec

# The evidence is that of the labels as given, and a probe has its classes on the last axis.
_PROBE_LOSS_OPTIONS = {"label_smoothing": 0.0, "axis": -1}


def detect_logits_input(head: OutputHead) -> bool:
    """Return whether the loss reads the captured logits or the output, by evaluating it.

    The backends differ in this when the final activation does not match the loss.
    """
    likelihood, activation = head.spec.likelihood, head.spec.activation
    assert likelihood is not None
    if likelihood is head.spec.loss:
        return False
    probe, targets = _make_probe_head(head.spec)
    expected = compute_example_losses(probe, targets)
    for use_logits in (True, False) if activation and likelihood.activation else (False,):
        z = probe.get_likelihood_input(use_logits)
        t = likelihood.convert_targets(targets, z)
        terms = likelihood.negative_log_prob(t, z)
        if likelihood.precision is not None:  # Mean squared error has no constant.
            terms -= likelihood.negative_log_prob(t, t)
        actual = probe.spec.likelihood_scale * sum_per_example(terms)
        if compute_relative_error([actual], [expected]) < 1e-3:
            if not (use_logits or head.spec.loss_options.get("from_logits")):
                _validate_output_range(head)
            return use_logits
    raise ValueError(
        f"The loss {head.spec.loss!r} does not compute the likelihood that its class implies. "
        "Write it as a `kbr.losses.Likelihood`."
    )


def _make_probe_head(spec: OutputSpec) -> tuple[OutputHead, Any]:
    """Return a head of four random examples with the loss of `spec`, and targets for it."""
    assert spec.likelihood is not None
    num_classes = (spec.shape[-1] or 1) if len(spec.shape) > 1 else 1
    logits = ops.array(np.random.default_rng(0).normal(size=(4, num_classes)), "float32")
    loss, options = spec.loss, spec.loss_options
    if spec.activation:
        y = spec.activation(logits)
    else:
        y = logits if options.get("from_logits") else spec.likelihood.apply_activation(logits)
    if changes := {k: v for k, v in _PROBE_LOSS_OPTIONS.items() if options.get(k, v) != v}:
        loss = type(loss).from_config({**options, **changes})
    labels = np.arange(4) % num_classes
    targets = labels if "sparse" in _get_loss_name(loss) else np.eye(num_classes)[labels]
    output = ModelOutput(y, spec.activation, logits)
    return OutputHead(output, OutputSpec.from_output(output, loss)), ops.array(targets, "float32")


def _validate_output_range(head: OutputHead) -> None:
    spec, y = head.spec, to_numpy(head.y)
    assert spec.likelihood is not None
    if spec.likelihood.activation and (y.min() < 0 or (spec.label_family and y.max() > 1.01)):
        raise ValueError(
            f"The model's outputs run from {y.min():.3g} to {y.max():.3g}, which the loss "
            f"'{_get_loss_name(spec.loss)}' cannot take. End the model in a "
            f"{spec.likelihood.activation.__name__}"
            + (", or give the loss `from_logits=True`." if spec.label_family else ".")
        )


def _get_loss_name(loss: Any) -> str:
    return loss.__name__ if hasattr(loss, "__name__") else getattr(loss, "fn", type(loss)).__name__
