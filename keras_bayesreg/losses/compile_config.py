"""Reading the arguments of `compile` from a compiled model."""

import dataclasses
import types
from typing import Any

import keras

from keras_bayesreg._model import cloning, keras_internals
from keras_bayesreg._model.stateless import ModelOutput, StatelessModel
from keras_bayesreg._types import Config, Nest
from keras_bayesreg._utils.validation import validate_built_model
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.losses.output_spec import OutputSpec


@dataclasses.dataclass
class CompiledLossConfig:
    """The `loss` and `loss_weights` of `compile`, in any structure that it accepts."""

    loss: Nest = None
    loss_weights: Nest = None

    @classmethod
    def from_model(cls, model: keras.Model, reason: str) -> CompiledLossConfig:
        """Read a compiled model. If it has no loss, raise an error that ends with `reason`."""
        validate_built_model(model)
        if not model.compiled or model.loss is None:
            raise ValueError(f"Compile model '{model.name}' with a loss first: {reason}.")
        return cls(model.loss, keras_internals.get_compile_arguments(model)["loss_weights"])

    def make_heads(self, model: StatelessModel, outputs: list[ModelOutput]) -> list[OutputHead]:
        """Pair each of the `outputs` of a pass through `model` with its loss and loss weight."""
        losses, loss_weights = map(model.match_outputs, (self.loss, self.loss_weights))
        return [
            OutputHead(output, OutputSpec.from_output(output, loss, loss_weight))
            for output, loss, loss_weight in zip(outputs, losses, loss_weights, strict=True)
        ]

    def has_only_builtin_losses(self) -> bool:
        """Return whether NaN targets would propagate. A custom loss may read them as a mask."""
        return all(
            isinstance(loss, str | None)
            or loss.__module__.startswith(("keras.", "keras_bayesreg."))
            for loss in keras.tree.flatten(self.loss)
        )


def clone_compile_arguments(model: keras.Model) -> Config:
    """Return arguments for `compile`: the loss of `model`, and new copies of the other objects."""
    arguments = {**keras_internals.get_compile_arguments(model), "loss": None}
    components = (c for value in keras.tree.flatten(arguments) for c in _list_components(value))
    definitions = (
        component if isinstance(component, types.FunctionType) else type(component)
        for component in filter(cloning.is_custom_object, components)
    )
    custom_objects = {definition.__name__: definition for definition in definitions}
    with cloning.ignore_lambda_warning():
        config = keras.saving.serialize_keras_object(arguments)
    clones = keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=False)
    return {**clones, "loss": model.loss}


def _list_components(value: Any) -> list[Any]:
    """Return `value`, and the schedules, inner optimizers and functions that it is built from."""
    if not isinstance(value, keras.Optimizer | keras.Metric | keras.Loss):
        return [value]
    members = keras_internals.find_members(value, object)
    return [value, *(component for member in members for component in _list_components(member))]
