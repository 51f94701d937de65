"""Presenting the training stages of `compress` to the user's callbacks as one `fit`."""

import warnings
from collections.abc import Callable, Sequence

import keras
import numpy as np

# These act on the optimizer or the epoch counter of a model that `compress` does not train.
_UNSUPPORTED_CALLBACKS = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.SwapEMAWeights,
)


class RunProgress:
    """Counts steps and epochs across stages, and calls the user's callbacks.

    Args:
        callbacks: The user's callbacks.
        model: Their `model`, which receives the current weights at the end of each epoch.
        steps_per_epoch: The length of an epoch.
        num_steps: The planned length of the run.
        update_model: Assigns weights to `model`, and returns its validation metrics.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        model: keras.Model,
        steps_per_epoch: int,
        num_steps: int,
        update_model: Callable[[list[np.ndarray]], dict[str, float]],
    ) -> None:
        self.has_callbacks, self.steps_per_epoch, self.step = bool(callbacks), steps_per_epoch, 0
        self._model, self._update_model, self._num_steps = model, update_model, num_steps
        options = {
            "epochs": -(-num_steps // steps_per_epoch),
            "steps": steps_per_epoch,
            "verbose": 0,
        }
        self._callbacks = keras.callbacks.CallbackList(list(callbacks), model=model, **options)
        self._losses: list[float] = []  # One for each step of the open epoch.
        self._logs: dict[str, float] = {}
        self._open_epoch: int | None = None

    @property
    def is_stopped(self) -> bool:
        """Whether a callback has set `model.stop_training`."""
        return self._model.stop_training

    def begin_run(self) -> None:
        self._model.stop_training = False
        self._callbacks.on_train_begin()

    def begin_batch(self) -> None:
        if self._open_epoch is None:
            self._open_epoch = self.step // self.steps_per_epoch
            self._callbacks.on_epoch_begin(self._open_epoch)
        self._callbacks.on_train_batch_begin(self.step % self.steps_per_epoch)

    def end_batch(self, num_steps: int, mean_loss: float) -> bool:
        """Record `num_steps` steps, and return whether they complete an epoch."""
        self.step += num_steps
        self._losses += [mean_loss] * num_steps
        logs = {"loss": float(np.mean(self._losses))} if self.has_callbacks else {}
        self._callbacks.on_train_batch_end((self.step - 1) % self.steps_per_epoch, logs)
        return self.step // self.steps_per_epoch != self._open_epoch

    def end_epoch(self, get_weights: Callable[[], list[np.ndarray]]) -> None:
        if self.has_callbacks and self._open_epoch is not None:
            metrics = self._update_model(get_weights())
            self._logs = {"loss": float(np.mean(self._losses))}
            self._logs |= {f"val_{name}": value for name, value in metrics.items()}
            self._callbacks.on_epoch_end(self._open_epoch, self._logs)
        self._open_epoch, self._losses = None, []

    def end_run(self, weights: list[np.ndarray]) -> None:
        self.end_epoch(weights.copy)
        self._callbacks.on_train_end(self._logs)
        if self.is_stopped and self.step < self._num_steps:
            warnings.warn(
                f"A callback stopped `compress` after {self.step} of {self._num_steps} steps. The "
                "budgets were enforced without further training, so check the report.",
                stacklevel=3,
            )


def validate_callbacks(callbacks: object) -> list[keras.callbacks.Callback]:
    """Return `callbacks` as a flat list."""
    flat = [] if callbacks is None else keras.tree.flatten(callbacks)
    for callback in flat:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ValueError(f"`callbacks` must hold Keras callbacks. Received: {callback!r}")
        if isinstance(callback, _UNSUPPORTED_CALLBACKS):
            raise ValueError(
                f"`callbacks` cannot hold {type(callback).__name__}, as `compress` has its own "
                "optimizer and schedule. Use `learning_rate` and `checkpoint_directory`."
            )
        is_stopping = isinstance(callback, keras.callbacks.EarlyStopping)
        if is_stopping or getattr(callback, "save_best_only", False):
            raise ValueError(
                f"`callbacks` cannot select the best epoch, as this {type(callback).__name__} "
                "does: the metrics of `compress` are best before it has removed anything."
            )
    return flat
