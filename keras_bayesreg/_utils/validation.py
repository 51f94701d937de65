"""Argument validation. Each error names the argument, the requirement and the received value."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_bayesreg._types import Shape


def validate_finite(name: str, value: Any, max_ndim: int = 0) -> np.ndarray:
    """Return `value` as a float64 array of finite numbers with at most `max_ndim` axes."""
    expected = "a finite number" if max_ndim == 0 else "a finite number or a vector of them"
    error = ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    try:
        array = np.asarray(value)
    except ValueError:
        raise error from None
    is_numeric = array.dtype.kind in "iuf"
    if not (is_numeric and array.size and array.ndim <= max_ndim and np.isfinite(array).all()):
        raise error
    return array.astype("float64")


def validate_positive(name: str, value: Any, max_ndim: int = 0) -> np.ndarray:
    array = validate_finite(name, value, max_ndim)
    if (array <= 0).any():
        raise ValueError(f"`{name}` must be positive. Received: {name}={value!r}")
    return array


def validate_non_negative(name: str, value: Any, max_ndim: int = 0) -> np.ndarray:
    array = validate_finite(name, value, max_ndim)
    if (array < 0).any():
        raise ValueError(f"`{name}` must not be negative. Received: {name}={value!r}")
    return array


def validate_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def validate_choice[T](name: str, value: T, choices: Sequence[T]) -> T:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {tuple(choices)}. Received: {name}={value!r}")
    return value


def validate_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a `keras.Model`. Received: model={model!r}")


def validate_built_model(model: Any) -> None:
    validate_model(model)
    if not model.built:
        raise ValueError(
            f"Model '{model.name}' has no weights yet. Start it with `keras.Input`, or call it on "
            "a batch first."
        )


def are_shapes_compatible(a: Shape, b: Shape) -> bool:
    """Return whether two shapes can be equal, where None matches any size."""
    return len(a) == len(b) and all(m == n or None in (m, n) for m, n in zip(a, b, strict=True))


@contextlib.contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Turn a failed import into an error that names the package extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs `{error.name}`, which comes with the `{extra_name}` extra: "
            f'pip install "keras-bayesreg[{extra_name}]"',
            name=error.name,
        ) from error
