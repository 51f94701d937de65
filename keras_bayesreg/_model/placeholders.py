"""Symbolic and synthetic inputs."""

import keras
import numpy as np

from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, get_dtype, map_non_none


def make_placeholders(batch_shapes: Nest) -> Nest:
    """Return float placeholders with any batch size. A flat dict's keys become their names."""
    inputs = keras.tree.map_shape_structure(lambda s: keras.Input(tuple(s)[1:]), batch_shapes)
    if isinstance(inputs, dict) and not any(map(keras.tree.is_nested, inputs.values())):
        return {key: keras.Input(x.shape[1:], name=key) for key, x in inputs.items()}
    return inputs


def make_placeholders_like(x: Nest) -> Nest:
    """Return placeholders with the example shapes and dtypes of `x`, and any batch size."""
    return map_non_none(lambda t: keras.Input(tuple(t.shape)[1:], dtype=get_dtype(t)), x)


def copy_placeholders(inputs: Nest) -> Nest:
    """Return new placeholders with the batch shapes, dtypes and names of `inputs`."""
    return map_non_none(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name), inputs
    )


def make_probe_batch(x: Nest, batch_size: int = 2, open_size: int = 32, seed: int = 0) -> Nest:
    """Return random tensors like `x`, free of the ties and zeros of real data.

    Floats are uniform in [0.1, 0.9], integers are 0 and strings are empty. Each unknown dimension
    has the length `open_size`.
    """
    rng = np.random.default_rng(seed)

    def make_tensor(leaf: Tensor) -> Tensor:
        shape = (batch_size, *(open_size if size is None else size for size in leaf.shape[1:]))
        is_text = get_dtype(leaf) == "string"
        return cast_like(np.full(shape, "") if is_text else rng.uniform(0.1, 0.9, shape), leaf)

    return map_non_none(make_tensor, x)
