"""Comparing the outputs of an exported file with those of the original model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

type Arrays = list[np.ndarray]  # One batch of flattened inputs or outputs.
type Runner = Callable[[Arrays], Arrays]


class Difference(NamedTuple):
    """A normalized difference, and the output or target at which it occurs."""

    value: float
    location: str


@dataclasses.dataclass(frozen=True)
class OutputUnits:
    """How the differences of one output are normalized.

    Attributes:
        name: The output's name in error messages.
        target_axis: The axis whose entries may have different units.
        is_shared: Whether the entries share one unit, as class scores and features do.
    """

    name: str
    target_axis: int = -1
    is_shared: bool = False


@dataclasses.dataclass(frozen=True)
class Reference:
    """Input batches, the original model's outputs on them, and the difference that is allowed.

    Attributes:
        source: Where the inputs come from, for messages.
        rounding_error: The relative error that does not count as a difference.
        is_random: Whether the model samples at inference, so that only shapes can be compared.
    """

    inputs: list[Arrays]
    outputs: list[Arrays]
    units: list[OutputUnits]
    source: str
    tolerance: float
    rounding_error: float
    is_random: bool = False

    def slice_batches(self, indices: slice) -> Reference:
        return dataclasses.replace(self, inputs=self.inputs[indices], outputs=self.outputs[indices])

    def measure_difference(self, run: Runner) -> Difference:
        """Return the largest difference between the outputs of `run` and of the model."""
        actual = [run(batch) for batch in self.inputs]
        for actual_batch, expected_batch in zip(actual, self.outputs, strict=True):
            shapes = [[y.shape for y in batch] for batch in (actual_batch, expected_batch)]
            if shapes[0] != shapes[1]:
                return Difference(math.inf, f"the output shapes, {shapes[0]} for {shapes[1]}")
        if self.is_random:
            return Difference(0.0, "the output shapes")
        by_output = zip(*actual, strict=True), zip(*self.outputs, strict=True), self.units
        return max(
            compute_difference(a, e, units, self.rounding_error)
            for a, e, units in zip(*by_output, strict=True)
        )

    def validate_difference(self, difference: Difference, remedy: str) -> None:
        if difference.value > self.tolerance:
            raise ValueError(
                f"On {self.source}, the exported file differs from the model in "
                f"{difference.location} by {difference.value:.3g} (RMS error / stddev), which "
                f"exceeds tolerance={self.tolerance:g}. Nothing was written. {remedy}"
            )


def compute_difference(
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    units: OutputUnits,
    rounding_error: float,
) -> Difference:
    """Compare the batches of one output.

    For floats, the difference is the largest RMS error / stddev of any target. A constant target
    is normalized by its magnitude, and entries where `expected` is not finite are skipped. For
    integers, booleans and strings, it is the fraction of unequal entries.
    """
    location = f"output '{units.name}'"
    has_targets = all(y.ndim > 1 for y in expected) and (
        len({y.shape[units.target_axis] for y in expected}) == 1
    )
    a, e = (
        _stack_targets(y, units.target_axis if has_targets else None) for y in (actual, expected)
    )
    if e.dtype.kind != "f":
        return Difference(float(np.mean(a != e)) if e.size else 0.0, location)

    is_finite = np.isfinite(e)
    counts = np.maximum(is_finite.sum(axis=0), 1)

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return np.sum(values, axis=0, where=is_finite, dtype="float64") / counts

    with np.errstate(invalid="ignore", over="ignore"):
        e = e.astype("float64")
        moments = np.stack([compute_mean(v**2) for v in (a - e, e - compute_mean(e), e)])
    error, stddev, magnitude = np.sqrt(
        moments.mean(1, keepdims=True) if units.is_shared else moments
    )
    scale = np.where(stddev > 0, stddev, np.where(magnitude > 0, magnitude, 1))
    ratios = np.where(np.isnan(error), np.inf, (error - rounding_error * magnitude).clip(0) / scale)
    index = int(ratios.argmax())
    return Difference(float(ratios[index]), location + f", target {index}," * (len(ratios) > 1))


def _stack_targets(batches: Sequence[np.ndarray], axis: int | None) -> np.ndarray:
    """Return a matrix with one column for each entry of `axis`, or a single column for None."""
    if axis is None:
        return np.concatenate([y.reshape(-1, 1) for y in batches])
    return np.concatenate([np.moveaxis(y, axis, -1).reshape(-1, y.shape[axis]) for y in batches])
