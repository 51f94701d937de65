"""The predictive distribution, as functions of tensors that can also be exported."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_bayesreg._data import arrays
from keras_bayesreg._types import Batch, Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, to_numpy
from keras_bayesreg.losses.likelihood import Likelihood
from keras_bayesreg.posterior.jacobians import Jacobian
from keras_bayesreg.posterior.laplace import Laplace


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A predictive distribution. Each attribute has the structure of the network's outputs.

    Attributes:
        mean: The expected target, or a classifier's probabilities.
        variance: The variance of a new target, noise included. For a classifier, the variance of
            each probability.
        model_variance: The part of `variance` that more data would remove: it excludes the noise.
    """

    mean: Nest
    variance: Nest
    model_variance: Nest


class Calibration(NamedTuple):
    """The factors that calibrate one output. The defaults give the textbook prediction.

    Attributes:
        variance_scale: Multiplies the variance of z.
        noise_scale: Multiplies the variance of the noise, for each channel.
        temperature: Divides a classifier's logits.
    """

    variance_scale: float = 1.0
    noise_scale: np.ndarray | float = 1.0
    temperature: float = 1.0


class OutputPredictor(NamedTuple):
    """Turns the mean and variance of one output's z into those of its targets."""

    family: Likelihood
    noise_precision: np.ndarray
    calibration: Calibration = Calibration()

    def compute_moments(self, z: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the targets' mean, the variance of that mean, and the noise's variance."""
        variance_scale, noise_scale, temperature = self.calibration
        z = z if temperature == 1 else z * (1 / temperature)
        mean, model_variance, noise = self.family.predict(z, variance_scale * variance)
        return mean, model_variance, noise * cast_like(noise_scale / self.noise_precision, noise)


class LatentDistribution:
    """The Gaussian over each output's z, at the precisions of the time of construction.

    Args:
        laplace: A fitted approximation.
        embed_weights: Whether to hold the weights as arrays, which an exported graph embeds.
    """

    def __init__(self, laplace: Laplace, embed_weights: bool = False) -> None:
        linearization = laplace.linearization
        if embed_weights:
            values = {id(v): linearization.get_value(v) for v in linearization.model.variables}
            linearization = dataclasses.replace(linearization, values=values)
        self._linearization, self._covariance_fn = linearization, laplace.make_covariance_function()

    def __call__(self, x: Nest) -> list[tuple[Tensor, Tensor]]:
        """Return each output's z, and the variance that its likelihood takes (PRML 5.172)."""
        return self.compute_with_jacobian(x)[0]

    def compute_with_jacobian(self, x: Nest) -> tuple[list[tuple[Tensor, Tensor]], Jacobian]:
        """Return the result of a call, and the `Jacobian` that it used."""
        likelihood = self._linearization.likelihood
        latents, compute_jacobian = self._linearization.linearize(x)
        covariances = [covariance := self._covariance_fn(jacobian := compute_jacobian(None))]
        if len(latents) > 1:
            covariances = list(map(covariance.select_outputs, likelihood.get_columns()))
        outputs = zip(likelihood, latents, covariances, strict=True)
        return [(z, o.family.project_covariance(z, c)) for o, z, c in outputs], jacobian


class PredictionRows(NamedTuple):
    """One output on labeled data, with a row for each example, step or pixel that has a target.

    Attributes:
        z: With shape (rows, channels), like `variance`, `t` and `weights`.
        example_indices: The example that each row belongs to.
        features: The input of the last layer, with shape (rows, inputs), or with no columns.
    """

    z: np.ndarray
    variance: np.ndarray
    t: np.ndarray
    weights: np.ndarray
    example_indices: np.ndarray
    features: np.ndarray

    def compute_moments(self, predictor: OutputPredictor) -> list[np.ndarray]:
        tensors = map(ops.convert_to_tensor, (self.z, self.variance))
        return list(map(to_numpy, predictor.compute_moments(*tensors)))


def collect_rows(
    laplace: Laplace, batches: Iterable[Batch], max_positions: int, with_features: bool = False
) -> list[PredictionRows]:
    """Predict on `batches`, and keep a random `max_positions` rows of each example at most."""
    distribution, rng = LatentDistribution(laplace), np.random.default_rng(0)
    parts: list[list[PredictionRows]] = [[] for _ in laplace.likelihood]
    num_examples = 0
    for batch in laplace.split_batches(batches):
        moments, jacobian = distribution.compute_with_jacobian(arrays.convert_to_tensors(batch[0]))
        labeled = laplace.likelihood.attach_targets([z for z, _ in moments], batch)
        batch_size = arrays.count_examples(batch)
        for part, (z, variance), (_, t, weights) in zip(parts, moments, labeled, strict=True):
            z, variance, t, weights = map(_convert_to_rows, (z, variance, t, weights))
            features = z[:, :0]
            if with_features:
                [(a, _)] = jacobian.layer_io.values()
                features = _convert_to_rows(a)
            is_labeled = weights.any(axis=1).reshape(batch_size, -1)
            order = np.argsort(rng.random(is_labeled.shape) - is_labeled, axis=1)[:, :max_positions]
            indices = (order + is_labeled.shape[1] * np.arange(batch_size)[:, None]).ravel()
            indices = indices[is_labeled.ravel()[indices]]
            examples = num_examples + np.arange(len(z)) // is_labeled.shape[1]
            columns = z, variance, t, weights, examples, features
            part.append(PredictionRows(*(column[indices] for column in columns)))
        num_examples += batch_size
    return [PredictionRows(*map(np.concatenate, zip(*part, strict=True))) for part in parts]


def _convert_to_rows(tensor: Tensor) -> np.ndarray:
    array = ops.convert_to_numpy(tensor)
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
