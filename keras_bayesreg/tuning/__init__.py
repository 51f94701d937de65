"""Choosing a transform's standard deviations by the evidence of a Gaussian process."""

from keras_bayesreg.tuning.search import tune_transform

__all__ = ["tune_transform"]
