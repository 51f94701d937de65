"""Tokenizing text outside the model, since only TensorFlow has string tensors."""

from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._model.wrapper import apply_preprocessor
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.tensor_ops import flatten_non_none


def tokenize_inputs(network: keras.Model, x: Nest) -> Nest:
    """Return token arrays for the strings `x` of a KerasHub task, and any other `x` unchanged."""
    if not _has_tokenizer(network):
        return x
    x = arrays.convert_to_arrays(x)
    if not all(array.dtype.kind in "USO" for array in flatten_non_none(x)):
        return x

    def convert_to_list(array: np.ndarray) -> list[str]:
        return [s.decode() if isinstance(s, bytes) else s for s in array.ravel().tolist()]

    strings = tuple(map(convert_to_list, flatten_non_none(x)))  # Several are segments of one text.
    tokens = apply_preprocessor(network, strings[0] if len(strings) == 1 else strings)
    return arrays.convert_to_arrays(tokens)


def tokenize_data(network: keras.Model, data: Any) -> Any:
    """Apply `tokenize_inputs` to arrays, or lazily to the inputs of a data set or generator."""
    if not _has_tokenizer(network):
        return data
    if not adapters.is_dataset(data):
        return tokenize_inputs(network, data)
    if hasattr(data, "map"):

        def tokenize_tensors(*element: Any) -> Any:
            x, *others = element
            return apply_preprocessor(network, x), *others

        return data.map(tokenize_tensors)
    if isinstance(data, keras.utils.PyDataset):
        return _TokenizedDataset(network, data)
    if adapters.get_cardinality(data) is None:
        return (_tokenize_element(network, element) for element in data)
    return _TokenizedDataset(network, list(data))  # A `DataLoader` has no random access.


class _TokenizedDataset(keras.utils.PyDataset):
    def __init__(self, network: keras.Model, batches: Any) -> None:
        super().__init__()
        self._network, self._batches = network, batches
        if isinstance(batches, keras.utils.PyDataset):
            self.on_epoch_begin, self.on_epoch_end = batches.on_epoch_begin, batches.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return len(self._batches) if isinstance(self._batches, list) else self._batches.num_batches

    def __getitem__(self, index: int) -> tuple:
        return _tokenize_element(self._network, self._batches[index])


def _tokenize_element(network: keras.Model, element: Any) -> tuple:
    is_packed = isinstance(element, tuple | list) and not isinstance(element[0], str | bytes)
    x, *others = element if is_packed else (element,)
    return tokenize_inputs(network, x), *map(arrays.convert_to_arrays, others)


def _has_tokenizer(network: keras.Model) -> bool:
    return getattr(getattr(network, "preprocessor", None), "tokenizer", None) is not None
