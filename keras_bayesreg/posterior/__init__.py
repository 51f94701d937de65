"""The posterior over a network's weights: its evidence, and predictions with error bars."""

from keras_bayesreg.posterior.objective import negative_log_posterior
from keras_bayesreg.posterior.posterior import Posterior
from keras_bayesreg.posterior.predictive import Prediction

__all__ = ["Posterior", "Prediction", "negative_log_posterior"]
