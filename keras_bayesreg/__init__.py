"""Priors, invariance and weight sharing for Keras 3, after Bishop's PRML 5.5 and 5.7."""

import importlib
import os
import sys
from types import ModuleType

# Only for the demo, which Python starts by importing this. TensorFlow reads it as it loads.
if sys.orig_argv[1:3] == ["-m", __name__]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from keras_bayesreg import callbacks, compression, layers, losses, models, penalties, regularizers
from keras_bayesreg._export import export
from keras_bayesreg.compression import compress
from keras_bayesreg.models import TangentPropModel
from keras_bayesreg.penalties import tangent_penalty
from keras_bayesreg.posterior import Posterior, negative_log_posterior
from keras_bayesreg.regularizers.attachment import with_prior
from keras_bayesreg.tuning import tune_transform

__version__ = "0.6.0"
__all__ = [
    "Posterior",
    "TangentPropModel",
    "callbacks",
    "compress",
    "compression",
    "export",
    "layers",
    "losses",
    "models",
    "negative_log_posterior",
    "penalties",
    "regularizers",
    "tangent_penalty",
    "tune_transform",
    "with_prior",
]


def __getattr__(name: str) -> ModuleType:
    # These need optional libraries, so they load on first use.
    if name in ("datasets", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
