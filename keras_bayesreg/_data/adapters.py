"""Reading arrays, data frames, data sets and generators as NumPy batches."""

import copy
import itertools
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._types import Batch
from keras_bayesreg._utils.tensor_ops import append_axes, map_non_none
from keras_bayesreg._utils.validation import validate_count

EMPTY_DATA_MESSAGE = "The data holds no examples."
MISSING_TARGETS_MESSAGE = "There are no targets. Pass `y`, or a data set of (x, y) batches."
_PROGRESS_DELAY_SECONDS = 3.0
_INFINITE_CARDINALITY = -1  # As in `tf.data`.


class DataSource:
    """Data in any form that `fit` accepts, read in chunks of `(x, y, sample_weight)`.

    Args:
        x: Arrays or data frames; or batches, from a data set or a generator.
        y: The targets, if `x` is not a data set.
        sample_weight: The weight of each example, if `x` is not a data set.
        class_weight: As for `fit`, for data that has no sample weights.
        require_targets: Whether data without targets is an error.
        name: The argument that error messages name.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: dict[Any, float] | None = None,
        require_targets: bool = True,
        name: str = "x",
    ) -> None:
        self._elements: Any = x
        self._class_weight, self._require_targets, self._name = class_weight, require_targets, name
        self._num_examples = 0  # 0 while unknown.
        if not is_dataset(x):
            self._elements = [tuple(map(arrays.convert_to_arrays, (x, y, sample_weight)))]
            self._num_examples = arrays.count_examples(self._elements[0])
        elif y is not None or sample_weight is not None:
            argument = "sample_weight" if y is None else "y"
            raise ValueError(
                f"`{argument}` must be None when `x` is a data set. Let the data set yield it."
            )

    def read_chunks(self) -> Iterator[Batch]:
        """Make one training pass: yield a data set's own batches, or all the arrays at once.

        A `PyDataset` gets its epoch hooks around the pass, as it does in `fit`.
        """
        has_hooks = isinstance(self._elements, keras.utils.PyDataset)
        if has_hooks:
            self._elements.on_epoch_begin()
        yield from map(self._convert_element, _iterate_elements(self._elements))
        if has_hooks:
            self._elements.on_epoch_end()
        if isinstance(self._elements, Iterator):
            raise ValueError(
                f"The generator `{self._name}` ran out. Make it endless, or pass a data set."
            )

    def peek_chunk(self) -> Batch:
        """Return the first chunk, which the next pass still yields."""
        elements = _iterate_elements(self._elements)
        head = list(itertools.islice(elements, 1))
        if isinstance(self._elements, Iterator):
            self._elements = itertools.chain(head, elements)
        if not head or not arrays.count_examples(chunk := self._convert_element(head[0])):
            raise ValueError(f"`{self._name}` holds no examples.")
        return chunk

    def _convert_element(self, element: Any) -> Batch:
        x, y, weights = map(arrays.convert_to_arrays, keras.utils.unpack_x_y_sample_weight(element))
        if self._require_targets and y is None:
            raise ValueError(MISSING_TARGETS_MESSAGE)
        if self._class_weight and weights is None:
            weights = arrays.convert_class_weight(y, self._class_weight)
        return x, y, weights


class BatchReader(DataSource):
    """A finite `DataSource` that is read several times, in validated batches of bounded size.

    Args:
        batch_size: The maximum batch size. A data set's larger batches are split.
        verbose: Whether a pass that takes more than a few seconds shows a progress bar.
        allow_nan_inputs: Whether `x` may hold non-finite values, for a model that imputes them.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        batch_size: int = 256,
        require_targets: bool = True,
        sample_weight: Any = None,
        class_weight: dict[Any, float] | None = None,
        verbose: int = 0,
        allow_nan_inputs: bool = False,
    ) -> None:
        self.batch_size = validate_count("batch_size", batch_size)
        self._verbose, self._allow_nan, self._total_weight = verbose, allow_nan_inputs, 0.0
        if isinstance(x, Iterator):
            raise ValueError(
                "`x` is read several times, so it cannot be a generator. Pass arrays, a "
                "`tf.data.Dataset` or a `keras.utils.PyDataset`."
            )
        super().__init__(x, y, sample_weight, class_weight, require_targets)
        if get_cardinality(x) == _INFINITE_CARDINALITY:
            raise ValueError("The data set `x` is endless. Pass it without `repeat()`.")

    def __iter__(self) -> Iterator[Batch]:
        return self.read_batches(self.batch_size)

    @property
    def num_examples(self) -> int:
        """The number of examples. For a data set it costs a pass, unless one has been made."""
        return self._num_examples or sum(map(arrays.count_examples, self))

    @property
    def total_weight(self) -> float:
        """The sum of the example weights. It costs a pass, unless one has been made."""
        return self._total_weight or sum(arrays.compute_example_weights(b).sum() for b in self)

    def read_batches(self, max_batch_size: int) -> Iterator[Batch]:
        """Make one pass, in batches that exceed neither `batch_size` nor `max_batch_size`.

        No epoch hook is called, so that each pass over a `PyDataset` reads the same examples.
        """
        batch_size, num_examples, total_weight = min(max_batch_size, self.batch_size), 0, 0.0
        progress = keras.utils.Progbar(self._num_examples or None, unit_name="example")
        progress_start = time.monotonic() + (_PROGRESS_DELAY_SECONDS if self._verbose else np.inf)
        for chunk in map(self._convert_element, _iterate_elements(self._elements)):
            for start in range(0, arrays.count_examples(chunk), batch_size):
                batch = arrays.slice_examples(chunk, slice(start, start + batch_size))
                arrays.validate_finite_batch((None, *batch[1:]) if self._allow_nan else batch)
                yield batch
                num_examples += arrays.count_examples(batch)
                total_weight += arrays.compute_example_weights(batch).sum()
                if time.monotonic() > progress_start:
                    progress.update(num_examples, finalize=False)
        if not num_examples:
            raise ValueError(EMPTY_DATA_MESSAGE)
        if time.monotonic() > progress_start:
            progress.update(num_examples, finalize=True)
        self._num_examples, self._total_weight = num_examples, total_weight

    def sample_examples(self, num_examples: int, seed: int | None = 0) -> BatchReader:
        """Importance-sample about `num_examples` by weight, with weights that stay unbiased."""
        rng, chunks, total_weight = np.random.default_rng(seed), [], self.total_weight
        for batch in self:
            p = np.minimum(arrays.compute_example_weights(batch) * num_examples / total_weight, 1)
            if len(indices := np.flatnonzero(rng.random(len(p)) < p)):
                x, y, weights = arrays.slice_examples(batch, indices)
                weights = map_non_none(lambda w, p=p[indices]: w / append_axes(p, w.ndim), weights)
                chunks.append((x, y, weights))
        sample = copy.copy(self)
        sample._elements = arrays.concatenate_by_shape(chunks)
        sample._num_examples, sample._total_weight = 0, 0.0
        return sample


def is_dataset(x: Any) -> bool:
    """Return whether `x` yields batches, as opposed to being arrays or data frames."""
    is_array_like = hasattr(x, "shape") or isinstance(x, list | tuple | dict)
    return not is_array_like and isinstance(x, keras.utils.PyDataset | Iterable)


def get_cardinality(x: Any) -> int | None:
    """Return a data set's number of batches without reading it: -1 if infinite, None if unknown."""
    if isinstance(x, keras.utils.PyDataset):
        return _INFINITE_CARDINALITY if x.num_batches is None else x.num_batches
    if hasattr(x, "cardinality"):  # A method of `tf.data`, and a property when distributed.
        cardinality = int(x.cardinality() if callable(x.cardinality) else x.cardinality)
        return cardinality if cardinality >= _INFINITE_CARDINALITY else None
    # A `DataLoader` has a length only if its own `dataset` does.
    return len(x) if is_dataset(x) and isinstance(getattr(x, "dataset", x), Sized) else None


def validate_fit_data(x: Any, steps_per_epoch: int | None) -> None:
    """Raise for data on which `fit` would run no step, or never finish its first epoch."""
    if steps_per_epoch is None and get_cardinality(x) == _INFINITE_CARDINALITY:
        raise ValueError("The data set `x` is endless. Pass `steps_per_epoch`, or drop `repeat()`.")
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(x)]
    if any(shape[:1] == (0,) for shape in shapes) or get_cardinality(x) == 0:
        raise ValueError(EMPTY_DATA_MESSAGE)


def _iterate_elements(elements: Any) -> Iterator[Any]:
    if isinstance(elements, keras.utils.PyDataset):
        return map(elements.__getitem__, itertools.islice(itertools.count(), elements.num_batches))
    return iter(elements)
