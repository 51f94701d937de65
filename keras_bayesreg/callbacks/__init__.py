"""Callbacks for `fit`."""

from keras_bayesreg.callbacks.evidence_tuning import EvidenceTuning
from keras_bayesreg.callbacks.mixture_history import MixtureHistory

__all__ = ["EvidenceTuning", "MixtureHistory"]
