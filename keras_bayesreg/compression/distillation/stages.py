"""Running one training stage: its controller, its checkpoints and the user's callbacks."""

import time

import keras
import numpy as np

from keras_bayesreg.compression.distillation.checkpoints import CheckpointStore
from keras_bayesreg.compression.distillation.progress import RunProgress
from keras_bayesreg.compression.distillation.student import Student

DIVERGENCE_MESSAGE = "The weights became NaN or infinite in training. Lower `learning_rate`."
_MAX_CHECKPOINT_INTERVAL_SECONDS = 600


class StageController:
    """Adjusts `student` between steps, `num_updates` times in a stage. This base does nothing."""

    def __init__(self, student: Student, num_updates: int = 100) -> None:
        self.student, self.num_updates = student, num_updates

    def update(self, previous_progress: float, progress: float) -> None:
        """Respond to training from one fraction of the stage to another."""

    def finish(self) -> None:
        """Enforce the stage's budget. Training may have stopped early."""

    def compute_network_weights(self) -> list[np.ndarray]:
        """Return the student's current weights, with the shapes of the teacher's network."""
        return self.student.compute_final_weights()

    def get_state(self) -> list[np.ndarray]:
        """Return what `update` changes, apart from variables of the student."""
        return []

    def set_state(self, state: list[np.ndarray]) -> None:
        """Restore the result of `get_state`."""


class StageCallback(keras.callbacks.Callback):
    """Drives a stage from inside the compiled student's `fit`, which runs as a single epoch.

    Attributes:
        step: The number of completed steps of the stage.
    """

    def __init__(
        self,
        controller: StageController,
        num_steps: int,
        progress: RunProgress,
        checkpoints: CheckpointStore | None,
        stage_index: int,
    ) -> None:
        super().__init__()
        self._controller, self._num_steps, self._progress = controller, num_steps, progress
        self._checkpoints, self._stage_index = checkpoints, stage_index
        self.step = self._first_step = self._last_update_step = 0
        self._total_loss, self._last_save_time = 0.0, time.monotonic()

    def restore_checkpoint(self) -> None:
        if self._checkpoints and (state := self._checkpoints.load_state(self._stage_index)):
            self.step, self._last_update_step = map(int, state["steps"])
            for variable, value in zip(self._get_variables(), state["variables"], strict=True):
                variable.assign(value)
            self._controller.set_state(state.get("controller", []))
            self._first_step = self.step
            self._progress.step += self.step

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        self._progress.begin_batch()

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        step = min(self._first_step + batch + 1, self._num_steps)
        total_loss = float((logs or {})["loss"]) * (step - self._first_step)  # From a running mean.
        if not np.isfinite(total_loss):
            raise FloatingPointError(DIVERGENCE_MESSAGE)
        num_new_steps, new_loss = step - self.step, total_loss - self._total_loss
        self.step, self._total_loss = step, total_loss

        if (step - self._last_update_step) * self._controller.num_updates >= self._num_steps:
            self._synchronize_variables()
            self._controller.update(
                self._last_update_step / self._num_steps, step / self._num_steps
            )
            self._last_update_step = step
        is_epoch_end = self._progress.end_batch(num_new_steps, new_loss / num_new_steps)
        is_overdue = time.monotonic() - self._last_save_time > _MAX_CHECKPOINT_INTERVAL_SECONDS
        if is_epoch_end or is_overdue or step == self._num_steps:
            self._save_checkpoint()
        if is_epoch_end:
            self._progress.end_epoch(self._compute_network_weights)
        if self._progress.is_stopped:
            self._save_checkpoint()
            self.model.stop_training = True

    def _compute_network_weights(self) -> list[np.ndarray]:
        self._synchronize_variables()
        return self._controller.compute_network_weights()

    def _save_checkpoint(self) -> None:
        if self._checkpoints:
            self._synchronize_variables()
            state = {
                "steps": [np.array(self.step), np.array(self._last_update_step)],
                "variables": [variable.numpy() for variable in self._get_variables()],
                "controller": self._controller.get_state(),
            }
            self._checkpoints.save_state(self._stage_index, state)
            self._last_save_time = time.monotonic()

    def _get_variables(self) -> list[keras.Variable]:
        student = self._controller.student
        return [*student.get_state_variables(), *student.optimizer.variables]

    def _synchronize_variables(self) -> None:
        _ = self.model  # On JAX, reading this property writes the training state to the variables.
