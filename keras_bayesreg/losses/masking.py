"""Applying Keras's masks and reductions to precomputed values."""

import keras
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import get_dtype


class _IdentityLoss(keras.losses.Loss):
    """Returns its first argument, to which `Loss.__call__` applies the mask of the second."""

    def call(self, values: Tensor, outputs: Tensor) -> Tensor:
        return values


def reduce_losses(values: Tensor, reduction: str | None, sample_weight: Tensor) -> Tensor:
    """Weight and reduce per-example losses, on any number of replicas."""
    return _IdentityLoss("reduced", reduction, get_dtype(values))(values, 0.0, sample_weight)


def apply_mask(values: Tensor, outputs: Tensor) -> Tensor:
    """Zero `values` at the steps that the Keras mask of `outputs` excludes, if it has one."""
    if len(values.shape) < len(outputs.shape) - 1:  # The steps are summed already.
        return values
    return _IdentityLoss("masked", None, get_dtype(values))(values, outputs)


def apply_sequence_mask(values: Tensor, outputs: Tensor) -> Tensor:
    """Apply the mask of `outputs` to all channels, if they have shape (batch, steps, channels)."""
    if len(outputs.shape) != 3:
        return values
    return values * apply_mask(ops.ones_like(values[..., 0]), outputs)[..., None]


def copy_mask(outputs: Tensor, values: Tensor) -> Tensor:
    """Return `values` with the Keras mask of `outputs`. Only a layer can propagate a mask."""
    return keras.layers.Activation(lambda _: values, autocast=False)(outputs)
