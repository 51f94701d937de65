"""Running a layer without keeping its state updates."""

from collections.abc import Iterable
from typing import Any

import keras

from keras_bayesreg._types import Tensor

type VariableOverrides = Iterable[tuple[keras.Variable, Tensor]]


def make_stateless_scope(
    layer: keras.Layer, overrides: VariableOverrides = (), **kwargs: Any
) -> keras.StatelessScope:
    """Return a scope in which `layer` reads `overrides` or current values, and writes nothing."""
    pairs = {id(variable): (variable, value) for variable, value in overrides}
    current = [(v, v.value) for v in layer.variables if id(v) not in pairs]
    return keras.StatelessScope([*current, *pairs.values()], **kwargs)
