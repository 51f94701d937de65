"""Making models small, and a file format in which they stay small."""

from keras_bayesreg.compression.api import RatioNotReached, compress
from keras_bayesreg.compression.pruning.slimming import slim
from keras_bayesreg.compression.report import LayerReport, Report
from keras_bayesreg.compression.serialization.weights_file import load_weights, save_weights

__all__ = [
    "LayerReport",
    "RatioNotReached",
    "Report",
    "compress",
    "load_weights",
    "save_weights",
    "slim",
]
