"""Losses that are negative log likelihoods. Keras's own serve for labels and counts."""

from keras_bayesreg.losses.gaussian import GaussianLikelihood, HeteroscedasticLikelihood
from keras_bayesreg.losses.likelihood import Likelihood

__all__ = ["GaussianLikelihood", "HeteroscedasticLikelihood", "Likelihood"]
