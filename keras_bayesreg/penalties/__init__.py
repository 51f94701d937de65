"""Penalties on a model's response to a transform, and measures of its invariance."""

from keras_bayesreg.penalties.api import (
    average_error,
    tangent_penalty,
    taylor_penalty,
    tikhonov_penalty,
)
from keras_bayesreg.penalties.diagnostics import error_curve, sensitivity

__all__ = [
    "average_error",
    "error_curve",
    "sensitivity",
    "tangent_penalty",
    "taylor_penalty",
    "tikhonov_penalty",
]
