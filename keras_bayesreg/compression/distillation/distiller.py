"""Training students on the teacher's outputs, one stage after another."""

import dataclasses
import math

import keras
import numpy as np

from keras_bayesreg._backend import backend
from keras_bayesreg._model import traversal
from keras_bayesreg._types import Tensor
from keras_bayesreg.compression.distillation.checkpoints import CheckpointStore
from keras_bayesreg.compression.distillation.config import CONFIG
from keras_bayesreg.compression.distillation.data import DistillationData
from keras_bayesreg.compression.distillation.progress import RunProgress
from keras_bayesreg.compression.distillation.stages import (
    DIVERGENCE_MESSAGE,
    StageCallback,
    StageController,
)
from keras_bayesreg.compression.distillation.teacher import Teacher

_MAX_FUSED_STEPS = 64


@dataclasses.dataclass
class Distiller:
    """What all stages of a run share.

    Attributes:
        learning_rate: Adam's peak rate for a latent weight.
        compile_options: The `run_eagerly` and `jit_compile` of the user's model.
        num_stages: The number of stages that have started.
    """

    teacher: Teacher
    data: DistillationData
    progress: RunProgress
    checkpoints: CheckpointStore | None
    learning_rate: float
    compile_options: dict[str, bool]
    verbose: int
    num_stages: int = 0

    @property
    def max_rate_multiplier(self) -> float:
        """The limit on a weight's learning rate, relative to `learning_rate`.

        Adam's noise adds a loss that grows as the number of weights times the squared rate, and
        would erase what a large pretrained network knows.
        """
        kernels = (
            w for w in self.teacher.network.weights if traversal.is_kernel(w) and "kernel" in w.name
        )
        return math.sqrt(
            CONFIG.reference_num_weights / max(1, sum(math.prod(w.shape) for w in kernels))
        )

    def train(
        self,
        controller: StageController,
        num_steps: int,
        title: str,
        rate_multiplier: float = 1.0,
        final_rate_fraction: float = 0.0,
    ) -> list[np.ndarray]:
        """Train `controller.student` with cosine decay, and return `compute_network_weights`."""
        student, peak_rate = controller.student, rate_multiplier * self.learning_rate
        warmup_steps = math.floor(CONFIG.warmup_fraction * num_steps)
        schedule = keras.optimizers.schedules.CosineDecay(
            peak_rate / 10 if warmup_steps else peak_rate,
            num_steps - warmup_steps,
            final_rate_fraction,
            warmup_target=peak_rate,
            warmup_steps=warmup_steps,
        )
        fused_steps = min(
            num_steps // controller.num_updates, self.data.steps_per_epoch, _MAX_FUSED_STEPS
        )
        student.compile(
            keras.optimizers.Adam(schedule, epsilon=1e-9),
            _weight_losses,
            steps_per_execution=max(1, fused_steps) if backend.SUPPORTS_FUSED_STEPS else 1,
            **self.compile_options,
        )
        student.optimizer.build(student.trainable_variables)
        callback = StageCallback(
            controller, num_steps, self.progress, self.checkpoints, self.num_stages
        )
        self.num_stages += 1
        callback.restore_checkpoint()
        if callback.step < num_steps and not self.progress.is_stopped:
            if self.verbose:
                print(title)
            with self.data.make_stream(self.teacher.tokenize_text).open_dataset() as dataset:
                options = {"callbacks": [callback], "shuffle": False, "verbose": self.verbose}
                student.fit(dataset, steps_per_epoch=num_steps - callback.step, **options)
        if not all(np.isfinite(latent.value.numpy()).all() for latent in student.latents):
            raise FloatingPointError(DIVERGENCE_MESSAGE)
        controller.finish()
        return controller.compute_network_weights()


def _weight_losses(example_weights: Tensor, losses: Tensor) -> Tensor:
    return example_weights * losses
