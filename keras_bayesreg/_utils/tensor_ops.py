"""Operations on tensors and nests that several packages share."""

from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np
from keras import ops

from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.validation import are_shapes_compatible


def get_dtype(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def is_float(x: Tensor) -> bool:
    return keras.backend.is_float_dtype(get_dtype(x))


def convert_to_float(x: Tensor, default_dtype: str | None = None) -> Tensor:
    """Convert `x` to a tensor. Floats keep their dtype; others get `default_dtype` or floatx."""
    x = ops.convert_to_tensor(x.value if isinstance(x, keras.Variable) else x)
    return x if is_float(x) else ops.cast(x, default_dtype or keras.config.floatx())


def upcast_to_float32(x: Tensor) -> Tensor:
    """Convert to float32, or keep float64. Half precision is too coarse for squares and sums."""
    x = convert_to_float(x)
    return x if get_dtype(x) in ("float32", "float64") else ops.cast(x, "float32")


def cast_like(value: Tensor, x: Tensor) -> Tensor:
    """Convert `value` to a tensor with the dtype of `x`."""
    return ops.convert_to_tensor(value, get_dtype(x))


def append_axes(values: Tensor, ndim: int) -> Tensor:
    """Append axes of size 1 up to rank `ndim`, so that `values` broadcasts along leading axes."""
    return values[(..., *[None] * (ndim - len(values.shape)))]


def conform_targets(targets: Tensor, outputs: Tensor) -> Tensor:
    """Give `targets` the dtype and shape of `outputs`, adding or dropping a last axis of size 1."""
    dtype = get_dtype(outputs)
    t = ops.cast(targets, dtype) if ops.is_tensor(targets) else cast_like(targets, outputs)
    received_shape = tuple(t.shape)
    if len(t.shape) == len(outputs.shape) - 1:
        t = t[..., None]
    elif len(t.shape) == len(outputs.shape) + 1 and t.shape[-1] == 1:
        t = t[..., 0]
    if not are_shapes_compatible(tuple(t.shape), tuple(outputs.shape)):
        raise ValueError(
            f"The targets must be shaped like the outputs, {tuple(outputs.shape)}. "
            f"Received targets of shape {received_shape}."
        )
    return t


def materialize_tensor(x: Tensor) -> Tensor:
    """Divide by 1. XLA stores a quotient, but recomputes cheaper operations in each consumer."""
    return x / (1 + 0 * x)


def sum_per_example(x: Tensor) -> Tensor:
    return ops.sum(x, axis=tuple(range(1, len(x.shape)))) if len(x.shape) > 1 else x


def dot_per_example(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """Return each example's inner product, summed over the tensors of the two lists."""
    pairs = zip(xs, ys, strict=True)
    return sum(sum_per_example(upcast_to_float32(x) * upcast_to_float32(y)) for x, y in pairs)


def to_numpy(x: Tensor) -> np.ndarray:
    """Copy to a float64 array, which later updates of a variable do not alter."""
    return np.array(ops.convert_to_numpy(x), dtype="float64")


def map_non_none(fn: Callable, nest: Nest) -> Nest:
    """Apply `fn` to every leaf of `nest` that is not None."""
    return keras.tree.map_structure(lambda leaf: leaf if leaf is None else fn(leaf), nest)


def flatten_non_none(nest: Nest) -> list:
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def deduplicate_by_id[T](items: Iterable[T]) -> list[T]:
    """Drop repeated objects, and keep the order."""
    return list({id(item): item for item in items}.values())
