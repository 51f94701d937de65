"""Latent weights that are quantized in the forward pass, with straight-through gradients."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, to_numpy, upcast_to_float32
from keras_bayesreg.compression.distillation.config import CONFIG as DISTILLATION_CONFIG
from keras_bayesreg.compression.distillation.latents import (
    LatentWeight,
    add_offset,
    compute_nonzero_rms,
)
from keras_bayesreg.compression.quantization.codebooks import Codebook, round_mantissa
from keras_bayesreg.compression.quantization.config import CONFIG
from keras_bayesreg.regularizers import LaplacePrior
from keras_bayesreg.regularizers.mixture_ops import Mixture, compute_weight_gradients
from keras_bayesreg.regularizers.prior import FunctionRegularizer

_TABLE_SIZE = 4096  # The number of cells in the piecewise linear gradient of a mixture.
_STATE_OPTIONS = {"trainable": False, "autocast": False}


class CodebookWeight(LatentWeight):
    """A kernel under a mixture prior, which is quantized to a codebook.

    The mixture changes only between steps, so a step reads the prior's gradient from a table.

    Attributes:
        hardness: How far the forward pass moves from the latent weights to the quantized ones.
        group_penalty: The coefficient of a group lasso on the kernel's rows and columns.
    """

    def __init__(
        self, initial_value: np.ndarray, constraint: Any, num_components: int, keep_zeros: bool
    ) -> None:
        scale = compute_nonzero_rms(initial_value) or 1.0
        super().__init__(initial_value, scale, constraint, keep_zeros=keep_zeros)
        self.num_components = num_components
        self.edges = self.add_weight((num_components,), "zeros", **_STATE_OPTIONS)
        self.levels = self.add_weight((num_components + 1,), "zeros", **_STATE_OPTIONS)
        self.gradient_table = self.add_weight((_TABLE_SIZE + 1,), "zeros", **_STATE_OPTIONS)
        self.cells_per_unit = self.add_weight((), "zeros", **_STATE_OPTIONS)
        self.group_penalty = self.add_weight((), "zeros", **_STATE_OPTIONS)
        self.hardness = self.add_weight((), "ones", **_STATE_OPTIONS)
        self.value.regularizer = FunctionRegularizer(self._compute_surrogate_penalty)

    def set_codebook(self, codebook: Codebook) -> None:
        padding = (0, self.num_components + 1 - len(codebook.levels))
        self.edges.assign(np.pad(codebook.edges, padding, constant_values=np.inf))
        self.levels.assign(np.pad(codebook.levels, padding))

    def set_prior(self, mixture: Mixture, strength: float, max_magnitude: float) -> None:
        """Tabulate the gradient of `mixture` for latent values within ±`max_magnitude`."""
        grid = np.linspace(-max_magnitude, max_magnitude, _TABLE_SIZE + 1)
        grid, *parameters = (ops.convert_to_tensor(a, "float32") for a in (grid, *mixture))
        self.gradient_table.assign(strength * compute_weight_gradients(grid, Mixture(*parameters)))
        self.cells_per_unit.assign(_TABLE_SIZE / (2 * max_magnitude))

    def compute_training_weight(self) -> Tensor:
        state = _stop_gradients(self.value, self.edges, self.levels, self.hardness)
        scale = ops.convert_to_tensor(self.scale, "float32")
        return self.scale * self.value + _compute_quantization_offset(*state, scale)

    def compute_final_weight(self) -> Tensor:
        return _look_up_levels(*_stop_gradients(self.value, self.edges, self.levels))

    def _compute_surrogate_penalty(self, latent: Tensor) -> Tensor:
        """Return a term that has the penalty's gradient. Its value has no meaning."""
        state = self.value, self.gradient_table, self.cells_per_unit, self.group_penalty
        term = ops.sum(
            upcast_to_float32(latent) * _compute_penalty_gradient(*_stop_gradients(*state))
        )
        return term - ops.stop_gradient(term)


class UniformQuantizedWeight(LatentWeight):
    """A bias or gain, which is rounded to a grid. A weak Laplace prior zeroes unused entries."""

    def __init__(self, initial_value: np.ndarray, constraint: Any, relative_step: float) -> None:
        # A value such as 2,000 says nothing about how fine the grid must be. The offset takes it
        # over gradually, between one and two times `max_vector_value`.
        values = initial_value.astype("float64")
        offset = np.round(values * np.clip(np.abs(values) / CONFIG.max_vector_value - 1, 0, 1))
        scale = max(DISTILLATION_CONFIG.vector_scale, compute_nonzero_rms(values - offset) / 10)
        super().__init__(values, scale, constraint, offset, LaplacePrior(1e30, num_examples=1))
        self.step = 2.0 ** round(np.log2(relative_step * scale))
        self.hardness = self.add_weight((), "ones", **_STATE_OPTIONS)

    def compute_training_weight(self) -> Tensor:
        weight = super().compute_training_weight()
        return weight + ops.stop_gradient(self.hardness * (self.compute_final_weight() - weight))

    def compute_final_weight(self) -> Tensor:
        return add_offset(ops.round(self.value * (self.scale / self.step)) * self.step, self.offset)


class TiedWeight(LatentWeight):
    """A quantized kernel whose weights keep their codebook index, while the levels are trained."""

    def __init__(self, initial_value: np.ndarray) -> None:
        levels, indices = np.unique(
            np.append(initial_value.astype("float64"), 0.0), return_inverse=True
        )
        super().__init__(levels, compute_nonzero_rms(levels) / 10 or 1.0)
        self._is_nonzero = levels != 0
        # As floats: TensorFlow keeps int32 variables on the host, out of reach of XLA on a GPU.
        self.indices = self.add_weight(
            initial_value.shape,
            lambda shape, dtype: indices[:-1].reshape(shape).astype(dtype),
            **_STATE_OPTIONS,
        )

    def compute_training_weight(self) -> Tensor:
        levels = self.scale * self.value * cast_like(self._is_nonzero, self.value)
        return ops.take(levels, ops.cast(self.indices.value, "int32"))

    def compute_final_weight(self) -> Tensor:
        return round_mantissa(to_numpy(self.compute_training_weight()))


def _look_up_levels(latent: Tensor, edges: Tensor, levels: Tensor) -> Tensor:
    quantized = levels[0] + ops.zeros_like(latent)
    for j in range(edges.shape[0]):
        quantized = ops.where(latent > edges[j], levels[j + 1], quantized)
    return quantized


@backend.jit_kernel
def _compute_quantization_offset(
    latent: Tensor, edges: Tensor, levels: Tensor, hardness: Tensor, scale: Tensor
) -> Tensor:
    return hardness * (_look_up_levels(latent, edges, levels) - scale * latent)


@backend.jit_kernel
def _compute_penalty_gradient(
    latent: Tensor, table: Tensor, cells_per_unit: Tensor, group_penalty: Tensor
) -> Tensor:
    """Return the gradient of the mixture, plus that of the kernel's row and column norms."""
    position = ops.reshape(latent, (-1,)) * cells_per_unit + _TABLE_SIZE / 2
    cell = ops.clip(ops.cast(position, "int32"), 0, _TABLE_SIZE - 1)
    low, high = backend.take(table, cell), backend.take(table, cell + 1)
    mixture = ops.reshape(low + (high - low) * (position - cast_like(cell, position)), latent.shape)
    squares = ops.sum(ops.reshape(ops.square(latent), (-1, *latent.shape[-2:])), axis=0)
    inverse_norms = sum(
        1 / ops.sqrt(ops.sum(squares, axis, keepdims=True) + 1e-6) for axis in (0, 1)
    )
    return mixture + group_penalty * latent * inverse_norms


def _stop_gradients(*variables: keras.Variable) -> list[Tensor]:
    return [ops.stop_gradient(variable.value) for variable in variables]
