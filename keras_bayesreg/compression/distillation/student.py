"""A model that trains replacement weights for a network to match the teacher."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, flatten_non_none
from keras_bayesreg.compression.distillation.config import CONFIG
from keras_bayesreg.compression.distillation.latents import LatentWeight
from keras_bayesreg.compression.distillation.teacher import Teacher

type LatentFactory = Callable[[keras.Variable, np.ndarray], LatentWeight]


class Student(keras.Model):
    """Runs `model` on weights of its own, and outputs each example's distillation loss.

    The variables of `model` never change, so it can be the teacher's network or share its layers.
    Dropout, augmentation layers and regularizers stay off.

    Args:
        teacher: Generates the inputs and targets.
        model: The architecture.
        initial_weights: A value for each of `model.weights`.
        make_latent: Returns the latent weight for a variable of `model` and its initial value.
        frozen_layers: `BatchNormalization` layers that keep their initial statistics.
        gates: A layer whose `apply_gates(batch_size)` context changes the student's forward pass.
    """

    def __init__(
        self,
        teacher: Teacher,
        model: keras.Model,
        initial_weights: Sequence[np.ndarray],
        make_latent: LatentFactory,
        frozen_layers: Iterable[keras.Layer] = (),
        gates: Any = None,
    ) -> None:
        super().__init__(dtype=teacher.network.dtype_policy, autocast=False)
        self.teacher, self.model, self.gates = teacher, model, gates
        self.teacher_layers = [teacher.network, *flatten_non_none(teacher.transform)]  # For `fit`.
        self.latent_indices, self.latents = [], []
        self.statistic_indices, self.statistics = [], []
        for index, (weight, value) in enumerate(zip(model.weights, initial_weights, strict=True)):
            weight.trainable = False
            if teacher.is_learnable(weight):
                self.latent_indices.append(index)
                self.latents.append(make_latent(weight, value))
            elif weight.name.startswith("moving_"):
                self.statistic_indices.append(index)
                options = {"dtype": weight.dtype, "trainable": False, "autocast": False}
                self.statistics.append(self.add_weight(weight.shape, "zeros", **options))
                self.statistics[-1].assign(value)
        excluded = {*teacher.kept_layers, *frozen_layers}
        self.batch_norms = [layer for layer in find_batch_norms(model) if layer not in excluded]
        self.built = True

    def get_latents(self) -> dict[int, LatentWeight]:
        """Return the latent weights by their index in `model.weights`."""
        return dict(zip(self.latent_indices, self.latents, strict=True))

    def get_state_variables(self) -> list[keras.Variable]:
        """Return the variables that training changes, apart from the optimizer's."""
        owners = flatten_non_none([*self.latents, self.gates])
        return [*(variable for owner in owners for variable in owner.variables), *self.statistics]

    def compute_final_weights(self, indices: Iterable[int] | None = None) -> list[np.ndarray]:
        """Return the student's values for `model.weights`, or for those at `indices`."""
        weights, latents = self.model.weights, self.get_latents()
        statistics = dict(zip(self.statistic_indices, self.statistics, strict=True))

        def compute_weight(index: int) -> np.ndarray:
            if index not in latents:
                return statistics.get(index, weights[index]).numpy()
            value = ops.convert_to_numpy(latents[index].compute_final_weight())
            return (value + 0.0).astype(weights[index].dtype)  # −0.0 would be coded as non-zero.

        return list(map(compute_weight, range(len(weights)) if indices is None else indices))

    def call(self, inputs: Nest, training: bool = False) -> Tensor:
        x, weights = self.teacher.generate_inputs(inputs), self.model.weights
        targets = self.teacher.compute_targets(x)
        statistics = [
            (weights[i], v) for i, v in zip(self.statistic_indices, self.statistics, strict=True)
        ]
        overrides = [(weight, variable.value) for weight, variable in statistics] + [
            (weights[index], cast_like(latent.compute_training_weight(), weights[index]))
            for index, latent in self.get_latents().items()
        ]
        batch_norms = self.batch_norms if training else []
        momenta = [
            (c, "momentum", min(c.momentum, CONFIG.batch_norm_momentum)) for c in batch_norms
        ]
        batch_size = ops.shape(flatten_non_none(x)[0])[0]
        with (
            self.gates.apply_gates(batch_size) if self.gates else contextlib.nullcontext(),
            make_stateless_scope(self.model, overrides) as scope,
            hooks.override_attributes(momenta),
            hooks.intercept_calls(batch_norms, _call_in_training_mode),
        ):
            heads = self.teacher.compute_heads(self.model, x)
        for weight, variable in statistics if training else ():
            variable.assign(ops.stop_gradient(scope.get_current_value(weight)))
        return self.teacher.compute_losses(targets, heads)

    def compute_output_spec(self, inputs: Nest, training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor(keras.tree.flatten(inputs)[0].shape[:1], "float32")


def find_batch_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    all_layers = traversal.list_layers(model)
    return [layer for layer in all_layers if isinstance(layer, keras.layers.BatchNormalization)]


def _call_in_training_mode(layer: keras.Layer, call: Callable, x: Tensor, **kwargs: Any) -> Tensor:
    return call(x, **{**kwargs, "training": True})
