"""Cloning a model through its config, with its priors shared, replaced or removed."""

import collections
import contextlib
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keras_bayesreg._model import hooks, keras_internals, traversal
from keras_bayesreg._model.clone_state import copy_model_state
from keras_bayesreg._model.input_specs import get_input_specs
from keras_bayesreg._model.placeholders import make_probe_batch
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._types import Config, Tensor
from keras_bayesreg._utils.autodiff import compute_relative_error
from keras_bayesreg._utils.validation import validate_built_model


def clone_model(
    model: keras.Model,
    replace_prior: Callable[[keras.Layer], keras.Layer | None] = lambda prior: None,
    config_overrides: Mapping[keras.Layer, Config] | None = None,
) -> keras.Model:
    """Return an uncompiled clone of a built model, with the same weights.

    Vocabularies, LoRA weights, a KerasHub task's preprocessor and public attributes that were
    assigned after construction are copied too.

    Args:
        model: The model, which is not modified.
        replace_prior: Returns the clone's prior for each prior of `model`. The default removes all.
        config_overrides: For some layers, regularizers to put in their configs.
    """
    validate_built_model(model)
    priors, layers = traversal.find_priors(model), traversal.list_layers(model)
    custom_classes = {type(c).__name__: type(c) for c in layers if not _is_from_keras(c)}
    parent_counts = collections.Counter(id(c) for p in layers for c in traversal.get_children(p))
    table = _ReferenceTable(custom_classes)
    overrides = [(p, "get_config", table.add_reference(replace_prior(p)).copy) for p in priors]
    for layer in layers:
        # Serializing would lose a function's closure, and an unregistered class's name.
        attributes = keras_internals.get_attributes(layer)
        objects = {name: value for name, value in attributes.items() if is_custom_object(value)}
        objects.update((config_overrides or {}).get(layer, {}))
        is_shared = parent_counts[id(layer)] > 1 and bool(layer.weights) and layer not in priors
        if objects or is_shared:
            overrides.append(
                (layer, "get_config", table.wrap_get_config(layer, objects, is_shared))
            )
    try:
        with hooks.override_attributes(overrides), ignore_lambda_warning():
            config = keras.saving.serialize_keras_object(model)
        clone = table.deserialize(config)
    except (NotImplementedError, TypeError, ValueError) as error:
        hint = "Give the layer named below a `get_config` that rebuilds it."
        if names := [layer.name for layer in layers if id(layer) in table.shared_layers]:
            hint += f" If none is named: Keras cannot rebuild nested models that share {names}."
        raise ValueError(
            f"Model '{model.name}' cannot be copied, as `model.save` could not restore it either. "
            f"{hint}\n\n{error}"
        ) from error

    copy_model_state(model, clone)
    finalize_layer_states(clone)
    if not config_overrides:  # A subclassed layer may have created a new prior in its constructor.
        for old, new in zip(*map(traversal.get_network_weights, (model, clone)), strict=True):
            if old.regularizer in priors and replace_prior(old.regularizer) is None:
                new.regularizer = None
    if any(not cls.__module__.startswith("keras_bayesreg") for cls in custom_classes.values()):
        _validate_same_outputs(model, clone)
    return clone


def clone_layer(layer: keras.Layer) -> Any:
    """Return a new layer with the same config, whether or not its classes are registered."""
    classes = {type(c).__name__: type(c) for c in traversal.list_layers(layer)}
    with keras.saving.custom_object_scope(classes):
        return type(layer).from_config(layer.get_config())


def finalize_layer_states(model: keras.Model) -> None:
    """Let layers such as `Normalization` update what they derive from newly assigned weights."""
    for layer in traversal.list_layers(model):
        if hasattr(layer, "finalize_state") and layer.weights:
            layer.finalize_state()


def is_custom_object(value: Any) -> bool:
    """Return whether `value` is a function, initializer, metric or the like from outside Keras."""
    has_config = hasattr(type(value), "get_config") and not isinstance(value, keras.Layer)
    return (isinstance(value, types.FunctionType) or has_config) and not _is_from_keras(value)


@contextlib.contextmanager
def ignore_lambda_warning() -> Iterator[None]:
    """Silence Keras's warning about serialized lambdas, for configs that stay in this process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        yield


class _ReferenceTable:
    """Passes objects through a config by reference, where Keras would copy each occurrence.

    Attributes:
        shared_layers: A reference to the single clone of each shared layer, by the original's id.
    """

    def __init__(self, custom_objects: Config) -> None:
        objects: list[Any] = []

        class Reference:
            @classmethod
            def from_config(cls, config: Config) -> Any:
                return objects[config["reference_index"]]

        self._objects, self._custom_objects = objects, {**custom_objects, "Reference": Reference}
        self.shared_layers: dict[int, Config] = {}

    def add_reference(self, value: Any) -> Config:
        self._objects.append(value)
        return {"reference_index": len(self._objects) - 1}

    def wrap_get_config(self, layer: keras.Layer, objects: Config, is_shared: bool) -> Callable:
        """Return a `get_config` for `layer` that references `objects`, and marks it if shared."""
        get_original_config = hooks.resolve_attribute(layer, "get_config")

        def get_config() -> Config:
            config = get_original_config()
            keys = objects.keys() & config.keys()
            references = {key: {"config": self.add_reference(objects[key])} for key in keys}
            return {**config, **references, **({"shared_as": id(layer)} if is_shared else {})}

        return get_config

    def deserialize(self, node: Config) -> Any:
        return keras.saving.deserialize_keras_object(
            self._resolve_references(node), self._custom_objects, safe_mode=False
        )

    def _resolve_references(self, node: Any) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(map(self._resolve_references, node))
        if not isinstance(node, dict):
            return node
        config = node.get("config")
        if isinstance(config, dict) and "shared_as" in config:
            if (key := config.pop("shared_as")) not in self.shared_layers:
                self.shared_layers[key] = self.add_reference(self.deserialize(node))
            config = self.shared_layers[key]
        if isinstance(config, dict) and list(config) == ["reference_index"]:
            if self._objects[config["reference_index"]] is None:
                return None
            header = {"module": None, "class_name": "Reference", "registered_name": "Reference"}
            graph_fields = {key: node[key] for key in ("name", "inbound_nodes") if key in node}
            return {**header, **graph_fields, "config": config}
        return {k: self._resolve_references(v) for k, v in node.items() if k != "compile_config"}


def _validate_same_outputs(model: keras.Model, clone: keras.Model) -> None:
    """Detect state that is neither in a config nor in a public attribute."""
    if (inputs := get_input_specs(model)) is None:
        return
    specs = keras.tree.flatten(inputs)
    if any(spec.dtype == "string" for spec in specs):
        return
    x = make_probe_batch(inputs, specs[0].shape[0] or 2)

    def compute_outputs(network: keras.Model) -> list[Tensor]:
        with make_stateless_scope(network):
            return keras.tree.flatten(network(x, training=False))

    try:
        expected = compute_outputs(model)
    except Exception:  # The user's layers may reject a synthetic input in any way.
        return
    differs = compute_relative_error(compute_outputs(clone), expected) > 1e-3
    if differs and compute_relative_error(compute_outputs(model), expected) < 1e-6:  # Not random.
        raise ValueError(
            f"Model '{model.name}' cannot be copied: rebuilt from its config, it computes "
            "something else. Give each class of your own a `get_config` with all its arguments."
        )


def _is_from_keras(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("keras.")
