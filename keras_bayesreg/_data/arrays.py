"""Operations on nests of NumPy arrays, with examples on the first axis."""

import collections
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_bayesreg._data.dataframes import convert_dataframe
from keras_bayesreg._types import Batch, Nest
from keras_bayesreg._utils.tensor_ops import flatten_non_none, map_non_none


def convert_to_arrays(x: Any) -> Nest:
    """Convert to NumPy. A list of scalars becomes one array, and a list of arrays stays a list."""
    if isinstance(x, list | tuple) and all(np.isscalar(leaf) for leaf in keras.tree.flatten(x)):
        return np.asarray(x)

    def convert_leaf(leaf: Any) -> Any:
        if sparse.issparse(leaf):  # `slice_examples` densifies it, one batch at a time.
            return leaf.tocsr()
        if hasattr(leaf, "iloc"):
            return convert_dataframe(leaf)
        return keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else np.asarray(leaf)

    return map_non_none(convert_leaf, x)


def downcast_float64(array: np.ndarray) -> np.ndarray:
    """Convert float64 to Keras's floatx, as `fit` does."""
    return array.astype(keras.config.floatx()) if array.dtype == "float64" else array


def convert_to_tensors(nest: Nest) -> Nest:
    return map_non_none(lambda array: keras.ops.convert_to_tensor(downcast_float64(array)), nest)


def count_examples(nest: Nest) -> int:
    """Return the length of the first axis, which all arrays of `nest` must share."""
    lengths = {tuple(array.shape[:1]) for array in flatten_non_none(nest)}
    if len(lengths) > 1 or lengths == {()}:
        raise ValueError(
            "Inputs, targets and weights must hold the same number of examples, and a data set "
            f"must be batched. Received first axes of {sorted(lengths)}."
        )
    return lengths.pop()[0]


def count_bytes(nest: Nest) -> int:
    return sum(array.size * array.dtype.itemsize for array in flatten_non_none(nest))


def slice_examples(nest: Nest, indices: slice | np.ndarray) -> Nest:
    """Index the first axis of each array. Sparse matrices come back dense."""
    return map_non_none(lambda a: a[indices].toarray() if sparse.issparse(a) else a[indices], nest)


def concatenate_by_shape(batches: list) -> list:
    """Concatenate the batches whose examples have the same shapes: one result for each shape."""
    groups = collections.defaultdict(list)
    for batch in batches:
        groups[str(map_non_none(lambda array: array.shape[1:], batch))].append(batch)
    return [
        keras.tree.map_structure(lambda *a: None if a[0] is None else np.concatenate(a), *group)
        for group in groups.values()
    ]


def compute_example_weights(batch: Batch) -> np.ndarray:
    """Return each example's mean sample weight, or ones if `batch` has no weights."""
    weights = [w.reshape(len(w), -1).mean(axis=1) for w in flatten_non_none(batch[2])]
    return np.mean(weights, axis=0, dtype="float64") if weights else np.ones(count_examples(batch))


def convert_class_weight(y: np.ndarray, class_weight: dict[Any, float]) -> np.ndarray:
    """Return the sample weights that `class_weight` gives to sparse or one-hot labels `y`."""
    labels = y if y.ndim == 1 else y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
    weights = {int(label): float(weight) for label, weight in class_weight.items()}
    get_weight = np.vectorize(lambda label: weights.get(round(label), 1.0))
    return get_weight(labels.astype(float))


def validate_finite_batch(batch: tuple, names: tuple = ("x", "y", "sample_weight")) -> Any:
    """Return `batch`, or raise with the name of its element that holds NaN or infinite values."""
    for name, nest in zip(names, batch, strict=False):
        for array in flatten_non_none(nest):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise ValueError(f"`{name}` holds NaN or infinite values. Drop or fill them first.")
    return batch
