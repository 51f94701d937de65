"""Scheduling the pseudo-labeling of unlabeled examples during `fit`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._data.shuffling import shuffle_batches
from keras_bayesreg._types import Nest
from keras_bayesreg.models.config import UNLABELED
from keras_bayesreg.models.labeler import WindowLabeler

_MAX_PREFETCH = 4  # The batches that TensorFlow may have read ahead of the current step.


class RelabelingCallback(keras.callbacks.Callback):
    """Pseudo-labels one window after another between steps, and serves batches of the latest.

    The run starts with a warm-up on the labeled examples, in which the unlabeled ones have weight
    0. The weight then rises linearly to 1.

    Args:
        labeler: Computes the pseudo-labels of a window.
        windows: The windows of unlabeled inputs.
        num_unlabeled: The number of unlabeled examples, if they are arrays.
        batch_size: The number of unlabeled examples in a step.
        steps_per_epoch: The length of an epoch.
        epochs: The index of the last epoch, as for `fit`.
        rng: Shuffles each window.
    """

    def __init__(
        self,
        labeler: WindowLabeler,
        windows: Iterator[list[Nest]],
        num_unlabeled: int | None,
        batch_size: int,
        steps_per_epoch: int,
        epochs: int,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self._labeler, self._batch_size, self._rng = labeler, batch_size, rng
        self._num_unlabeled, self._steps_per_epoch = num_unlabeled, steps_per_epoch
        num_steps = steps_per_epoch * epochs
        self._warmup_steps = min(
            UNLABELED.warmup_steps, int(UNLABELED.max_warmup_fraction * num_steps)
        )
        self._first_step = self._step = 0  # In the run, and in this call of `fit`.
        self._next_labeling, self._steps_per_call = math.inf, 1
        window = next(windows)
        self._windows = itertools.chain([window], windows)
        placeholders = labeler.make_placeholders(sum(map(arrays.count_examples, window)))
        # The batches before a stream index, and those from it on.
        self._schedule = self._shuffle_window(window, placeholders), math.inf, iter(())

    def start_run(self, epoch: int, steps_per_execution: int) -> None:
        """Schedule the first labeling. If it is due, run it now, before `fit` prefetches."""
        self._first_step = epoch * self._steps_per_epoch
        self._steps_per_call = steps_per_execution
        num_calls = max(self._warmup_steps - self._first_step, 0) // steps_per_execution
        self._next_labeling = num_calls * steps_per_execution
        if not num_calls:
            self._label_next_window()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._step and epoch * self._steps_per_epoch > self._first_step:
            self.start_run(epoch, self._steps_per_call)  # `BackupAndRestore` has skipped epochs.

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._step >= self._next_labeling:
            _ = self.model  # On JAX, this property synchronizes the variables.
            self._label_next_window()
        self._step += self._steps_per_call

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if labelers := self._labeler.labelers.values():
            logs["pseudo_label_min_share"] = min(labeler.min_share for labeler in labelers)

    def read_batch(self, index: int) -> dict[str, Nest]:
        """Return the unlabeled part of the stream's batch `index`. Another thread may call this.

        It holds `"inputs"`, the pseudo-labels under each output's index, and the weights of the two
        kinds of loss, which are repeated for each example so that replicas can split them.
        """
        earlier, start_index, later = self._schedule
        batch = next(later if index >= start_index else earlier)
        num_steps = self._first_step + index + 1
        ramps = {
            "pseudo_label_ramp": (num_steps - self._warmup_steps) / max(self._warmup_steps, 1),
            "consistency_ramp": num_steps / UNLABELED.consistency_ramp_steps,
        }
        ones = np.ones(self._batch_size, "float32")
        return {**batch, **{key: ones * min(max(ramp, 0), 1) for key, ramp in ramps.items()}}

    def _label_next_window(self) -> None:
        window = next(self._windows)
        batches = self._shuffle_window(window, self._labeler.label_window(window))
        # A fixed delay keeps the run reproducible, however far the input pipeline has read ahead.
        earlier, start_index, later = self._schedule
        current = later if self._step >= start_index else earlier
        self._schedule = current, self._step and self._step + _MAX_PREFETCH, batches

        num_examples = sum(map(arrays.count_examples, window))
        num_steps = UNLABELED.window_passes * num_examples / self._batch_size
        self._next_labeling = self._step + max(num_steps, UNLABELED.min_window_steps)
        if num_examples == self._num_unlabeled and self._labeler.has_constant_features():
            self._next_labeling = math.inf  # The same graph would be built again.

    def _shuffle_window(self, window: list[Nest], labels: dict[str, np.ndarray]) -> Iterator[Nest]:
        ends = itertools.accumulate(map(arrays.count_examples, window), initial=0)
        chunks = [
            {"inputs": inputs, **arrays.slice_examples(labels, slice(*bounds))}
            for inputs, bounds in zip(window, itertools.pairwise(ends), strict=True)
        ]
        return shuffle_batches(lambda: chunks, self._batch_size, self._rng.spawn(1)[0], 2**62)
