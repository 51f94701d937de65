"""A regressor's error on new data, from cross-validation by retraining.

Training residuals say little about a network that can fit the noise, and its curvature has seen
the same noise. But a copy that is trained from a new initialization, until its training error is
as low, overfits about as much. Its error on the examples held out from it is the estimate.
"""

import dataclasses
import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._data import arrays, shuffling
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._types import Batch, Tensor
from keras_bayesreg._utils.tensor_ops import append_axes, map_non_none, to_numpy
from keras_bayesreg.posterior.functional_training import FunctionalTrainer, count_macs
from keras_bayesreg.posterior.jacobians import count_weights, get_trainable_weights
from keras_bayesreg.posterior.laplace import Laplace


@dataclasses.dataclass(frozen=True)
class RetrainingConfig:
    """Empirical constants of the retraining.

    They were tuned on 120 dense networks, on synthetic and UCI tables of 100 to 8,000 rows.

    Attributes:
        learning_rate: Adam's initial rate, which decays along a cosine.
        schedule_lengths: The steps of each attempt. The next is made only if one stays far above
            the model's training error.
        steps_per_check: How often the training error is compared with the model's.
        batch_size_range: The bounds on the batch size.
        max_step_macs: The multiply-adds of one step's forward pass, which lower the batch size.
        evaluation_batches: The size of an evaluation, in batches.
        num_folds: The folds of the cross-validation.
        min_held_out: No further fold is run once this many targets have been held out.
        max_steps: No further fold is run once this many steps have been taken.
        interpolation_ratio: Training stops at this ratio of the training to the held-out error.
        min_error_ratio: The model's training error over the copy's, below which it is no match.
    """

    learning_rate: float = 0.01
    schedule_lengths: tuple[int, ...] = (2500, 10_000)
    steps_per_check: int = 25
    batch_size_range: tuple[int, int] = (8, 128)
    max_step_macs: float = 3e8
    evaluation_batches: int = 8
    num_folds: int = 5
    min_held_out: int = 300
    max_steps: int = 5000
    interpolation_ratio: float = 0.002
    min_error_ratio: float = 0.25


_CONFIG = RetrainingConfig()


class Errors(NamedTuple):
    """Mean squared errors for each channel of the regression outputs, concatenated.

    Attributes:
        squared: Of the predicted mean.
        pearson: The same, in units of the predicted noise variance at a precision of 1.
    """

    squared: np.ndarray
    pearson: np.ndarray


class CrossValidator:
    """Measures the errors of a model's regression outputs, and of retrained copies.

    Args:
        laplace: The model.
        chunks: Its training data, in memory.

    Attributes:
        channel_counts: The number of channels in each output's targets.
        training_errors: The model's own.
    """

    def __init__(self, laplace: Laplace, chunks: list[Batch]) -> None:
        self._linearization, self._likelihood = laplace.linearization, laplace.likelihood
        self._num_macs = count_macs(self._likelihood)
        self._num_examples = sum(map(arrays.count_examples, chunks))
        self._batch_size = min(
            _CONFIG.batch_size_range[1],
            max(int(_CONFIG.max_step_macs / self._num_macs), 1),
            self._num_examples,
        )
        self._evaluation_size = min(
            _CONFIG.evaluation_batches * self._batch_size, self._num_examples
        )
        self._rng = np.random.default_rng(0)
        converted, sums = [], []
        for batch in laplace.split_batches(chunks):
            latents = self._linearization.compute_latents(arrays.convert_to_tensors(batch[0]))
            _, targets, weights = zip(*self._likelihood.attach_targets(latents, batch), strict=True)
            sums.append(self._sum_errors(latents, targets, weights))
            converted.append((batch[0], *map_non_none(ops.convert_to_numpy, (targets, weights))))
        self._chunks = arrays.concatenate_by_shape(converted)
        self.channel_counts = [t.shape[-1] if len(t.shape) > 1 else 1 for t in targets]
        self.training_errors = _average_errors(sums)

    def estimate_test_error(self) -> tuple[np.ndarray, float]:
        """Return the `Errors.pearson` to expect on new data, and how many targets were held out."""
        self._validate_feasible()
        trainer, estimates, num_held_out = FunctionalTrainer(self._linearization), [], 0
        self._evaluate_batch = backend.compile_inference(
            lambda values, x, t, w: self._sum_errors(trainer.compute_latents(values, x), t, w)
        )
        for fold in range(min(_CONFIG.num_folds, self._num_examples)):
            train, held_out = split_fold(self._chunks, fold)
            held_out = self._sample_for_evaluation(held_out)
            estimates.append(self._estimate_fold_test_error(trainer, train, held_out))
            num_held_out += sum(
                int(np.count_nonzero(w[0])) // np.size(estimates[0]) for *_, w in held_out
            )
            if num_held_out >= _CONFIG.min_held_out or trainer.num_steps >= _CONFIG.max_steps:
                break
        return np.maximum(np.mean(estimates, axis=0), self.training_errors.pearson), num_held_out

    def _estimate_fold_test_error(
        self, trainer: FunctionalTrainer, train: list, held_out: list
    ) -> np.ndarray:
        parts = self._sample_for_evaluation(train), held_out
        model_train, model_held_out = (
            self._evaluate_errors(trainer.trained_values, p) for p in parts
        )
        batches = shuffling.shuffle_batches(lambda: train, self._batch_size, self._rng, sys.maxsize)
        for num_steps in _CONFIG.schedule_lengths:
            rates = _CONFIG.learning_rate * np.cos(np.linspace(0, np.pi / 2, num_steps)) ** 2
            for step, values in enumerate(trainer.run_steps(batches, rates, self._rng), 1):
                if step % _CONFIG.steps_per_check == 0:
                    copy_train, copy_held_out = (
                        self._evaluate_errors(values, part) for part in parts
                    )
                    floor = _CONFIG.interpolation_ratio * copy_held_out.squared
                    goal = np.maximum(model_train.squared, floor)
                    if np.mean(np.log(copy_train.squared / goal)) <= 0:
                        break
            # The less a copy overfits, the more its held-out error follows its training error.
            exponent = np.minimum(copy_train.squared / copy_held_out.squared, 1)
            log_mismatch = np.mean(exponent * np.log(model_train.squared / copy_train.squared))
            if log_mismatch >= math.log(_CONFIG.min_error_ratio):
                # The model's own error on both parts cancels the sampling error of the split.
                correction = model_train.pearson / copy_train.pearson
                correction *= self.training_errors.pearson / model_held_out.pearson
                return copy_held_out.pearson * np.maximum(correction**exponent, 0.5)
        # Without a copy to measure, count each weight as a fitted parameter, as GCV does.
        num_weights = count_weights(get_trainable_weights(self._linearization.model))
        if 2 * num_weights < self._num_examples:
            return self.training_errors.pearson / (1 - num_weights / self._num_examples) ** 2
        raise self._make_error("a retrained copy stays far above its training error")

    def _validate_feasible(self) -> None:
        if self._num_macs > (limit := _CONFIG.max_step_macs / _CONFIG.batch_size_range[0]):
            raise self._make_error(
                f"it has {self._num_macs:,} multiply-adds an example, and the limit for "
                f"cross-validation is {limit:,.0f}"
            )
        if self._num_examples < 2 or get_fixed_batch_size(self._linearization.model):
            raise self._make_error("cross-validation needs two examples, and an open batch size")

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(
            f"The training data cannot tell the error of model '{self._linearization.model.name}' "
            f"on new data: {reason}. Pass `validation_data=(x_val, y_val)`, with examples that "
            "training did not use."
        )

    def _sample_for_evaluation(self, chunks: list) -> list:
        """Return random examples in batches of one size, padded with weights of 0."""
        fraction = min(1, self._evaluation_size / sum(map(arrays.count_examples, chunks)))
        batches = []
        for chunk in chunks:
            size = arrays.count_examples(chunk)
            indices = self._rng.permutation(size)[: math.ceil(fraction * size)]
            padded_size = math.ceil(self._evaluation_size / len(chunks))
            x, t, weights = arrays.slice_examples(chunk, np.resize(indices, padded_size))
            is_real = np.arange(padded_size) < len(indices)
            batches.append((x, t, [w * append_axes(is_real, w.ndim) for w in weights]))
        return batches

    def _evaluate_errors(self, values: tuple, batches: list) -> Errors:
        sums = (self._evaluate_batch(values, *arrays.convert_to_tensors(b)) for b in batches)
        return _average_errors(sums)

    def _sum_errors(self, latents: list[Tensor], targets: tuple, weights: tuple) -> Tensor:
        """Return the two sums of `Errors` and their divisor, with shape (3, channels)."""
        sums = []
        for output, z, t, w in zip(self._likelihood, latents, targets, weights, strict=True):
            if not output.family.is_classifier:
                mean, _, noise = output.family.predict(z, ops.zeros_like(z))
                squared = w * ops.square(t - mean)
                counts = ops.sign(w) if output.has_noise_precision else w
                terms = ops.stack([squared, squared / ops.maximum(noise, 1e-20), counts])
                num_channels = mean.shape[-1] if len(mean.shape) > 1 else 1
                sums.append(ops.sum(ops.reshape(terms, (3, -1, num_channels)), axis=1))
        return ops.concatenate(sums, axis=1)


def split_fold(chunks: list, fold: int) -> tuple[list, list]:
    """Return the training and held-out examples of one random fold."""
    sizes = list(map(arrays.count_examples, chunks))
    is_held_out = np.random.default_rng(0).permutation(sum(sizes)) % _CONFIG.num_folds == fold
    masks = list(zip(chunks, np.split(is_held_out, np.cumsum(sizes)[:-1]), strict=True))
    return (
        [arrays.slice_examples(chunk, ~mask) for chunk, mask in masks if not mask.all()],
        [arrays.slice_examples(chunk, mask) for chunk, mask in masks if mask.any()],
    )


def _average_errors(batch_sums: Iterable[Tensor]) -> Errors:
    sums = np.sum(list(map(to_numpy, batch_sums)), axis=0)
    return Errors(*np.maximum(sums[:2] / np.maximum(sums[2], 1e-30), 1e-30))
