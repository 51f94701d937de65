"""Feeding `fit` from a Python iterator."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._backend import backend
from keras_bayesreg._data.arrays import downcast_float64
from keras_bayesreg._utils.tensor_ops import map_non_none


class BatchStream(keras.utils.PyDataset):
    """A sequential stream of batches. An infinite one spares `fit` a new pipeline at each epoch.

    Args:
        make_iterator: Returns an iterator of `(x, y, sample_weight)`, given a random generator.
        seed: The seed of that generator.
        num_batches: The length of the stream, or None if it is infinite.
    """

    def __init__(
        self,
        make_iterator: Callable[[np.random.Generator], Iterator],
        seed: int,
        num_batches: int | None = None,
    ) -> None:
        super().__init__()
        self._make_iterator, self._seed, self._num_batches = make_iterator, seed, num_batches
        self._last_index: float = math.inf
        self._first_error: Exception | None = None
        self._lock = threading.Lock()

    @property
    def num_batches(self) -> int | None:
        return self._num_batches

    def __getitem__(self, index: int) -> tuple:
        with self._lock:
            if index <= self._last_index:  # Keras peeks, then restarts at its worker's index.
                self._iterator = self._make_iterator(np.random.default_rng([self._seed, index]))
            self._last_index = index
            try:
                batch = keras.utils.pack_x_y_sample_weight(*next(self._iterator))
                return map_non_none(downcast_float64, batch)
            except Exception as error:
                self._first_error = self._first_error or error
                raise

    @contextlib.contextmanager
    def open_dataset(self) -> Iterator[Any]:
        """Yield the `x` for `fit`. An error in the iterator is re-raised without its wrapper."""
        try:
            yield backend.adapt_dataset(self, [self[i] for i in range(self._num_batches or 2)])
        except Exception as error:
            raise self._first_error or error from None
