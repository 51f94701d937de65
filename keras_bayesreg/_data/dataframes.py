"""Converting data frames, and matching their columns by name."""

from typing import Any

import keras
import numpy as np

type ColumnNames = list[list[str] | None]
"""For each flattened input, its column names, or None if it has none."""


def convert_dataframe(frame: Any) -> np.ndarray | dict[str, np.ndarray]:
    """Convert a pandas frame or series to one array of numbers or of text.

    Mixed or nullable numbers become floats. A frame with both text and numbers has no common dtype,
    and becomes a dict with one array of shape (rows, 1) for each column.
    """
    if (array := np.asarray(frame)).dtype != object:
        return array
    is_text = np.vectorize(lambda value: isinstance(value, str), otypes=[bool])(array)
    if is_text.all():
        return array
    if not is_text.any():
        return frame.to_numpy("float64", na_value=np.nan)
    if array.ndim == 1:
        raise ValueError(
            f"Column {frame.name!r} must hold only text or only numbers. Received text, and "
            f"{array[~is_text][0]!r} in row {np.argmin(is_text)}. Fill missing text first."
        )
    return {name: np.asarray(convert_dataframe(frame[name]))[:, None] for name in frame.columns}


def get_column_names(x: Any) -> ColumnNames:
    """Return the column names of each input in `x`, or an empty list if none is a data frame."""

    def get_names(leaf: Any) -> list[str] | None:
        columns = list(getattr(leaf, "columns", ()))
        return None if columns == list(range(len(columns))) else list(map(str, columns))

    leaves = keras.tree.flatten(x)
    has_frames = any(hasattr(leaf, "columns") and hasattr(leaf, "shape") for leaf in leaves)
    return list(map(get_names, leaves)) if has_frames else []


def reorder_columns(x: Any, expected_names: ColumnNames) -> Any:
    """Put the columns of each data frame in `x` in the order of `expected_names`."""

    def reorder_frame(frame: Any, actual: list[str] | None, expected: list[str] | None) -> Any:
        if actual is None or expected is None or actual == expected:
            return frame
        if sorted(actual) != sorted(set(expected)):
            raise ValueError(
                "The data frame must have the columns that it had at fitting, each once. "
                f"Missing: {sorted(set(expected) - set(actual))}. "
                f"Unexpected: {sorted(set(actual) - set(expected))}."
            )
        return frame[[list(frame.columns)[actual.index(name)] for name in expected]]

    if not (expected_names and (actual_names := get_column_names(x))):
        return x
    frames = map(reorder_frame, keras.tree.flatten(x), actual_names, expected_names)
    return keras.tree.pack_sequence_as(x, list(frames))
