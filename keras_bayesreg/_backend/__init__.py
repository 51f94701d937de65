"""The only package that names a Keras backend. `backend` is the module of the active one."""

import importlib
from typing import TYPE_CHECKING

import keras

from keras_bayesreg._backend.interface import Backend

if TYPE_CHECKING:  # mypy checks each module against the protocol.
    from keras_bayesreg._backend import jax, tensorflow, torch

    _IMPLEMENTATIONS: tuple[Backend, ...] = (jax, tensorflow, torch)

if (_name := keras.config.backend()) not in ("tensorflow", "jax", "torch"):
    raise ValueError(
        f"`KERAS_BACKEND` must be tensorflow, jax or torch. Received: KERAS_BACKEND={_name!r}"
    )
backend: Backend = importlib.import_module(f"{__name__}.{_name}")
