"""Real targets with Gaussian noise."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Config, Tensor
from keras_bayesreg._utils.tensor_ops import (
    cast_like,
    conform_targets,
    get_dtype,
)
from keras_bayesreg._utils.validation import validate_positive
from keras_bayesreg.losses.likelihood import Likelihood


@keras.saving.register_keras_serializable("keras_bayesreg")
class GaussianLikelihood(Likelihood):
    """The negative log likelihood of Gaussian noise, normalized and summed over outputs.

        −ln N(t | y, 1/β) = Σ_k [ β_k (y_k − t_k)² + ln(2π/β_k) ] / 2

    The steps of a sequence are summed too, except masked ones. A sample weight multiplies
    the precision of its targets, so a measurement with a known error s has the weight 1/s².

    Args:
        precision: β, the inverse variance of the noise: one number, or one for each entry of the
            last axis. If it is None, training starts at 1, and `Posterior` estimates it for
            each output. Assigning to `.precision` takes effect at the next step.

    Example:
        >>> round(float(kbr.losses.GaussianLikelihood(1.0)([[0.0]], [[0.0]])), 4)  # ln(2π) / 2
        0.9189

    Source: PRML 5.12.
    """

    keras_losses = (keras.losses.MeanSquaredError, keras.losses.mean_squared_error)

    def __init__(self, precision: Any = None, **kwargs: Any) -> None:
        super().__init__(**{"name": "gaussian_likelihood", **kwargs})
        self._mutable = _MutablePrecisions()
        self.precision = 1.0 if precision is None else precision
        self.estimated = precision is None

    @property
    def precision(self) -> Any:
        """β, as a float, or as an array with one entry for each output."""
        return self._beta.item() if self._beta.size == 1 else self._beta.copy()

    @precision.setter
    def precision(self, value: Any) -> None:
        self._beta = np.atleast_1d(validate_positive("precision", value, max_ndim=1))
        self._mutable.assign(self._beta)
        self.estimated = False

    def assign_estimate(self, value: Any) -> None:
        # Unlike an assignment to `precision`, this leaves β open to further estimation.
        self.precision, self.estimated = value, True

    def negative_log_prob(self, t: Tensor, z: Tensor) -> Tensor:
        beta = self._mutable.read(self._beta, z)
        return (beta * ops.square(z - t) + ops.log(2 * math.pi / beta)) / 2

    def information(self, z: Tensor) -> Tensor:
        return ops.ones_like(z) * cast_like(broadcast_precision(self._beta, count_channels(z)), z)

    def predict(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return z, variance, 1 / self.information(z)

    def get_config(self) -> Config:
        precision = np.asarray(self.precision).tolist()
        return {**super().get_config(), "precision": precision, "estimated": self.estimated}

    @classmethod
    def from_config(cls, config: Config) -> GaussianLikelihood:
        loss = cls(**{key: value for key, value in config.items() if key != "estimated"})
        loss.estimated = config.get("estimated", False)
        return loss

    # With these two methods, a weights file such as `BackupAndRestore`'s holds a tuned β too.
    def save_own_variables(self, store: Any) -> None:
        store["precision"], store["estimated"] = self.precision, int(self.estimated)

    def load_own_variables(self, store: Any) -> None:
        if "precision" in (keys := list(store.keys())):
            self.precision = store["precision"][()]
            self.estimated = "estimated" in keys and bool(store["estimated"][()])


@keras.saving.register_keras_serializable("keras_bayesreg")
class HeteroscedasticLikelihood(Likelihood):
    """Gaussian noise whose standard deviation depends on the input. The network predicts it.

        −ln N(t | μ, σ²) = Σ_k [ (μ_k − t_k)² / σ_k² + ln 2πσ_k² ] / 2

    For D targets the last layer has 2D units and no activation: first each μ, then each ln σ.

    Example:
        >>> round(float(kbr.losses.HeteroscedasticLikelihood()([[1.0]], [[0.0, 0.0]])), 4)
        1.4189

    Source: Nix and Weigend, 1994.
    """

    def convert_targets(self, t: Tensor, z: Tensor) -> Tensor:
        return conform_targets(t, _split_outputs(z)[0])

    def expand_weights(self, weights: Tensor) -> Tensor:
        return weights if weights.shape[-1] == 1 else ops.concatenate([weights] * 2, axis=-1)

    def negative_log_prob(self, t: Tensor, z: Tensor) -> Tensor:
        mean, log_sigma = _split_outputs(z)
        return (
            ops.square((mean - t) * ops.exp(-log_sigma)) / 2 + log_sigma + math.log(2 * math.pi) / 2
        )

    def information(self, z: Tensor) -> Tensor:
        _, log_sigma = _split_outputs(z)
        return ops.concatenate([ops.exp(-2 * log_sigma), 2 * ops.ones_like(log_sigma)], axis=-1)

    def predict(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_sigma = _split_outputs(z)
        return mean, _split_outputs(variance)[0], ops.exp(2 * log_sigma)


class _MutablePrecisions:
    """β in a form that compiled steps can read: one array for each number of channels."""

    def __init__(self) -> None:
        self._arrays: dict[int, Any] = {}

    def assign(self, beta: np.ndarray) -> None:
        for size, array in self._arrays.items():
            array.assign(broadcast_precision(beta, size))

    def read(self, beta: np.ndarray, z: Tensor) -> Tensor:
        if (size := count_channels(z)) not in self._arrays:
            self._arrays[size] = backend.MutableArray(broadcast_precision(beta, size))
        return self._arrays[size].read(get_dtype(z))


def count_channels(z: Tensor) -> int:
    """Return the size of the last axis of a batch, or 1 if it holds scalars."""
    return (z.shape[-1] or 1) if len(z.shape) > 1 else 1


def broadcast_precision(beta: np.ndarray, size: int) -> np.ndarray:
    """Return `beta` with one entry for each of `size` channels."""
    if beta.size not in (1, size):
        raise ValueError(
            f"`precision` must be one number, or one for each of the {size} outputs. "
            f"Received: precision={beta.tolist()}"
        )
    return beta * np.ones(size)


def _split_outputs(z: Tensor) -> tuple[Tensor, Tensor]:
    if len(z.shape) < 2 or z.shape[-1] % 2:
        raise ValueError(
            "HeteroscedasticLikelihood needs two outputs for each target: a mean and a noise "
            f"level. Received outputs of shape {tuple(z.shape)}."
        )
    return z[..., : z.shape[-1] // 2], z[..., z.shape[-1] // 2 :]
