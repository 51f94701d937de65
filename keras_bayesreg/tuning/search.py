"""Coordinate search over a transform's standard deviations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_bayesreg._data.adapters import BatchReader
from keras_bayesreg._model.cloning import clone_layer
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg._utils.validation import validate_choice
from keras_bayesreg.layers import Transform
from keras_bayesreg.tuning.config import CONFIG
from keras_bayesreg.tuning.evidence import make_log_evidence_fn


@dataclasses.dataclass
class EvidenceCurves:
    """The result of tuning, under the name of each parameter group.

    Attributes:
        gains: The log evidence at each σ, relative to σ = 0.
        chosen: The selected σ.
    """

    gains: dict[str, dict[float, float]]
    chosen: dict[str, float]


class _ParameterGroup(NamedTuple):
    """The entries of ξ at `indices`, which belong to `leaf` and are scaled by one factor."""

    name: str
    indices: np.ndarray
    leaf: Transform


def tune_transform(
    transform: Transform,
    x: Any,
    y: Any = None,
    *,
    target_type: str = "auto",
    seed: int | None = 0,
    verbose: int = 1,
) -> Transform:
    """Return a copy of a transform, with the standard deviations that the data supports.

    Each one moves from its initial value as far as the evidence clearly favors, up to a factor of
    11, or is set to zero. `print` shows the result, and `kbr.plot.widths` plots the evidence.

    Args:
        transform: Any transform. It is not modified.
        x: Inputs, or a batched dataset. About 300 examples are used; large ones are downsampled.
        y: Their classes, or real targets that are invariant; None for a dataset.
        target_type: `"classes"` or `"values"`. `"auto"` reads floats as values and other dtypes as
            classes, and raises if the targets suggest the opposite.
        seed: Seeds the sample of examples and of ξ.
        verbose: Whether to show a progress bar.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(40, 2))
        >>> y = np.sin(2 * x[:, 0])
        >>> tuned = kbr.tune_transform(kbr.layers.Noise(0.5), x, y, verbose=0)
        >>> bool(tuned.stddevs[1] > 4 * tuned.stddevs[0])  # Only the first feature matters.
        True
    """
    if not isinstance(transform, Transform):
        raise ValueError(
            f"`transform` must be a `kbr.layers.Transform`. Received: transform={transform!r}"
        )
    validate_choice("target_type", target_type, ("auto", "classes", "values"))
    x, targets = _sample_data(x, y, target_type, seed)
    tuned = clone_layer(transform)
    initial = to_numpy(tuned.scales(x[:1]))
    small_x = _downsample_inputs(tuned, x)
    evidence_fn = make_log_evidence_fn(clone_layer(tuned), small_x, targets, initial, seed)
    groups = [group for group in _group_parameters(tuned, x[:1]) if initial[group.indices].any()]
    progress = keras.utils.Progbar(2 * len(groups), verbose=verbose, unit_name="scan")
    scan_factors = functools.partial(_scan_factors, evidence_fn, initial)

    optimum, curves = np.zeros_like(initial), {}
    for group in groups:
        optimum[group.indices] = initial[group.indices] / 4 * group.leaf.is_differentiable
    for group in groups:
        curves[group.name] = curve = scan_factors(optimum, group, CONFIG.factors)
        optimum[group.indices] = max(curve, key=curve.__getitem__) * initial[group.indices]
        progress.add(1)

    stddevs, evidence = np.zeros_like(initial), EvidenceCurves({}, {})
    for group in groups:
        curve, unit = curves[group.name], initial[group.indices].mean()
        best = max(curve, key=curve.__getitem__)
        factors = best * 2 ** np.array([-1, -0.5, 0, 0.5]) if best > 1 else [0, best, 0.25, 0.5, 1]
        refined_curve = scan_factors(optimum, group, set(factors))
        factor = _select_factor(refined_curve, len(targets), group.leaf.is_differentiable)
        stddevs[group.indices] = factor * initial[group.indices]
        evidence.gains[group.name] = {f * unit: value - curve[0] for f, value in curve.items()}
        evidence.chosen[group.name] = factor * unit
        progress.add(1)
    tuned.stddevs, tuned.evidence = stddevs, evidence
    return tuned


def _group_parameters(transform: Transform, x: np.ndarray) -> Iterator[_ParameterGroup]:
    """Split each leaf's ξ into single entries, or `max_parameter_groups` contiguous blocks."""
    offset, class_names = 0, []
    for leaf in transform.leaves():
        class_names.append(type(leaf).__name__)
        name = class_names[-1] + "′" * (class_names.count(class_names[-1]) - 1)
        size = leaf.scales(x).shape[0]
        blocks = np.array_split(np.arange(size), min(size, leaf.max_parameter_groups))
        for block in blocks:
            suffix = f" {block[0]}" + (f"–{block[-1]}" if len(block) > 1 else "")
            yield _ParameterGroup(name + suffix if len(blocks) > 1 else name, offset + block, leaf)
        offset += size


def _scan_factors(
    evidence_fn: Callable,
    initial: np.ndarray,
    stddevs: np.ndarray,
    group: _ParameterGroup,
    factors: Iterable[float],
) -> dict[float, float]:
    """Return the log evidence at `stddevs`, with `group` at each of `factors` times `initial`."""
    curve, stddevs = {}, stddevs.copy()
    for factor in sorted(factors) if group.leaf.is_differentiable else (0, 1):
        stddevs[group.indices] = factor * initial[group.indices]
        if stddevs[group.indices].max() <= group.leaf.max_stddev or factor <= 1:
            curve[factor] = evidence_fn(tuple(stddevs))
    return curve


def _select_factor(curve: dict[float, float], num_examples: int, is_continuous: bool) -> float:
    """Return the factor nearest to 1 whose log evidence is within the tolerance of the maximum."""
    factors, values = map(np.array, zip(*curve.items(), strict=True))
    best = factors[values.argmax()]
    candidates = np.linspace(best, max(1, factors[0]), 33 if is_continuous else 2)
    tolerance = CONFIG.increase_tolerance if best > 1 else CONFIG.decrease_tolerance
    is_close = np.interp(candidates, factors, values) >= values.max() - num_examples * tolerance
    factor = candidates[np.cumprod(is_close).sum() - 1]
    return 0.0 if best == 0 and factor < 1 / 2 else float(factor)


def _sample_data(
    x: Any, y: Any, target_type: str, seed: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of the inputs, and their targets as standardized columns."""
    chunks = list(BatchReader(x, y, 2**62).sample_examples(CONFIG.num_examples, seed))
    x, y, _ = chunks[0]
    if len(chunks) > 1 or keras.tree.is_nested(x) or keras.tree.is_nested(y) or y.ndim > 2:
        raise ValueError(
            "`tune_transform` takes one input of one shape, with a class or a vector of targets "
            "for each example. It cannot tune against maps or several outputs."
        )
    y = y.reshape(len(y), -1)
    values, labels = np.unique(y, return_inverse=True)
    if len(values) < 2 or len(x) < 8:
        raise ValueError("`tune_transform` needs at least 8 examples, with targets that differ.")
    # With two distinct values, both types give the same evidence.
    if y.shape[1] == 1 and (len(values) == 2 or _has_classes(values, target_type)):
        y = np.eye(len(values))[labels.ravel()]
    y = y - y.mean(axis=0, dtype="float64")
    return x.astype("float32"), y / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)


def _has_classes(values: np.ndarray, target_type: str) -> bool:
    """Resolve `target_type`, given the sorted distinct `values` of the targets."""
    if target_type != "auto" or values.dtype.kind not in "iuf":
        return target_type != "values"
    are_indices = 0 <= values[0] <= len(values) / 10 and values[-1] < 5 * len(values)
    resemble_classes = not np.any(values % 1) and (len(values) <= 20 or are_indices)
    if resemble_classes == (values.dtype.kind == "f"):
        raise ValueError(
            f"`y` may hold classes or values: it has {len(values)} distinct whole numbers of dtype "
            f'{values.dtype}. Pass `target_type="classes"` or `target_type="values"`.'
        )
    return resemble_classes


def _downsample_inputs(transform: Transform, x: np.ndarray) -> np.ndarray:
    """Average-pool `x` to `max_example_size` values, if ξ means the same at any resolution."""
    is_allowed = all(leaf.is_resolution_independent for leaf in transform.leaves())
    if not is_allowed or x[0].size <= CONFIG.max_example_size:
        return x
    grid = transform.get_grid(x[:1])
    factor = math.ceil((x[0].size / CONFIG.max_example_size) ** (1 / grid.rank))
    for axis in grid.get_spatial_axes(x):
        pool_size = min(factor, max(1, x.shape[axis] // 8))
        starts = np.arange(0, x.shape[axis] - pool_size + 1, pool_size)
        x = np.mean([x.take(starts + offset, axis) for offset in range(pool_size)], axis=0)
    return x
