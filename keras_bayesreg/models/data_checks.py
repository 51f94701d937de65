"""Keeping invalid training data from reaching the weights, and reporting it."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._data import adapters
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import is_float, map_non_none


def replace_non_finite(nest: Nest) -> tuple[Nest, Tensor]:
    """Return `nest` with zeros for its NaN and infinite values, and the number of those."""
    counts = [ops.zeros((), "float32")]

    def replace_values(tensor: Tensor) -> Tensor:
        if not is_float(tensor):
            return tensor
        is_finite = ops.isfinite(tensor)
        counts.append(ops.sum(ops.cast(ops.logical_not(is_finite), "float32")))
        return ops.where(is_finite, tensor, ops.zeros_like(tensor))

    return map_non_none(replace_values, nest), sum(counts)


def validate_point_units(network: StatelessModel, target_kinds: Nest, x: Any, y: Any) -> None:
    """Raise for normalized coordinates, which a transform would treat as pixels."""
    if "points" not in keras.tree.flatten(target_kinds) or isinstance(x, Iterator):
        return
    y = adapters.DataSource(x, y).peek_chunk()[1]
    pairs: Iterable = [(target_kinds, y)]
    if network.run_symbolically():
        pairs = zip(network.match_outputs(target_kinds), network.match_outputs(y), strict=False)
    for kind, points in pairs:
        if kind == "points" and isinstance(points, np.ndarray) and np.abs(points).max() <= 1:
            raise ValueError(
                'With targets="points", `y` must be in pixels. Received coordinates within ±1. '
                "Multiply them by the image size, and end the network in a `Rescaling` layer."
            )


class DataCheckCallback(keras.callbacks.Callback):
    """Raises after an epoch that had no step, or in which `non_finite_count` is positive.

    XLA would remove an assertion inside the step, and a check after each step would stall a GPU.
    """

    def __init__(self, non_finite_count: keras.metrics.Sum) -> None:
        super().__init__()
        self._non_finite_count = non_finite_count

    def on_test_begin(self, logs: Any = None) -> None:  # Validation resets every metric.
        self._validate_count()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._validate_count()
        if "loss" not in logs:
            raise ValueError(adapters.EMPTY_DATA_MESSAGE)

    def _validate_count(self) -> None:
        _ = self.model  # On JAX, this property synchronizes the variables.
        if count := int(self._non_finite_count.result()):
            raise ValueError(
                f"The training data holds NaN or infinite values: {count:,} in this epoch. Drop or "
                "fill them, or pass `check_finite=False` if the network imputes them. Their "
                "batches gave no gradient, so the weights are still finite."
            )
