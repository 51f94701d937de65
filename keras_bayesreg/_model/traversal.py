"""Finding a model's layers, priors and weights without running it."""

from typing import Any

import keras

from keras_bayesreg._model import keras_internals
from keras_bayesreg._utils.tensor_ops import deduplicate_by_id, is_float

_EMBEDDING_NAMES = ("embeddings", "reverse_embeddings", "lora_embeddings")


def get_children(layer: keras.Layer) -> list[keras.Layer]:
    """Return the direct sublayers of `layer`, each once."""
    is_model = isinstance(layer, keras.Model)
    children = layer.layers if is_model else keras_internals.find_members(layer, keras.Layer)
    return deduplicate_by_id(child for child in children if child is not layer)


def list_layers(root: keras.Layer) -> list[keras.Layer]:
    """Return `root` and all its descendants, each once, in depth-first preorder."""
    visited: dict[int, keras.Layer] = {}
    stack = [root]
    while stack:
        layer = stack.pop()
        if id(layer) not in visited:
            visited[id(layer)] = layer
            stack.extend(reversed(get_children(layer)))
    return list(visited.values())


def get_own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights of `layer` that belong to none of its sublayers."""
    child_weight_ids = {id(weight) for child in get_children(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in child_weight_ids]


def find_priors(model: keras.Layer) -> list[Any]:
    """Return each prior in `model` once. A prior is both a regularizer and a layer."""
    candidates = [*list_layers(model), *(weight.regularizer for weight in model.weights)]
    bases = keras.regularizers.Regularizer, keras.Layer
    return deduplicate_by_id(c for c in candidates if all(isinstance(c, base) for base in bases))


def get_network_weights(model: keras.Layer) -> list[keras.Variable]:
    """Return the weights of `model` without those of its priors."""
    prior_weight_ids = {id(weight) for prior in find_priors(model) for weight in prior.weights}
    return [weight for weight in model.weights if id(weight) not in prior_weight_ids]


def is_float_matrix(weight: keras.Variable) -> bool:
    """Return whether a float weight has several axes, and is no bias or quantization scale."""
    is_auxiliary = "bias" in weight.name or weight.name.endswith("_scale")
    return len(weight.shape) > 1 and is_float(weight) and not is_auxiliary


def is_kernel(weight: keras.Variable) -> bool:
    name = weight.name
    return is_float_matrix(weight) and ("kernel" in name or name.startswith(_EMBEDDING_NAMES))


def find_masking_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the layers that mask some time steps as padding."""
    return [
        layer
        for layer in list_layers(model)
        if isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
    ]


def find_loop_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the layers that loop over time steps, and their descendants."""
    loop_types = keras.layers.RNN | keras.layers.TimeDistributed
    loops = (layer for layer in list_layers(model) if isinstance(layer, loop_types))
    return deduplicate_by_id(layer for loop in loops for layer in list_layers(loop))
