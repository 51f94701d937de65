"""The function that an export holds: inference, after any KerasHub preprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from keras_bayesreg._export.comparison import Arrays, Runner
from keras_bayesreg._export.signature import Signature, encode_strings
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._model.wrapper import apply_preprocessor
from keras_bayesreg._types import Config, Nest, Tensor


class ServingModel(keras.Model):
    """Computes `model.predict` on one batch.

    Args:
        model: A plain model, or a posterior's `as_model()`.
        signature: The specs of the arguments of `model`.
        network: The model that holds the layers, where `model` only refers to them.
    """

    def __init__(
        self, model: keras.Model, signature: Signature, network: keras.Model | None = None
    ) -> None:
        super().__init__(name=f"{model.name}_inference", autocast=False)
        self.model, self.network = model, model if network is None else network
        self.get_signature = lambda: signature  # An attribute would become a tracked container.
        self.built = True

    @property
    def is_posterior(self) -> bool:
        return self.model is not self.network

    def call(self, *args: Nest) -> Nest:
        return self.model(apply_preprocessor(self.model, args[0]), *args[1:], training=False)

    def pack_arguments(self, arrays: Arrays) -> list[Nest]:
        """Convert a flat batch to the arguments of `call`."""
        tensors = list(map(_convert_to_tensor, arrays))
        return keras.tree.pack_sequence_as(self.get_signature(), tensors)

    @contextmanager
    def open_runner(self) -> Iterator[Runner]:
        """Yield an eager runner. Its state updates last until the block ends, as in a runtime."""
        with make_stateless_scope(self):
            yield lambda arrays: flatten_outputs(self.call(*self.pack_arguments(arrays)))


class FlatServingModel(keras.Model):
    """Flattens the outputs of `serving`, for the formats that name each tensor.

    A dict keeps its keys, joined by underscores to those of any nest inside it.
    """

    def __init__(self, serving: ServingModel) -> None:
        super().__init__(name=serving.name, autocast=False)
        self.serving = serving
        self.built = True

    def call(self, *args: Nest) -> Nest:
        outputs = self.serving.call(*args)
        if not isinstance(outputs, dict):
            return keras.tree.flatten(outputs)
        return {join_path(path): y for path, y in keras.tree.flatten_with_path(outputs)}


class PreprocessedModel(keras.Model):
    """Gives a plain model, such as a slimmed KerasHub task, the preprocessor of a task."""

    def __init__(self, model: keras.Model, preprocessor: keras.Layer, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.model, self.preprocessor = model, preprocessor
        self.built = True

    def preprocess_samples(self, x: Nest) -> Nest:
        return self.preprocessor(x)

    def call(self, x: Nest, training: bool = False) -> Nest:
        return self.model(x, training=training)

    def get_config(self) -> Config:
        layers = {"model": self.model, "preprocessor": self.preprocessor}
        return {"name": self.name, **keras.saving.serialize_keras_object(layers)}

    @classmethod
    def from_config(cls, config: Config) -> PreprocessedModel:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


def join_path(path: tuple) -> str:
    return "_".join(map(str, path))


def flatten_outputs(outputs: Nest) -> Arrays:
    """Convert a nest of tensors of any backend or runtime to a list of NumPy arrays."""
    return list(map(_convert_to_array, keras.tree.flatten(outputs)))


def _convert_to_array(y: Any) -> np.ndarray:
    if hasattr(y, "flat_values"):  # A ragged tensor.
        y = y.to_tensor()
    array = np.asarray(keras.ops.convert_to_numpy(y) if keras.ops.is_tensor(y) else y)
    if array.dtype.kind in "OSU":
        return encode_strings(array)
    return array.astype("float32") if array.dtype.name in ("float16", "bfloat16") else array


def _convert_to_tensor(array: np.ndarray) -> Tensor:
    if array.dtype != object:
        return keras.ops.convert_to_tensor(array)
    import tensorflow as tf  # On every backend, text layers take its string tensors.

    return tf.constant(array, tf.string)
