"""Priors over weights. Each is a `keras.regularizers.Regularizer`."""

from keras_bayesreg.regularizers.mixture import MixtureOfGaussiansPrior
from keras_bayesreg.regularizers.prior import CenteredPrior, GaussianPrior, LaplacePrior, Prior

__all__ = ["CenteredPrior", "GaussianPrior", "LaplacePrior", "MixtureOfGaussiansPrior", "Prior"]
