"""Models that change how a network trains, and two small classifiers."""

from keras_bayesreg.models.classifiers import convnet, lenet5
from keras_bayesreg.models.tangent_prop import TangentPropModel
from keras_bayesreg.regularizers.attachment import WithPriors

__all__ = ["TangentPropModel", "WithPriors", "convnet", "lenet5"]
