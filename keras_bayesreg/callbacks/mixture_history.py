"""Recording a mixture prior during `fit`."""

import keras

from keras_bayesreg._model import traversal
from keras_bayesreg.regularizers import MixtureOfGaussiansPrior


class MixtureHistory(keras.callbacks.Callback):
    """Record a mixture prior before training and after each epoch, for `kbr.plot.mixture_history`.

    Args:
        prior: The prior to record.

    Attributes:
        means: μ, as a list with one array for each record.
        stddevs: σ, likewise.
        mixing: π, likewise.
    """

    def __init__(self, prior: MixtureOfGaussiansPrior) -> None:
        super().__init__()
        if not isinstance(prior, MixtureOfGaussiansPrior):
            raise ValueError(
                f"`prior` must be a MixtureOfGaussiansPrior. Received: prior={prior!r}"
            )
        self.prior = prior
        self.means, self.stddevs, self.mixing = [prior.means], [prior.stddevs], [prior.mixing]

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        # Reading `self.model` also synchronizes the variables on JAX.
        if not any(prior is self.prior for prior in traversal.find_priors(self.model)):
            raise ValueError(
                f"`prior` must belong to the model in training. '{self.prior.name}' is not part of "
                f"model '{self.model.name}'."
            )
        self.means.append(self.prior.means)
        self.stddevs.append(self.prior.stddevs)
        self.mixing.append(self.prior.mixing)
