"""Turning a converter's diagnostics into an error that names the user's layers."""

import re
import textwrap

import keras

from keras_bayesreg._export.signature import list_served_layers

_MAX_NAMED_LAYERS = 5
_MAX_REASON_LENGTH = 400


class ConversionError(Exception):
    """A converter or runtime rejected the graph.

    Args:
        reason: A short description.
        diagnostics: Text that holds the scoped names of the rejected operations.
    """

    def __init__(self, reason: str, diagnostics: str = "") -> None:
        super().__init__(reason, diagnostics)
        self.reason, self.diagnostics = reason, diagnostics or reason


def validate_layers(network: keras.Model, format: str) -> None:
    """Raise for the layers whose conversion would fail without naming them."""
    for layer in list_served_layers(network) if format in ("litert", "onnx") else ():
        remedy = None
        if hasattr(layer, "tokenize"):
            remedy = "set `model.preprocessor = None` to export a model that takes token ids"
        elif format == "onnx" and hasattr(layer, "get_vocabulary"):
            remedy = "look the indices up before the model"
        elif format == "onnx" and isinstance(layer, keras.layers.RNN) and layer.stateful:
            remedy = "pass its state as an input, with stateful=False"
        if remedy:
            raise ValueError(
                f"{format=} cannot represent {_describe_layer(layer)}. Export a SavedModel, or "
                f"{remedy}."
            )


def describe_conversion_error(error: ConversionError, network: keras.Model, format: str) -> str:
    layers = _find_named_layers(error.diagnostics, network)[:_MAX_NAMED_LAYERS]
    names = ", ".join(map(_describe_layer, layers))
    reason = textwrap.shorten(error.reason, _MAX_REASON_LENGTH).rstrip(".")
    return (
        f"format={format!r} cannot represent {names or f'model {network.name!r}'}: {reason}. "
        "Nothing was written. Replace that operation, or export a SavedModel."
    )


def _describe_layer(layer: keras.Layer) -> str:
    return f"layer '{layer.name}' ({type(layer).__name__})"


def _find_named_layers(diagnostics: str, network: keras.Model) -> list[keras.Layer]:
    """Return the innermost layer of each scoped name, such as `model/dense_1/MatMul`."""
    layers = {layer.name: layer for layer in list_served_layers(network)[1:]}
    names = []
    for scoped_name in re.findall(r"(?:[\w.-]+/)+", diagnostics):
        # TensorFlow appends a counter to a scope that it has opened before.
        scopes = reversed(scoped_name.split("/"))
        candidates = (name for scope in scopes for name in (scope, re.sub(r"_\d+$", "", scope)))
        names += [name for name in candidates if name in layers][:1]
    return [layers[name] for name in dict.fromkeys(names)]
