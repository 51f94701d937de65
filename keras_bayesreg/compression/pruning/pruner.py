"""Pruning a network to a budget of multiply-adds, by gradual removal and distillation."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np

from keras_bayesreg._model import traversal
from keras_bayesreg.compression.distillation.config import CONFIG as DISTILLATION_CONFIG
from keras_bayesreg.compression.distillation.distiller import Distiller
from keras_bayesreg.compression.distillation.latents import LatentWeight, compute_nonzero_rms
from keras_bayesreg.compression.distillation.stages import StageController
from keras_bayesreg.compression.distillation.student import LatentFactory, Student
from keras_bayesreg.compression.pruning.batch_norm import calibrate_batch_norms
from keras_bayesreg.compression.pruning.config import CONFIG
from keras_bayesreg.compression.pruning.costs import count_layer_macs
from keras_bayesreg.compression.pruning.gates import Gates, PruningController
from keras_bayesreg.compression.pruning.selection import find_minimal_mask
from keras_bayesreg.compression.pruning.slicing import SlicedModel
from keras_bayesreg.compression.pruning.slimming import has_same_outputs
from keras_bayesreg.compression.pruning.units import UnitGraph
from keras_bayesreg.compression.report import describe_fractions


def prune_units(
    distiller: Distiller, units: UnitGraph, speedup: float, num_steps: int
) -> list[np.ndarray]:
    """Return weights for the teacher's network that need `speedup` times fewer multiply-adds."""
    teacher, gated_steps = distiller.teacher, math.ceil(CONFIG.gated_fraction * num_steps)
    normalized_layers = _find_normalized_layers(units)

    gates = Gates(units, distiller.data.batch_size)
    make_latent = _make_latent_factory(normalized_layers, distiller.max_rate_multiplier)
    student = Student(
        teacher, teacher.network, calibrate_batch_norms(teacher), make_latent, gates=gates
    )
    pruning = PruningController(student, sum(units.macs.values()) / speedup)
    weights = distiller.train(pruning, gated_steps, "Removing units", final_rate_fraction=1.0)

    sliced = SlicedModel(units, pruning.get_keep_mask())
    normalized_layers = [sliced.replacements.get(layer, layer) for layer in normalized_layers]
    make_latent = _make_latent_factory(normalized_layers, distiller.max_rate_multiplier)
    student = Student(teacher, sliced.model, sliced.gather_weights(weights), make_latent)
    controller = _SlicedController(
        student, functools.partial(sliced.scatter_weights, full_weights=weights)
    )
    return distiller.train(
        controller, max(1, num_steps - gated_steps), "Training the remaining units"
    )


def validate_speedup(units: UnitGraph, speedup: float) -> None:
    """Raise unless the network can be rebuilt with `speedup` times fewer multiply-adds."""
    full_macs, minimal_mask = sum(units.macs.values()), find_minimal_mask(units)
    if not full_macs:
        raise ValueError(f"Cannot reach speedup={speedup}: the model has no multiply-adds.")
    layer_macs = count_layer_macs(units, minimal_mask)
    if (min_macs := sum(layer_macs.values())) * speedup > full_macs:
        raise ValueError(
            f"Cannot reach speedup={speedup}: the maximum is {full_macs / min_macs:.3g}. With one "
            f"unit left in each prunable layer, {min_macs / full_macs:.1%} of the multiply-adds "
            f"remain, in {describe_fractions(layer_macs, full_macs)}."
        )
    if not has_same_outputs(units.outputs, units):
        raise ValueError(
            f"Model '{units.model.name}' computes other outputs once its custom layers are "
            "replaced by their sublayers. Name those whose `call` branches on values in `keep`."
        )
    SlicedModel(units, minimal_mask)  # A layer that rejects fewer channels raises here.


class _SlicedController(StageController):
    def __init__(self, student: Student, scatter_weights: Callable) -> None:
        super().__init__(student)
        self._scatter_weights = scatter_weights

    def compute_network_weights(self) -> list[np.ndarray]:
        return self._scatter_weights(self.student.compute_final_weights())


def _make_latent_factory(
    normalized_layers: list[keras.Layer], max_multiplier: float
) -> LatentFactory:
    """Scale each latent weight so that its steps are proportional to the size of its values."""
    normalized_ids = {id(weight) for layer in normalized_layers for weight in layer.weights}

    def make_latent(variable: keras.Variable, value: np.ndarray) -> LatentWeight:
        multiplier = CONFIG.normalized_rate_multiplier if id(variable) in normalized_ids else 1.0
        is_matrix = traversal.is_float_matrix(variable)
        size = (
            (compute_nonzero_rms(value) or 1.0) if is_matrix else DISTILLATION_CONFIG.vector_scale
        )
        is_merged = variable.name == "lora_kernel_b"  # Its zeros keep removed units removed.
        scale = min(multiplier, max_multiplier) * size
        return LatentWeight(value, scale, variable.constraint, keep_zeros=is_merged)

    return make_latent


def _find_normalized_layers(units: UnitGraph) -> list[keras.Layer]:
    """Return the `BatchNormalization` layers, and the layers whose output they read."""
    nodes = units.graph.nodes
    batch_norms = [
        node for node in nodes if isinstance(node.operation, keras.layers.BatchNormalization)
    ]
    input_ids = {id(node.inputs[0]) for node in batch_norms}
    operations = [
        node.operation for node in nodes if node in batch_norms or id(node.result) in input_ids
    ]
    return [operation for operation in operations if isinstance(operation, keras.Layer)]
