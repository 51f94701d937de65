"""The report of what compression achieved."""

import dataclasses
import math
from collections.abc import Mapping

import keras
import numpy as np

from keras_bayesreg._model import traversal
from keras_bayesreg._model.cloning import clone_model
from keras_bayesreg._types import Nest
from keras_bayesreg.compression.pruning.costs import count_macs
from keras_bayesreg.compression.pruning.dead_units import find_live_units
from keras_bayesreg.compression.pruning.graph import is_functional
from keras_bayesreg.compression.pruning.units import UnitGraph
from keras_bayesreg.compression.serialization.coding import Encoder


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer's part of the file.

    Attributes:
        name: The layer's path.
        parameters: The number of its weights.
        bytes: Their size in the file.
        sparsity: The fraction of them that is zero.
        codebook: The number of distinct non-zero values in its largest tensor.
        units: The number of its units, filters or attention heads after and before `slim`; or None.
    """

    name: str
    parameters: int
    bytes: int
    sparsity: float
    codebook: int
    units: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Report:
    """The size and quality of a compressed model. It prints as a table.

    Attributes:
        layers: A `LayerReport` for each layer with weights.
        bytes: The size of the file that `save_weights` writes.
        before: The loss and metrics of the original model, if the data has targets.
        after: Those of the compressed model.
        measured_on: `"validation"`, or `"held-out"` for a part of the training data. Distillation
            saw neither.
        agreement: The fraction of that data's labels on which the two models agree. For real
            outputs, the fraction of the original's variance that is reproduced (R²), averaged
            over the targets.
        multiply_adds: Those of one example, before and after `slim`; or None for a model that has
            its own `call`.
        worst_agreement: The lowest agreement on any one class, label or target. For a class or
            label, it is the fraction of the original's predictions of it that are reproduced.
        worst_target: Which one that is, as (index of the output, index of the channel).
    """

    layers: tuple[LayerReport, ...]
    bytes: int
    before: dict[str, float]
    after: dict[str, float]
    measured_on: str
    agreement: float
    multiply_adds: tuple[int, int] | None
    worst_agreement: float | None = None
    worst_target: tuple[int, int] | None = None

    @property
    def speedup(self) -> float | None:
        """How many times fewer multiply-adds the slim model needs."""
        return self.multiply_adds[0] / max(1, self.multiply_adds[1]) if self.multiply_adds else None

    @property
    def parameters(self) -> int:
        """The number of weights in the model."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def ratio(self) -> float:
        """4 bytes × `parameters` ÷ `bytes`."""
        return 4 * self.parameters / self.bytes

    @property
    def sparsity(self) -> float:
        """The fraction of all weights that is zero."""
        return sum(layer.sparsity * layer.parameters for layer in self.layers) / self.parameters

    def __repr__(self) -> str:
        total = LayerReport("whole file", self.parameters, self.bytes, self.sparsity, 0)
        sizes = [("layer", "parameters", "bytes", "sparsity", "codebook", "units left")] + [
            (
                row.name,
                f"{row.parameters:,}",
                f"{row.bytes:,}",
                f"{row.sparsity:.1%}",
                f"{row.codebook or ''}",
                "{} of {}".format(*row.units) if row.units else "",
            )
            for row in (*self.layers, total)
        ]
        lines = [_format_table(sizes), f"{self.ratio:,.1f} times smaller than float32"]
        if self.multiply_adds:
            counts = "{:,} to {:,}".format(*self.multiply_adds)
            lines.append(f"{self.speedup:,.1f} times fewer multiply-adds: {counts}")
        metrics = [(f"on {self.measured_on} data", "before", "after")] + [
            (name, f"{np.mean(self.before[name]):.4g}", f"{np.mean(value):.4g}")
            for name, value in self.after.items()
        ]
        metrics.append(("agreement with the original", "", f"{self.agreement:.2%}"))
        if self.worst_target:
            name = "worst class or target: {1} of output {0}".format(*self.worst_target)
            metrics.append((name, "", f"{self.worst_agreement:.2%}"))
        return "\n".join([*lines, "", _format_table(metrics)])


def measure_layers(
    network: keras.Model, x: Nest
) -> tuple[tuple[LayerReport, ...], tuple[int, int] | None]:
    """Return a report's `layers` and `multiply_adds`, for inputs like the batch `x`."""
    clone, macs = clone_model(network), None
    widths: dict[keras.Layer, tuple[int, int]] = {}
    if is_functional(clone):
        units = UnitGraph(clone, x)
        keep_mask, _ = find_live_units(units)
        macs = sum(units.macs.values()), count_macs(units, keep_mask)
        for layer, layer_units in units.layers.items():
            if layer_units.description.gated_dimension:
                mask = layer_units.get_mask(layer_units.description.cost_dimensions[-1], keep_mask)
                widths |= dict.fromkeys(traversal.list_layers(layer), (int(mask.sum()), len(mask)))
    rows = []
    seen_ids: set[int] = set()
    owners = (filter(traversal.get_own_weights, traversal.list_layers(m)) for m in (network, clone))
    for layer, cloned in zip(*owners, strict=True):
        weights = [w for w in traversal.get_own_weights(layer) if id(w) not in seen_ids]
        seen_ids.update(map(id, weights))
        if weights:
            name = (layer.path or layer.name).removeprefix(f"{network.name}/")
            width = getattr(layer, "units", None) or getattr(layer, "filters", None)
            arrays = [weight.numpy() for weight in weights]
            rows.append(
                _measure_weights(name, arrays, widths.get(cloned, width and (width, width)))
            )
    return tuple(rows), macs


def describe_fractions(amounts: Mapping[str, float], total: float, max_names: int = 5) -> str:
    """List the layers with the largest `amounts`, each with its fraction of `total`."""
    names = sorted((name for name in amounts if amounts[name]), key=lambda name: -amounts[name])
    text = ", ".join(f"'{name}' ({amounts[name] / total:.1%})" for name in names[:max_names])
    return f"layers {text}" + (f" and {len(names) - max_names} more" if names[max_names:] else "")


def _measure_weights(
    name: str, arrays: list[np.ndarray], units: tuple[int, int] | None
) -> LayerReport:
    num_weights, largest = sum(array.size for array in arrays), max(arrays, key=np.size)
    num_bytes = math.ceil(Encoder(arrays).count_bits() / 8)
    sparsity = 1 - sum(map(np.count_nonzero, arrays)) / num_weights
    return LayerReport(
        name, num_weights, num_bytes, sparsity, len(np.unique(largest[largest != 0])), units
    )


def _format_table(rows: list) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
