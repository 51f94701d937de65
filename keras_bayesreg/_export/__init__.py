"""Exporting models and posteriors for inference, verified in each format's own runtime."""

from keras_bayesreg._export.api import export

__all__ = ["export"]
