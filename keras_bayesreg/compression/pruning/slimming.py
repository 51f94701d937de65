"""Rebuilding a network without the units that do not affect its outputs."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data.arrays import convert_to_arrays
from keras_bayesreg._model import traversal
from keras_bayesreg._model.cloning import clone_model
from keras_bayesreg._model.input_specs import get_fixed_batch_size, get_input_specs
from keras_bayesreg._model.placeholders import make_probe_batch
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.autodiff import compute_relative_error
from keras_bayesreg.compression.pruning.dead_units import find_live_units, has_dead_weights
from keras_bayesreg.compression.pruning.graph import CALL_ERRORS
from keras_bayesreg.compression.pruning.slicing import SlicedModel, merge_lora_weights
from keras_bayesreg.compression.pruning.units import UnitGraph

_PROBE_SIZES = (32, 8, 96, 1024, 2)  # For open axes. Strides need more, position embeddings less.


def slim(model: keras.Model, x: Any = None) -> keras.Model:
    """Return the same function as a plain Keras model, without its dead units.

    Neurons, filters, attention heads and inputs that no output depends on are removed, and constant
    ones are folded into the next bias. Unsupported layers stay whole, as does a model with its own
    `call`. The result is compared with the original.

    Args:
        model: A built model, which is not modified.
        x: Example inputs for `model(x)`. They are needed only if it fails on random ones.

    Returns:
        A new model, not compiled. It takes what `model(x)` takes, so for a KerasHub task, call
        `model.preprocessor` first.

    Example:
        >>> dense = keras.layers.Dense
        >>> net = keras.Sequential([keras.Input((3,)), dense(4), dense(1)])
        >>> net.layers[1].kernel.assign([[1.0], [0.0], [0.0], [2.0]]) is not None
        True
        >>> kbr.compression.slim(net).get_layer(net.layers[0].name).units
        2
    """
    clone = clone_model(unwrap_model(model))
    merge_lora_weights(clone)
    if not has_dead_weights(clone):
        return clone
    if (x := _find_probe_batch(clone) if x is None else convert_to_arrays(x)) is None:
        reason = "it fails on random inputs. Pass example inputs as `x`"
    else:
        units = UnitGraph(clone, x)
        slim_model = remove_dead_units(units)
        if has_same_outputs(_run_model(slim_model, units.example_batch), units):
            return slim_model
        reason = "its outputs would change"
    warnings.warn(f"Model '{model.name}' keeps its dead units: {reason}.", stacklevel=2)
    return clone


def remove_dead_units(units: UnitGraph) -> keras.Model:
    keep_mask, bias_shifts = find_live_units(units)
    sliced = SlicedModel(units, keep_mask, bias_shifts)
    sliced.model.set_weights(sliced.gather_weights(units.model.get_weights()))
    for layer, shift in bias_shifts.items():
        bias = sliced.replacements[layer].bias
        bias.assign(bias.numpy() + shift[units.layers[layer].get_mask("outputs", keep_mask)])
    return sliced.model


def has_same_outputs(outputs: Nest, units: UnitGraph) -> bool:
    """Return whether `outputs` are those of `units.model` on its example batch."""
    is_half = any("16" in layer.compute_dtype for layer in traversal.list_layers(units.model))
    actual, expected = keras.tree.flatten(outputs), _run_model(units.model, units.example_batch)
    errors = (compute_relative_error([a], [b]) for a, b in zip(actual, expected, strict=True))
    return all(error < (0.05 if is_half else 1e-3) for error in errors)


def _run_model(model: keras.Model, x: Nest) -> list:
    with make_stateless_scope(model):
        return keras.tree.flatten(model(x, training=False))


def _find_probe_batch(model: keras.Model) -> Nest:
    """Return random inputs on which `model` has finite outputs, or None if there are none."""

    def convert_leaf(leaf: Any) -> np.ndarray:
        """Avoid 0, which is padding, except at the end of one example of a model that masks."""
        array = keras.ops.convert_to_numpy(leaf)
        if array.dtype.kind in "OSU":
            return array
        array = (array + 1).astype(array.dtype)
        if array.ndim > 1 and traversal.find_masking_layers(model):
            array[-1, array.shape[1] // 2 + 1 :] = 0
        return array

    for size in _PROBE_SIZES:
        x = make_probe_batch(get_input_specs(model), get_fixed_batch_size(model) or 2, size)
        x = keras.tree.map_structure(convert_leaf, x)
        try:
            outputs = list(map(keras.ops.convert_to_numpy, _run_model(model, x)))
        except CALL_ERRORS:
            continue
        if all(y.size and np.isfinite(y).all() for y in outputs):
            return x
    return None
