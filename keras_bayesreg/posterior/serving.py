"""A function of tensors as a Keras model that can be exported."""

from collections.abc import Callable
from typing import Any

import keras

from keras_bayesreg._model import traversal
from keras_bayesreg._model.input_specs import align_inputs, get_input_specs
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Config, Nest, Tensor
from keras_bayesreg._utils.tensor_ops import get_dtype, map_non_none
from keras_bayesreg.posterior.jacobians import Linearization


def make_serving_model(linearization: Linearization, predict_fn: Callable) -> keras.Model:
    """Return a model that computes `predict_fn` on the inputs of the linearized network."""
    model, example = linearization.model, linearization.likelihood.example
    if getattr(unwrap_model(model), "inputs", None) and not hasattr(model, "preprocess_samples"):
        specs, tensors = align_inputs(get_input_specs(model), example)
        inputs = [
            _copy_input(*pair, linearization.is_direct) for pair in zip(specs, tensors, strict=True)
        ]
        by_tensor = {
            id(tensor): placeholder for tensor, placeholder in zip(tensors, inputs, strict=True)
        }
        if isinstance(example, dict):  # Columns that the network does not read are no inputs.
            example = {
                k: v for k, v in example.items() if id(keras.tree.flatten(v)[0]) in by_tensor
            }
        inputs = map_non_none(lambda tensor: by_tensor[id(tensor)], example)
    else:
        inputs = _infer_inputs(model, example)
    layer = _PredictionLayer(predict_fn, example, model)
    return keras.Model(inputs, layer(inputs), name=f"{model.name}_posterior")


def drop_none(nest: Nest) -> Nest:
    """Remove the None leaves of `nest`, which a Keras model cannot return."""
    if isinstance(nest, dict):
        return {key: drop_none(value) for key, value in nest.items() if value is not None}
    if isinstance(nest, list | tuple):
        return type(nest)(drop_none(value) for value in nest if value is not None)
    return nest


def _copy_input(
    spec: keras.KerasTensor, example: Tensor, allow_any_size: bool
) -> keras.KerasTensor:
    is_declared = allow_any_size or None not in spec.shape[1:]
    shape = spec.shape if is_declared else example.shape
    return keras.Input(tuple(shape[1:]), dtype=spec.dtype, name=spec.name)


def _infer_inputs(model: keras.Model, example: Nest) -> Nest:
    """Return placeholders like `example`, which are floats wherever the model accepts floats."""

    def make_inputs(use_floats: bool) -> Nest:
        def make_input(tensor: Tensor) -> keras.KerasTensor:
            is_cast = use_floats and keras.backend.is_int_dtype(get_dtype(tensor))
            dtype = keras.config.floatx() if is_cast else get_dtype(tensor)
            return keras.Input(tuple(tensor.shape[1:]), dtype=dtype)

        return map_non_none(make_input, example)

    if hasattr(model, "preprocess_samples"):
        return make_inputs(use_floats=False)
    try:  # TensorFlow checks dtypes when it traces, and PyTorch only when it runs.
        model.compute_output_spec(inputs := make_inputs(use_floats=True))
        StatelessModel(model)(
            keras.tree.map_structure(lambda x, s: keras.ops.cast(x, s.dtype), example, inputs)
        )
    except IndexError, RuntimeError, TypeError, ValueError:
        return make_inputs(use_floats=False)
    return inputs


class _PredictionLayer(keras.Layer):
    def __init__(
        self, predict_fn: Callable, example: Nest, network: keras.Model, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs, autocast=False)
        self._predict_fn = predict_fn
        # A SavedModel must track the tables of lookup layers. Other state is embedded as constants.
        self.lookups = [c for c in traversal.list_layers(network) if hasattr(c, "get_vocabulary")]
        results = predict_fn(example)
        self._map_results = lambda fn: keras.tree.map_structure(fn, results)

    def call(self, x: Nest) -> dict[str, Nest]:
        return self._predict_fn(x)

    def compute_output_spec(self, x: Nest) -> dict[str, Nest]:
        has_open_size = any(None in leaf.shape[1:] for leaf in keras.tree.flatten(x))

        def make_spec(y: Tensor) -> keras.KerasTensor:
            positions = [None if has_open_size else size for size in y.shape[1:-1]]
            return keras.KerasTensor((None, *positions, *y.shape[1:][-1:]), get_dtype(y))

        return self._map_results(make_spec)

    def get_config(self) -> Config:
        raise NotImplementedError("To store a posterior, use `Posterior.save` or `kbr.export`.")
