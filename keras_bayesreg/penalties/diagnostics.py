"""Measuring the invariance of a trained model."""

import collections
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data.adapters import BatchReader
from keras_bayesreg._data.arrays import convert_to_tensors
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, to_numpy
from keras_bayesreg._utils.validation import validate_finite
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.evaluation import find_label_errors
from keras_bayesreg.penalties.api import tangent_penalty
from keras_bayesreg.penalties.targets import compute_example_losses, resolve_targets
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs, validate_transforms


def sensitivity(
    model: keras.Model,
    x: Any,
    transform: Nest,
    on: str = "auto",
    batch_size: int = 256,
    targets: Nest = "auto",
) -> dict[str, float]:
    """Measure how much the output changes for one standard deviation of each transform.

    Args:
        model: The model.
        x: Inputs, or a dataset.
        transform: As for `tangent_penalty`. Each member of a `Compose` is measured separately.
        on: As for `tangent_penalty`.
        batch_size: The number of examples to process at once.
        targets: As for `tangent_penalty`.

    Returns:
        √(2 · mean Ω) under each transform's class name. Zero means invariant to first order.
    """
    validate_transforms(transform)
    batches = BatchReader(x, batch_size=batch_size, require_targets=False)
    transforms = keras.tree.flatten(transform)
    leaves = [(index, leaf) for index, t in enumerate(transforms) if t for leaf in t.leaves()]
    name_counts: collections.Counter[str] = collections.Counter()
    sensitivities = {}
    for index, leaf in leaves:
        # A geometric transform that several inputs share is measured once, on all of them.
        indices = [i for i, other in leaves if other is leaf] if leaf.moves_positions else [index]
        if index == indices[0] and leaf.is_differentiable:
            isolated = [leaf if i in indices else None for i in range(len(transforms))]
            isolated = keras.tree.pack_sequence_as(transform, isolated)
            omega = _compute_mean(
                tangent_penalty(model, convert_to_tensors(batch[0]), isolated, on, targets)
                for batch in batches
            )
            name_counts[name := type(leaf).__name__] += 1
            name += f" {name_counts[name]}" if name_counts[name] > 1 else ""
            sensitivities[name] = (2 * omega) ** 0.5
    return sensitivities


def error_curve(
    model: keras.Model,
    x: Any,
    y: Any,
    transform: Nest,
    xi: Any,
    batch_size: int = 256,
    targets: Nest = "auto",
) -> np.ndarray:
    """Measure the error on s(x, ξ) as a function of ξ.

    Args:
        model: The model. Unless it is a classifier, it must be compiled.
        x: Inputs, or a dataset.
        y: The targets, or None for a dataset.
        transform: As for `tangent_penalty`.
        xi: The values of ξ, in natural units, with shape (points, K). Each value of a vector is
            broadcast to all K entries.
        batch_size: The number of examples to process at once.
        targets: As for `tangent_penalty`.

    Returns:
        For each point, the error rate of a classifier with one output, or else the mean loss
        without regularizers. Masked and ignored targets are excluded.
    """
    points = np.asarray(xi)
    validate_finite("xi", points.ravel(), max_ndim=1)
    batches, stateless = BatchReader(x, y, batch_size), StatelessModel(model)
    has_loss = getattr(model, "loss", None) is not None
    loss_config = CompiledLossConfig.from_model(model, "") if has_loss else CompiledLossConfig()

    def compute_errors(batch: tuple, point: np.ndarray) -> Tensor:
        x, y, _ = convert_to_tensors(batch)
        inputs = TransformedInputs(x, transform, model)
        all_scales = inputs.get_scales()
        ends = np.cumsum([scales.shape[0] for scales in all_scales])
        if point.shape not in ((), (ends[-1],)):
            raise ValueError(
                f"`xi` must have shape (points,) or (points, {ends[-1]}). "
                f"Received: xi.shape={points.shape}"
            )
        rows = np.broadcast_to(point, (len(inputs.tensors[0]), ends[-1])).astype("float64")
        xis = inputs.tie_parameters(list(map(cast_like, np.split(rows, ends[:-1], 1), all_scales)))
        heads = loss_config.make_heads(stateless, stateless(inputs.apply_transforms(xis)))
        resolved, ts = (
            resolve_targets(stateless, heads, inputs, targets),
            stateless.match_outputs(y),
        )
        if len(heads) == 1 and heads[0].spec.is_classifier:
            return find_label_errors(heads[0], *resolved[0].transform(ts[0], None, xis))
        if not has_loss:
            raise ValueError(
                f"Model '{model.name}' is not a classifier, so compile it with a loss."
            )
        return compute_example_losses(resolved, ts, xis)

    errors = ((compute_errors(b, point) for b in batches) for point in np.atleast_1d(points))
    return np.array(list(map(_compute_mean, errors)))


def _compute_mean(batches: Iterable[Tensor]) -> float:
    total, count = np.sum([(values.sum(), values.size) for values in map(to_numpy, batches)], 0)
    return float(total / count)
