"""Masking units during training, and measuring their importance.

Each unit's channels are multiplied by a gate wherever a layer sums over them. The importance of a
unit is the sum over examples of (∂loss / ∂gate)², an estimate of the loss that removing it adds.

Source: Theis et al., 2018; Molchanov et al., 2019.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model import hooks
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, convert_to_float
from keras_bayesreg.compression.distillation.stages import StageController
from keras_bayesreg.compression.distillation.student import Student
from keras_bayesreg.compression.pruning.config import CONFIG
from keras_bayesreg.compression.pruning.costs import count_macs
from keras_bayesreg.compression.pruning.selection import select_units
from keras_bayesreg.compression.pruning.slicing import zero_removed_units
from keras_bayesreg.compression.pruning.units import UnitGraph


class Gates(keras.Layer):
    """A gate on each unit of `units`, for batches of up to `batch_size` examples.

    Attributes:
        keep_mask: 1 for each unit that remains, and 0 for the others.
        importance: The accumulated importance of each unit.
        gradients: ∂loss / ∂gate for each example of the last step. The optimizer writes it.
    """

    def __init__(self, units: UnitGraph, batch_size: int) -> None:
        super().__init__(dtype="float32")
        self.units, num_units = units, len(units.is_fixed)
        self.keep_mask = self.add_weight((num_units,), "ones", trainable=False, autocast=False)
        self.importance = self.add_weight((num_units,), "zeros", trainable=False, autocast=False)
        self.gradients = self.add_weight(
            (batch_size, num_units), "zeros", autocast=False, overwrite_with_gradient=True
        )
        self.seed_generator = keras.random.SeedGenerator()
        self.built = True

    def apply_gates(self, batch_size: Tensor) -> contextlib.AbstractContextManager:
        """Record the last step's gradients, and return a context in which the layers are gated."""
        gradients = ops.convert_to_tensor(self.gradients.value)
        squares = ops.sum(ops.square(ops.stop_gradient(gradients)), axis=0)
        self.importance.assign(self.importance + squares)
        # The difference is zero, and its gradient is that of a gate for each example.
        probes = gradients - ops.stop_gradient(gradients)
        noise = keras.random.uniform(gradients.shape, -1.0, 1.0, "float32", self.seed_generator)
        gates = self.keep_mask * (1 + probes + 3**0.5 * CONFIG.gate_stddev * noise)[:batch_size]
        gated_inputs = {}
        for layer_units in self.units.layers.values():
            if dimension := layer_units.description.gated_dimension:
                id_arrays = layer_units.get_id_arrays(dimension)
                if removable := [ids for ids in id_arrays if not self.units.is_fixed[ids].all()]:
                    layer, axis = layer_units.description.get_gated_input()
                    num_rows = len(self.units.get_input_values(layer_units.nodes[0])[0])
                    gated_inputs[layer] = axis, removable, num_rows // self.units.num_examples

        def call_with_gates(layer: keras.Layer, call: Callable, x: Tensor, **kwargs: Any) -> Tensor:
            axis, id_arrays, rows_per_example = gated_inputs[layer]
            factors = functools.reduce(ops.multiply, (_take_columns(gates, i) for i in id_arrays))
            if rows_per_example > 1:  # After a reshape, as into windows.
                factors = ops.repeat(factors, rows_per_example, axis=0)
            shape = [-1] + [1] * (len(x.shape) - 1)
            shape[axis] = len(id_arrays[0])
            x = convert_to_float(x, layer.compute_dtype)
            return call(x * cast_like(ops.reshape(factors, shape), x), **kwargs)

        return hooks.intercept_calls(gated_inputs, call_with_gates)


class PruningController(StageController):
    """Closes the gates of the least important units, until the network costs `target_macs`."""

    def __init__(self, student: Student, target_macs: float) -> None:
        super().__init__(student, CONFIG.num_updates)
        self._gates, self._target_macs = student.gates, target_macs
        self._full_macs = count_macs(self._gates.units, self.get_keep_mask())

    def get_keep_mask(self) -> np.ndarray:
        return self._gates.keep_mask.numpy() > 0

    def update(self, previous_progress: float, progress: float) -> None:
        remaining = np.interp(progress, (CONFIG.warmup_fraction, 1), (1, 0))
        excess = (self._full_macs / self._target_macs) ** (remaining**CONFIG.schedule_power)
        accumulated = self._gates.importance.numpy()
        importance = accumulated + np.square(self._gates.gradients.numpy()).sum(axis=0)
        keep_mask = select_units(
            self._gates.units, self.get_keep_mask(), importance, excess * self._target_macs
        )
        self._gates.keep_mask.assign(keep_mask.astype("float32"))
        self._gates.importance.assign(CONFIG.importance_decay * accumulated)

    def finish(self) -> None:
        self.update(1.0, 1.0)

    def compute_network_weights(self) -> list[np.ndarray]:
        weights = self.student.compute_final_weights()
        return zero_removed_units(self._gates.units, self.get_keep_mask(), weights)


def _take_columns(matrix: Tensor, indices: np.ndarray) -> Tensor:
    """Slice where possible: the gradient of a gather is a scatter, which is far slower."""
    if (np.diff(indices) == 1).all():
        return matrix[:, int(indices[0]) : int(indices[-1]) + 1]
    return ops.take(matrix, indices, axis=1)
