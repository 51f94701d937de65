"""The inputs that a model declares, and building a model from its inputs."""

import keras

from keras_bayesreg._model import placeholders
from keras_bayesreg._model.wrapper import ModelWrapper, unwrap_model
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.autodiff import run_eagerly


def get_input_specs(model: keras.Model) -> Nest:
    """Return new placeholders for the inputs of a built model, or None if it records none."""
    model = unwrap_model(model)
    if getattr(model, "inputs", None):
        is_sequential = isinstance(model, keras.Sequential)
        return placeholders.copy_placeholders(model.inputs[0] if is_sequential else model.input)
    shapes = (model.get_build_config() or {}).get("input_shape")
    return None if shapes is None else placeholders.make_placeholders(shapes)


def get_fixed_batch_size(model: keras.Model) -> int | None:
    """Return the batch size that the model requires, as a stateful RNN does, or None."""
    inputs = getattr(unwrap_model(model), "inputs", None)
    return inputs[0].shape[0] if inputs else None


def align_inputs(input_specs: Nest, x: Nest) -> tuple[list, list]:
    """Flatten `input_specs` and the batch `x` in the same order. A dict is matched by name."""
    specs = keras.tree.flatten(input_specs)
    if isinstance(x, dict):
        is_keyed = isinstance(input_specs, dict)
        x = {key: x[key] for key in input_specs} if is_keyed else [x[spec.name] for spec in specs]
    return specs, keras.tree.flatten(x)


def build_for_inputs(model: keras.Model, x: Nest) -> None:
    """Build `model` for inputs like `x`, outside any trace, so that its weights exist at once."""
    if not model.built:
        run_eagerly(lambda: model(placeholders.make_placeholders_like(x)))


def build_from_network(wrapper: ModelWrapper) -> None:
    """Build `wrapper` if its network is built. A wrapper's constructor calls this last."""
    if wrapper.model.built and (specs := get_input_specs(wrapper.model)) is not None:
        wrapper.build(keras.tree.map_structure(lambda spec: spec.shape, specs))
