"""The trainable variables behind a student's weights."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like


class LatentWeight(keras.Layer):
    """A weight tensor as `offset` + `scale` × `value`, where `value` is trained.

    Adam's step does not depend on the gradient's size, so `scale` multiplies the learning rate.

    Args:
        initial_value: The weight to start from.
        scale: The weight per unit of `value`.
        constraint: The weight's Keras constraint, if any.
        offset: The weight at `value` = 0.
        regularizer: A regularizer of `value`.
        keep_zeros: Whether zeros in `initial_value` stay zero.
    """

    def __init__(
        self,
        initial_value: np.ndarray,
        scale: float,
        constraint: Any = None,
        offset: Any = 0.0,
        regularizer: Any = None,
        keep_zeros: bool = False,
    ) -> None:
        super().__init__(dtype="float32")
        self.scale, self.offset, self.prior = scale, offset, regularizer
        start = (initial_value.astype("float64") - offset) / scale
        constraint = constraint and _RescaledConstraint(constraint, scale, offset)
        self.value = self.add_weight(
            start.shape,
            lambda shape, dtype: start,
            autocast=False,
            regularizer=regularizer,
            constraint=_SparsityConstraint(start != 0, constraint) if keep_zeros else constraint,
        )
        self.built = True

    def compute_training_weight(self) -> Tensor:
        """Return the weight for the forward pass."""
        return add_offset(self.scale * self.value, self.offset)

    def compute_final_weight(self) -> Tensor:
        """Return the weight to store."""
        return self.compute_training_weight()


def add_offset(values: Tensor, offset: Any) -> Tensor:
    return values + cast_like(offset, values) if np.any(offset) else values


def compute_nonzero_rms(values: np.ndarray) -> float:
    """Return the root mean square of the non-zero values, or 0 if there are none."""
    return float(
        np.sqrt(np.square(values, dtype="float64").sum() / max(1, np.count_nonzero(values)))
    )


class _RescaledConstraint(keras.constraints.Constraint):
    def __init__(self, constraint: Any, scale: float, offset: Any) -> None:
        self.constraint, self.scale, self.offset = constraint, scale, offset

    def __call__(self, latent: Tensor) -> Tensor:
        weight = self.constraint(add_offset(latent * self.scale, self.offset))
        return add_offset(weight, -self.offset) / self.scale


class _SparsityConstraint(keras.constraints.Constraint):
    def __init__(self, is_nonzero: np.ndarray, constraint: Any) -> None:
        self.is_nonzero, self.constraint = is_nonzero, constraint

    def __call__(self, latent: Tensor) -> Tensor:
        latent = self.constraint(latent) if self.constraint else ops.convert_to_tensor(latent)
        return ops.where(self.is_nonzero, latent, 0.0)
