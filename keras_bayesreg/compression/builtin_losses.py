"""Replacing this package's losses with Keras's own, so that a model loads without it."""

import math
from typing import Any

import keras

from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Config, Nest
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.gaussian import GaussianLikelihood


def replace_gaussian_losses(arguments: Config, model: keras.Model, x: Nest) -> Config:
    """Return the `compile` arguments with mean squared error in place of `GaussianLikelihood`.

    With several outputs, a loss weight of β/2 for each value preserves the optimum. A likelihood
    with a precision for each value has no built-in equivalent, and stays.
    """
    loss, loss_weights = arguments["loss"], arguments["loss_weights"]
    if not any(map(_is_replaceable, keras.tree.flatten(loss))):
        return arguments
    network = StatelessModel(model)
    heads = CompiledLossConfig(loss, loss_weights).make_heads(network, network(x))
    if len(heads) > 1:
        loss = loss if keras.tree.is_nested(loss) else network.pack_outputs([loss] * len(heads))
        weights = [1.0] * len(keras.tree.flatten(loss))
        indices = network.match_outputs(
            keras.tree.pack_sequence_as(loss, list(range(len(weights))))
        )
        for head, index in zip(heads, indices, strict=True):
            if index is not None:
                weights[index] = head.spec.loss_weight
                if _is_replaceable(head.spec.loss):
                    weights[index] *= head.spec.loss.precision / 2 * math.prod(head.y.shape[1:])
        loss_weights = keras.tree.pack_sequence_as(loss, weights)
    loss = keras.tree.map_structure(
        lambda f: "mean_squared_error" if _is_replaceable(f) else f, loss
    )
    return {**arguments, "loss": loss, "loss_weights": loss_weights}


def _is_replaceable(loss: Any) -> bool:
    return isinstance(loss, GaussianLikelihood) and isinstance(loss.precision, float)
