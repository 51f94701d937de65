"""Caching the results of checks on a model until its settings change."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._model import keras_internals, traversal
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.autodiff import run_eagerly
from keras_bayesreg._utils.tensor_ops import flatten_non_none

_STATE_ATTRIBUTES = ("built", "training", "stop_training")
_cache: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def compute_fingerprint(*roots: Nest) -> list[Any]:
    """Return a value that changes when a setting of any layer under `roots` does."""
    layers = (layer for root in flatten_non_none(roots) for layer in traversal.list_layers(root))
    return [setting for layer in layers for setting in _list_settings(layer)]


def run_cached_check[T](layer: keras.Layer, key: Hashable, check_fn: Callable[[], T]) -> T:
    """Return `check_fn()`, run eagerly, and cached under `key` until `layer` changes."""
    results = _cache.setdefault(layer, {})
    fingerprint, result = results.get(key, (None, None))
    if fingerprint != compute_fingerprint(layer):
        result = run_eagerly(check_fn)
        results[key] = compute_fingerprint(layer), result
    return result


def _list_settings(layer: keras.Layer) -> Iterator[Any]:
    yield id(layer), layer.trainable, layer.compute_dtype
    for name, value in keras_internals.get_attributes(layer).items():
        is_method = callable(getattr(type(layer), name, None))
        if isinstance(value, np.ndarray):
            yield name, value.tobytes()
        elif name.startswith("_") or is_method or name in _STATE_ATTRIBUTES:
            continue
        elif isinstance(value, str | int | float | tuple) or callable(value):
            yield name, id(value) if callable(value) else repr(value)
