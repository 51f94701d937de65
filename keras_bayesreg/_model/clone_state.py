"""Copying the state that a model's config omits: weights, vocabularies, LoRA and attributes."""

import copy
import inspect
import tempfile
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._model import keras_internals, traversal
from keras_bayesreg._types import Config

# These record a layer's identity, or its history of `build`, `compile` and `fit`.
_LIFECYCLE_ATTRIBUTES = {
    *("name", "output_names", "built", "training", "stop_training"),
    *("compiled", "loss", "jit_compile", "run_eagerly", "steps_per_execution"),
}


def copy_model_state(model: keras.Model, clone: keras.Model) -> None:
    """Make `clone`, which was built from the config of `model`, compute the same function."""
    layer_pairs = list(_pair_layers(model, clone, set()))
    for original, layer in layer_pairs:
        if getattr(original, "lora_enabled", False) and not layer.lora_enabled:
            layer.enable_lora(original.lora_rank, lora_alpha=original.lora_alpha)
    for original, layer in layer_pairs:
        _copy_assets(original, layer)
    for original, layer in layer_pairs:
        apply_layer_settings(layer, get_layer_settings(original))
        _copy_dtype_policy(original, layer)

    originals, clones = map(traversal.get_network_weights, (model, clone))
    if [w.shape for w in originals] != [w.shape for w in clones]:
        raise ValueError(
            f"Model '{model.name}' cannot be copied: its config rebuilds other weights. "
            "Give it a `get_config` and a `build` that restore them."
        )
    for original, weight in zip(originals, clones, strict=True):
        weight.assign(original.numpy())  # JAX would share the buffer, then donate it in `fit`.
        weight.trainable = original.trainable


def get_layer_settings(layer: keras.Layer) -> Config:
    """Return copies of the public attributes of `layer` that hold plain values."""
    settings = {}
    for key in keras_internals.get_attributes(layer):
        name = key.removeprefix("_")
        descriptor = getattr(type(layer), name, None)
        if key.startswith("_lora"):  # KerasHub's `save_lora_weights` reads these.
            name = key
        elif name != key and not (isinstance(descriptor, property) and descriptor.fset):
            continue
        is_setting = name not in _LIFECYCLE_ATTRIBUTES and not name.endswith("regularizer")
        if is_setting and _is_plain_value(value := getattr(layer, name)):
            settings[name] = _copy_without_tracking(value)
    return settings


def apply_layer_settings(layer: keras.Layer, settings: Config) -> None:
    """Assign the `settings` that differ, unless `layer` holds an object under that name."""
    for name, value in settings.items():
        if _is_plain_value(current := getattr(layer, name, None)) and _are_different(
            value, current
        ):
            setattr(layer, name, value)


def _pair_layers(
    original: Any, clone: Any, visited: set[int]
) -> Iterator[tuple[keras.Layer, keras.Layer]]:
    """Yield corresponding layers in preorder, without priors.

    They are matched by the attributes that hold them, since a layer that is built lazily has
    sublayers that its clone still lacks.
    """
    children: Any = ()
    if isinstance(original, keras.Layer):
        is_prior = isinstance(original, keras.regularizers.Regularizer)
        if type(clone) is type(original) and not is_prior and id(clone) not in visited:
            visited.add(id(clone))
            yield original, clone
            children = [map(keras_internals.get_attributes, (original, clone))]
    elif isinstance(original, dict) and isinstance(clone, dict):
        children = [(original[key], clone[key]) for key in original if key in clone]
    elif isinstance(original, list | tuple) and isinstance(clone, list | tuple):
        children = zip(original, clone, strict=True) if len(original) == len(clone) else ()
    for original_child, clone_child in children:
        yield from _pair_layers(original_child, clone_child, visited)


def _copy_assets(original: keras.Layer, layer: keras.Layer) -> None:
    """Copy a vocabulary or other files, as `model.save` and `load_model` would."""
    if not hasattr(original, "save_assets"):
        return
    if hasattr(original, "get_vocabulary"):
        store: Config = {}
        original.save_own_variables(store)
        layer.load_own_variables(store)
    with tempfile.TemporaryDirectory() as directory:
        original.save_assets(directory)
        layer.load_assets(directory)


def _copy_dtype_policy(original: keras.Layer, layer: keras.Layer) -> None:
    policy, current_policy = original.dtype_policy, layer.dtype_policy
    is_plain_policy = type(policy) is type(current_policy) is keras.DTypePolicy
    if is_plain_policy and policy.name != current_policy.name:
        layer.dtype_policy = policy


def _is_plain_value(value: Any) -> bool:
    """Return whether `value` cannot refer to a layer or variable of the original model."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain_value, value.values() if isinstance(value, dict) else value))
    if inspect.isfunction(value):
        return value.__closure__ is None
    return isinstance(value, None | int | float | str | bytes | np.generic | np.ndarray)


def _are_different(a: Any, b: Any) -> bool:
    """Compare plain values. A config may have turned a tuple or an array into a list."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) != len(b) or any(map(_are_different, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() != b.keys() or any(_are_different(a[key], b[key]) for key in a)
    if isinstance(a, np.ndarray | np.generic) or isinstance(b, np.ndarray | np.generic):
        return not np.array_equal(a, b)
    return bool(a != b)


def _copy_without_tracking(value: Any) -> Any:
    """Copy a plain value, without the wrappers that Keras uses to track containers."""
    if isinstance(value, dict):
        return {key: _copy_without_tracking(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_copy_without_tracking, value))
    return copy.copy(value)
