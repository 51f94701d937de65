"""Everything that a format's writer needs besides the model. It can be sent to the worker."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import keras

from keras_bayesreg._export.comparison import Arrays, Difference, Reference, Runner
from keras_bayesreg._export.signature import Signature
from keras_bayesreg._types import Config


class ExportResult(NamedTuple):
    """A file's difference from the model (None without a runtime), and its precision."""

    difference: Difference | None
    description: str = "float"
    warning: str | None = None


@dataclasses.dataclass(frozen=True)
class ExportJob:
    """The settings of one export.

    Attributes:
        path: The temporary path to write.
        options: The user's keyword arguments for the format's converter.
        reference: What a float file must compute.
        quantized_reference: What a quantized file must compute.
        calibration_batches: The batches of `int8_data`, if any.
    """

    format: str
    path: Path
    signature: Signature
    options: Config
    reference: Reference
    quantized_reference: Reference
    calibration_batches: list[Arrays] | None

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in keras.tree.flatten(self.signature)]

    def sort_output_names(self, names: list[str]) -> list[str]:
        """Put a file's output names in the order of the model's flattened outputs."""
        keys = [units.name for units in self.reference.units]
        numbered = [f"output_{index}" for index in range(len(names))]
        return next((order for order in (keys, numbered) if set(order) == set(names)), names)

    def verify_file(self, run: Runner) -> ExportResult:
        """Raise unless `run` reproduces the reference."""
        difference = self.reference.measure_difference(run)
        self.reference.validate_difference(
            difference,
            "Look for a layer that behaves differently when it is traced, or try another `format`.",
        )
        return ExportResult(difference)
