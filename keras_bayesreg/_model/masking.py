"""Detecting the steps that a model masks as padding, which a transform must leave unchanged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_bayesreg._model import hooks, traversal
from keras_bayesreg._model.check_cache import run_cached_check
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._model.placeholders import make_probe_batch
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like


class Padding(NamedTuple):
    """The value that fills a padded step, and the axes of the input that one step spans."""

    value: float
    feature_axes: tuple[int, ...]

    def fill_forward(self, x: Tensor) -> Tensor:
        """Replace each padded step by the previous valid one, or by the first if there is none."""
        for axis in (a for a in range(1, len(x.shape)) if a not in self.feature_axes):
            is_valid = ops.cast(ops.logical_not(self._is_padded(x)), "int32")
            positions = ops.cumsum(ops.ones_like(is_valid), axis)
            valid_first = ops.argsort(positions + (1 - is_valid) * ops.shape(x)[axis], axis)
            last_valid = ops.maximum(ops.cumsum(is_valid, axis) - 1, 0)
            indices = ops.take_along_axis(valid_first, last_valid, axis)
            x = ops.reshape(ops.take_along_axis(x, indices, axis), ops.shape(x))
        return x

    def restore_padding(self, original: Tensor, transformed: Tensor) -> Tensor:
        return ops.where(self._is_padded(original), original, transformed)

    def _is_padded(self, x: Tensor) -> Tensor:
        is_equal = x == self.value
        return ops.all(is_equal, self.feature_axes, True) if self.feature_axes else is_equal


def detect_padding(model: keras.Model, x: Nest, leaf_index: int) -> Padding | None:
    """Return how one leaf of `x` is padded, or None if it reaches no `Masking` layer."""
    layers = [c for c in traversal.find_masking_layers(model) if hasattr(c, "mask_value")]
    if not layers:
        return None
    path, leaf = keras.tree.flatten_with_path(x)[leaf_index]
    key = "padding", path, len(leaf.shape)
    return run_cached_check(model, key, lambda: _probe_padding(model, layers, x, leaf_index))


def _probe_padding(
    model: keras.Model, masking_layers: list[keras.Layer], x: Nest, leaf_index: int
) -> Padding | None:
    """Perturb one leaf of a probe batch, and observe which steps change at each masking layer."""
    leaves = keras.tree.flatten(make_probe_batch(x, get_fixed_batch_size(model) or 2))
    probe, axes = leaves[leaf_index], range(1, len(leaves[leaf_index].shape))

    def collect_calls(leaf: Tensor) -> list[tuple[keras.Layer, Tensor]]:
        calls = []

        def record_call(layer: keras.Layer, call: Callable, inputs: Tensor, **kwargs: Any) -> Any:
            calls.append((layer, inputs))
            return call(inputs, **kwargs)

        batch = [*leaves[:leaf_index], leaf, *leaves[leaf_index + 1 :]]
        # JAX empties the variables during `fit`. Any small constant propagates a perturbation.
        overrides = [(v, ops.cast(ops.full(v.shape, 0.01), v.dtype)) for v in model.variables]
        with keras.StatelessScope(overrides), hooks.intercept_calls(masking_layers, record_call):
            model(keras.tree.pack_sequence_as(x, batch), training=False)
        return calls

    def find_changed_steps(call_index: int, factor: Any) -> np.ndarray:
        perturbed = collect_calls(probe * cast_like(factor, probe))[call_index][1]
        return ops.convert_to_numpy(ops.any(perturbed != baseline[call_index][1], -1))

    baseline, indices = collect_calls(probe), np.indices(probe.shape, sparse=True)
    for call_index, (layer, _) in enumerate(baseline):
        changed = find_changed_steps(call_index, 2.0)
        for value in (layer.mask_value, 0.0) if changed.any() else ():  # It may be rescaled.
            constant_inputs = collect_calls(ops.full_like(probe, value))[call_index][1]
            if ops.any(ops.all(constant_inputs == layer.mask_value, -1)):
                # The first slice along a feature axis is part of every step.
                by_axis = {a: find_changed_steps(call_index, 1 + (indices[a] == 0)) for a in axes}
                return Padding(value, tuple(a for a in axes if np.all(by_axis[a] == changed)))
    return None
