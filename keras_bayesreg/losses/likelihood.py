"""The base class of likelihoods."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import (
    append_axes,
    cast_like,
    conform_targets,
    sum_per_example,
    to_numpy,
    upcast_to_float32,
)
from keras_bayesreg.losses.covariance import FactoredCovariance
from keras_bayesreg.losses.masking import apply_mask, reduce_losses


class Likelihood(keras.losses.Loss):
    """A density p(t | z) of the targets, given the network's output z.

    As a loss it gives −ln p(t | z), summed over an example's targets. Masked steps are left out.
    A sample weight may be given for each example, each step or each target.

    A custom likelihood defines `negative_log_prob`, `information` and `predict` with `keras.ops`.
    It then works in `compile`, `Posterior`, `EvidenceTuning` and `export`.

    Example:
        >>> class Waiting(kbr.losses.Likelihood):  # Exponential times, with a mean of exp(z).
        ...     def negative_log_prob(self, t, z):
        ...         return z + t * keras.ops.exp(-z)
        ...
        ...     def information(self, z):
        ...         return keras.ops.ones_like(z)
        ...
        ...     def predict(self, z, variance):
        ...         mean = keras.ops.exp(z)
        ...         return mean, mean**2 * variance, mean**2 * (1 + variance)
        >>> float(Waiting()([[2.0]], [[0.0]]))
        2.0
    """

    # The undocumented attributes and methods are overridden by the built-in families.
    keras_losses: ClassVar[tuple] = ()  # The equivalent Keras loss classes and functions.
    activation: Callable | None = None  # Maps z to the output that `keras_losses` expect.
    is_classifier = False
    min_target = -math.inf  # The lower bound of the support.
    precision: Any = None  # The noise precision β, in a family that has one.
    estimated = False  # Whether β is to be estimated from the data.

    def negative_log_prob(self, t: Tensor, z: Tensor) -> Tensor:
        """Return −ln p(t | z) for each target, with its constants."""
        raise NotImplementedError

    def information(self, z: Tensor) -> Tensor:
        """Return the Fisher information of each entry of z: E_t[∂²(−ln p) / ∂z²]."""
        raise NotImplementedError

    def predict(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a target's mean, that mean's variance, and the noise's, for an uncertain z."""
        raise NotImplementedError

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        # Keras would average over the steps that a mask or a weight refers to. They must be summed.
        terms = self.compute_terms(y_true, y_pred)
        if sample_weight is not None:
            weights = cast_like(sample_weight, terms)
            if len(weights.shape) > 1 and len(terms.shape) > 1:
                terms, sample_weight = terms * append_axes(weights, len(terms.shape)), None
        return reduce_losses(
            ops.cast(sum_per_example(terms), self.dtype), self.reduction, sample_weight
        )

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return sum_per_example(self.compute_terms(y_true, y_pred))

    def compute_terms(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        z = upcast_to_float32(y_pred)
        terms = self.negative_log_prob(self.convert_targets(y_true, z), z)
        if not ops.is_tensor(y_pred) or len(terms.shape) < 2:
            return terms
        return terms * apply_mask(ops.ones_like(terms[..., 0]), y_pred)[..., None]

    def convert_targets(self, t: Tensor, z: Tensor) -> Tensor:
        return conform_targets(t, z)

    def expand_weights(self, weights: Tensor) -> Tensor:
        # Convert weights that broadcast over the targets into weights that broadcast over z.
        return weights

    def validate_targets(self, t: np.ndarray, shape: tuple[int, ...]) -> None:
        pass

    def invert_activation(self, y: Tensor) -> Tensor:
        return y

    def apply_activation(self, z: Tensor) -> Tensor:
        return z if self.activation is None else self.activation(z)

    def get_reduced_shape(self, shape: tuple) -> tuple:
        # The sizes of the axes that the Keras loss averages over.
        return shape[1:]

    def count_labels(self, shape: tuple[int, ...]) -> float:
        # The number of labels in one example, whose z has this shape.
        return math.prod(self.get_reduced_shape((1, *shape))) if self.is_classifier else math.inf

    def multiply_by_fisher_root(self, z: Tensor, u: Tensor) -> Tensor:
        # Rᵀu, for an R whose RᵀR is the information matrix. `u` may have an axis before the batch.
        return ops.sqrt(self.information(z)) * u

    def sum_information(self, z: Tensor, weights: Tensor) -> np.ndarray:
        # Σ_n weights_n RᵀR, for z of shape (batch, C).
        return np.diag(to_numpy(weights * self.information(z)).sum(axis=0))

    def project_covariance(self, z: Tensor, covariance: FactoredCovariance) -> Tensor:
        # The `variance` argument of `predict`, shaped like z.
        return ops.reshape(covariance.compute_diagonal(), ops.shape(z))

    def compute_sample_mean(self, z: Tensor, delta: Tensor) -> Tensor:
        # The mean of the targets under one sample of the weights, which changes z by `delta`.
        if self.activation:
            return self.activation(z + delta)
        return self.predict(z + delta, ops.zeros_like(delta))[0]

    def compute_upper_correction(self, mean: Tensor, noise: Tensor, quantile: float) -> Tensor:
        # What a skewed or discrete family adds to the upper bound, mean + `quantile` · stddev.
        return 0.0

    def compute_log_normalizer(self, t: np.ndarray) -> np.ndarray | float:
        # The constant that `negative_log_prob` omits in order to equal the Keras loss.
        return 0.0
