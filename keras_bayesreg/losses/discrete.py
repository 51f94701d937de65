"""Labels and counts: the likelihoods behind Keras's cross-entropy and Poisson losses."""

import math

import keras
import numpy as np
from keras import ops
from scipy import special

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, conform_targets, to_numpy
from keras_bayesreg.losses.covariance import FactoredCovariance
from keras_bayesreg.losses.likelihood import Likelihood

_UNIFORM_WEIGHT = 0.01  # Keeps the division in `project_covariance` accurate in float32.


class Binary(Likelihood):
    """Independent binary labels, with the logits z."""

    keras_losses = (keras.losses.BinaryCrossentropy, keras.losses.binary_crossentropy)
    activation = staticmethod(keras.activations.sigmoid)
    is_classifier = True

    def negative_log_prob(self, t: Tensor, z: Tensor) -> Tensor:
        return ops.softplus(z) - t * z

    def information(self, z: Tensor) -> Tensor:
        return ops.sigmoid(z) * ops.sigmoid(-z)

    def predict(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kappa = _compute_kappa(variance)
        p = ops.sigmoid(kappa * z)
        return p, p * (1 - p) * (1 - kappa), ops.zeros_like(p)

    def invert_activation(self, y: Tensor) -> Tensor:
        return ops.log(ops.maximum(y, 1e-15)) - ops.log(ops.maximum(1 - y, 1e-7))

    def validate_targets(self, t: np.ndarray, shape: tuple[int, ...]) -> None:
        if t.min() < 0 or t.max() > 1:
            raise ValueError(f"Binary targets must lie in [0, 1]. Received: {t.min()} to {t.max()}")

    def find_errors(self, t: Tensor, z: Tensor) -> Tensor:
        return (t > 0.5) != (z > 0)


class Categorical(Likelihood):
    """One of the classes on the last axis, with the logits z. Labels are indices or one-hot."""

    keras_losses = (
        keras.losses.CategoricalCrossentropy,
        keras.losses.categorical_crossentropy,
        keras.losses.SparseCategoricalCrossentropy,
        keras.losses.sparse_categorical_crossentropy,
    )
    activation = staticmethod(keras.activations.softmax)
    is_classifier = True

    def convert_targets(self, t: Tensor, z: Tensor) -> Tensor:
        if is_one_hot(t, z):
            return conform_targets(t, z)
        return cast_like(conform_targets(t, z[..., :1]) == cast_like(np.arange(z.shape[-1]), z), z)

    def negative_log_prob(self, t: Tensor, z: Tensor) -> Tensor:
        return -t * ops.log_softmax(z)

    def multiply_by_fisher_root(self, z: Tensor, u: Tensor) -> Tensor:
        p = ops.softmax(z)  # The rows of R are √p_c (e_c − p).
        u = ops.sqrt(p) * u
        return u - p * ops.sum(u, axis=-1, keepdims=True)

    def sum_information(self, z: Tensor, weights: Tensor) -> np.ndarray:
        p = special.softmax(to_numpy(z), axis=1)
        weighted = to_numpy(weights) * p
        return np.diag(weighted.sum(axis=0)) - weighted.T @ p

    def project_covariance(self, z: Tensor, covariance: FactoredCovariance) -> Tensor:
        # For each class k, Var(z_k − z_j) averaged over the classes j ≠ k by their probability.
        p = ops.reshape(ops.softmax(z), (-1, z.shape[-1]))
        q = (1 - _UNIFORM_WEIGHT) * p + _UNIFORM_WEIGHT / z.shape[-1]
        return ops.reshape(covariance.compute_difference_variances(q) / (1 - q), ops.shape(z))

    def predict(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Each class's margin to the largest logit is moderated by its own variance.
        kappa = _compute_kappa(variance)
        p = ops.softmax(kappa * (z - ops.max(z, axis=-1, keepdims=True)))
        return p, p * (1 - p) * (1 - kappa), ops.zeros_like(p)

    def invert_activation(self, y: Tensor) -> Tensor:
        return ops.log(ops.maximum(y, 1e-15))

    def get_reduced_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:-1]

    def validate_targets(self, t: np.ndarray, shape: tuple[int, ...]) -> None:
        if t.shape != shape and not (is_valid := np.isin(t, np.arange(shape[-1]))).all():
            raise ValueError(
                f"Labels must be integers from 0 to {shape[-1] - 1}. Received: {t[~is_valid][0]}"
            )

    def find_errors(self, t: Tensor, z: Tensor) -> Tensor:
        return ops.argmax(t, axis=-1) != ops.argmax(z, axis=-1)


class Poisson(Likelihood):
    """Counts, whose rate the network outputs. z is its logarithm."""

    keras_losses = (keras.losses.Poisson, keras.losses.poisson)
    activation = staticmethod(keras.activations.exponential)
    min_target = 0.0

    def negative_log_prob(self, t: Tensor, z: Tensor) -> Tensor:
        return ops.exp(z) - t * z

    def compute_upper_correction(self, mean: Tensor, noise: Tensor, quantile: float) -> Tensor:
        # The Cornish-Fisher term for skewness and half a count, in units of the dispersion.
        return noise / ops.maximum(mean, 1e-30) * (max(quantile**2 - 1, 0) / 6 + 0.5)

    def compute_log_normalizer(self, t: np.ndarray) -> np.ndarray:
        return special.gammaln(t + 1)

    def information(self, z: Tensor) -> Tensor:
        return ops.exp(z)

    def predict(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The rate has the Gamma density whose logarithm has this mode and curvature.
        rate = ops.exp(z)
        return rate, ops.square(rate) * variance, rate

    def invert_activation(self, y: Tensor) -> Tensor:
        return ops.log(ops.maximum(y, 1e-15))

    def validate_targets(self, t: np.ndarray, shape: tuple[int, ...]) -> None:
        if t.min() < 0:
            raise ValueError(f"Counts must not be negative. Received: {t.min()}")


def is_one_hot(t: Tensor, y: Tensor) -> bool:
    """Return whether categorical targets hold a value for each class, and not an index."""
    return len(t.shape) == len(y.shape) and t.shape[-1] == y.shape[-1]


def _compute_kappa(variance: Tensor) -> Tensor:
    """Return the factor by which a logit's variance moderates it (PRML 4.154)."""
    return ops.rsqrt(1 + math.pi / 8 * variance)
