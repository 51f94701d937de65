"""The base class of models that wrap a network to change how it trains."""

from typing import Any

import keras

from keras_bayesreg._model.placeholders import make_placeholders
from keras_bayesreg._types import Config, Nest
from keras_bayesreg._utils.validation import validate_model

_TRAINING_METHODS = ("train_step", "compute_loss")


class ModelWrapper(keras.Model):
    """A model that predicts as the network `.model` does."""

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        validate_model(model)
        for method in _TRAINING_METHODS:
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise ValueError(
                    f"Model '{model.name}' ({type(model).__name__}) has its own `{method}`, which "
                    "would be skipped. Pass the plain network, and use priors or `kbr.penalties` "
                    "in that method directly."
                )
        super().__init__(**{"dtype": model.dtype_policy, **kwargs}, autocast=False)
        self.model = model
        if hasattr(model, "output_names"):
            self.output_names = model.output_names

    def build(self, input_shape: Nest) -> None:
        if not self.model.built:
            self.model(make_placeholders(input_shape))

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        return self.model(apply_preprocessor(self.model, inputs), training=training)

    def get_config(self) -> Config:
        return {
            "name": self.name,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "model": keras.saving.serialize_keras_object(self.model),
        }

    @classmethod
    def from_config(cls, config: Config) -> Any:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


def unwrap_model(model: keras.Model) -> keras.Model:
    return unwrap_model(model.model) if isinstance(model, ModelWrapper) else model


def apply_preprocessor(model: keras.Model, x: Nest) -> Nest:
    """Apply the preprocessing that a KerasHub task runs in `fit` and `predict` only."""
    if not hasattr(model, "preprocess_samples") or _is_tokenized(model, x):
        return x
    x, targets, _ = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))
    if targets is not None:
        raise ValueError(
            f"The preprocessor of model '{model.name}' makes its own targets. Preprocess the data "
            "first, and set `model.preprocessor = None`."
        )
    return x


def _is_tokenized(task: keras.Model, x: Nest) -> bool:
    """Return whether `x` is the dict of token ids and masks that a text task's backbone takes."""
    has_tokenizer = getattr(getattr(task, "preprocessor", None), "tokenizer", None) is not None
    inputs = getattr(task, "input", None)
    return has_tokenizer and isinstance(inputs, dict) and isinstance(x, dict) and {*x} >= {*inputs}
