"""Splitting the data of `compress` into a training stream and a held-out set for the report."""

import collections
import hashlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._data.adapters import BatchReader, is_dataset
from keras_bayesreg._data.dataframes import get_column_names, reorder_columns
from keras_bayesreg._data.shuffling import shuffle_batches
from keras_bayesreg._data.streaming import BatchStream
from keras_bayesreg._model.wrapper import apply_preprocessor
from keras_bayesreg._types import Batch, Nest
from keras_bayesreg._utils.tensor_ops import flatten_non_none
from keras_bayesreg.compression.distillation.config import CONFIG

_BUFFER_BYTES = 2**30  # Of a data set, shuffled or cached at a time.


class DistillationData:
    """Validated training data, without a held-out part unless there is `validation_data`.

    The arguments are those of `compress`.

    Attributes:
        batch_size: The size of every training batch.
        steps_per_epoch: The number of batches in one pass.
        sample_inputs: Batches of inputs drawn from all of the data.
        held_out: Batches that training never sees.
        is_split_repeatable: Whether another run would hold out the same examples.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        validation_data: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
    ) -> None:
        self._is_dataset, self._class_weight = is_dataset(x), class_weight
        read_size = 2**62 if self._is_dataset else CONFIG.max_batch_size
        reader = BatchReader(x, y, read_size, class_weight is not None, sample_weight)
        self._read_chunks: Callable[[], Iterable[Batch]] = reader.read_chunks
        sizes = [
            (arrays.count_examples(b), arrays.count_bytes(b), self._compute_weights(b).sum())
            for b in reader
        ]
        num_examples, num_bytes, total_weight = np.sum(sizes, axis=0)
        if not total_weight > 0:
            raise ValueError("`sample_weight` is zero for every example.")
        self.num_examples, self._mean_weight = int(num_examples), total_weight / num_examples
        self.batch_size = (
            sizes[0][0]
            if self._is_dataset
            else batch_size or _choose_batch_size(num_examples, epochs)
        )

        max_cached = max(1, int(_BUFFER_BYTES / 4 * num_examples / num_bytes))
        self._held_out_indices, self.is_split_repeatable = np.zeros(0, int), True
        self._held_out_counts: collections.Counter[bytes] = collections.Counter()
        self._validation_dataset, num_held_out = None, 0
        if validation_data is not None:
            self.held_out: Iterable[Batch] = self._read_validation_data(validation_data, x)
        elif num_examples < 2:
            raise ValueError("`compress` needs more than one example, or `validation_data`.")
        else:
            num_held_out = min(math.ceil(num_examples / 10), CONFIG.max_held_out, max_cached)
            chunks = (
                self._split_dataset(num_held_out, num_bytes)
                if self._is_dataset
                else self._split_arrays(num_held_out)
            )
            self.held_out = _rebatch_chunks(chunks, self.batch_size)
        self.steps_per_epoch = math.ceil((num_examples - num_held_out) / self.batch_size)

        sample = reader.sample_examples(
            min(CONFIG.num_sample_batches * self.batch_size, max_cached)
        )
        batches = shuffle_batches(
            sample.read_chunks, self.batch_size, np.random.default_rng(0), _BUFFER_BYTES
        )
        num_batches = max(1, round(sample.num_examples / self.batch_size))
        self.sample_inputs = [next(batches)[0] for _ in range(num_batches)]

    @property
    def has_held_out_targets(self) -> bool:
        return next(iter(self.held_out))[1] is not None

    def evaluate(self, model: keras.Model) -> dict[str, float]:
        """Return the loss and metrics of `model` on `held_out`, or nothing without targets."""
        if not self.has_held_out_targets:
            return {}
        if self._validation_dataset is not None:
            return model.evaluate(self._validation_dataset, verbose=0, return_dict=True)
        batches = [(preprocess_inputs(model, x), y, weights) for x, y, weights in self.held_out]
        with BatchStream(lambda rng: iter(batches), 0, len(batches)).open_dataset() as dataset:
            # A KerasHub task's own `evaluate` would preprocess again.
            evaluate = (
                keras.Model.evaluate
                if hasattr(model, "preprocess_samples")
                else type(model).evaluate
            )
            return evaluate(model, dataset, verbose=0, return_dict=True)

    def make_stream(self, preprocess: Callable[[Nest], Nest]) -> BatchStream:
        """Return endless batches of `(preprocess(x), example_weights)`."""

        def iterate_batches(rng: np.random.Generator) -> Iterator[tuple]:
            for batch in self.iterate_training_batches(rng):
                weights = self._compute_weights(batch) / self._mean_weight
                yield preprocess(batch[0]), weights.astype("float32")

        return BatchStream(iterate_batches, np.random.randint(2**30))

    def iterate_training_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        if self._is_dataset:
            return shuffle_batches(self._read_training_chunks, self.batch_size, rng, _BUFFER_BYTES)
        (chunk,) = self._read_chunks()
        indices = np.setdiff1d(np.arange(self.num_examples), self._held_out_indices)
        index_batches = shuffle_batches(lambda: [indices], self.batch_size, rng, _BUFFER_BYTES)
        return (arrays.slice_examples(chunk, batch) for batch in index_batches)

    def _compute_weights(self, batch: Batch) -> np.ndarray:
        x, y, weights = batch
        if self._class_weight and weights is None:
            weights = arrays.convert_class_weight(y, self._class_weight)
        return arrays.compute_example_weights((x, y, weights))

    def _read_validation_data(self, validation_data: Any, training_x: Any) -> Iterable[Batch]:
        is_tuple = isinstance(validation_data, tuple | list)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(
            validation_data if is_tuple else (validation_data,)
        )
        x = reorder_columns(x, get_column_names(training_x))
        reader = BatchReader(x, y, self.batch_size, False, weights)
        self._validation_dataset = x if is_dataset(x) else None
        return reader if is_dataset(x) else list(reader)

    def _split_arrays(self, num_held_out: int) -> list[Batch]:
        indices = np.random.default_rng(0).choice(self.num_examples, num_held_out, replace=False)
        self._held_out_indices = np.sort(indices)
        return [
            arrays.slice_examples(chunk, self._held_out_indices) for chunk in self._read_chunks()
        ]

    def _split_dataset(self, num_held_out: int, num_bytes: int) -> list[Batch]:
        """Hold out examples by a hash of their inputs, as a data set may change its order."""
        counts, second_counts = self._count_hashes(), self._count_hashes()
        if counts != second_counts:
            self._cache_one_pass(num_bytes)
            counts = self._count_hashes()
        copies = [(key, index) for key, count in counts.items() for index in range(count)]
        copies.sort(key=lambda copy: hashlib.blake2b(copy[0] + b"%d" % copy[1]).digest())
        self._held_out_counts = collections.Counter(key for key, _ in copies[:num_held_out])
        return [
            arrays.slice_examples(chunk, mask)
            for chunk, mask in self._mark_held_out()
            if mask.any()
        ]

    def _cache_one_pass(self, num_bytes: int) -> None:
        """Fix the examples of a data set that augments, since no hash identifies them."""
        problem = "The data set `x` yields different examples in each pass, so none can be held out"
        if num_bytes > _BUFFER_BYTES:
            raise ValueError(
                f"{problem}, and a pass exceeds {_BUFFER_BYTES:,} bytes. Pass `validation_data`."
            )
        warnings.warn(
            f"{problem} unless one pass is cached and reused. Pass `validation_data` to train "
            "on new examples in each epoch.",
            stacklevel=5,
        )
        self._read_chunks, self.is_split_repeatable = list(self._read_chunks()).copy, False

    def _count_hashes(self) -> collections.Counter[bytes]:
        return collections.Counter(
            key for chunk in self._read_chunks() for key in _hash_examples(chunk[0])
        )

    def _mark_held_out(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """Make one pass, and yield each chunk with whether each of its examples is held out."""
        remaining = self._held_out_counts.copy()
        for chunk in self._read_chunks():
            mask = np.zeros(arrays.count_examples(chunk), bool)
            for index, key in enumerate(_hash_examples(chunk[0]) if remaining else ()):
                if remaining[key]:
                    mask[index], remaining[key] = True, remaining[key] - 1
            yield chunk, mask

    def _read_training_chunks(self) -> Iterator[Batch]:
        return (arrays.slice_examples(chunk, ~mask) for chunk, mask in self._mark_held_out())


def preprocess_inputs(model: keras.Model, x: Nest) -> Nest:
    """Apply the preprocessor of a KerasHub task to NumPy inputs. Other models have none."""
    if getattr(model, "preprocessor", None) is None or not hasattr(model, "preprocess_samples"):
        return x
    x = keras.tree.map_structure(lambda a: a.tolist() if a.dtype.kind in "OSU" else a, x)
    return arrays.convert_to_arrays(apply_preprocessor(model, x))


def _choose_batch_size(num_examples: int, epochs: int | None) -> int:
    """Return a batch size that gives a short run more steps."""
    size = num_examples * epochs / CONFIG.min_steps if epochs else math.inf
    return int(np.clip(size, CONFIG.min_batch_size, CONFIG.max_batch_size))


def _rebatch_chunks(chunks: list[Batch], batch_size: int) -> list[Batch]:
    """Return batches in which shapes alternate, as Keras infers open sizes from the first two."""
    groups = arrays.concatenate_by_shape(chunks)
    return [
        arrays.slice_examples(group, slice(start, start + batch_size))
        for start in range(0, max(map(arrays.count_examples, groups)), batch_size)
        for group in groups
        if start < arrays.count_examples(group)
    ]


def _hash_examples(x: Nest) -> list[bytes]:
    def serialize_row(row: Any) -> bytes:
        row = np.asarray(row)
        return str(row.tolist()).encode() if row.dtype.kind in "OSU" else row.tobytes()

    examples = zip(*flatten_non_none(x), strict=True)
    return [
        hashlib.blake2b(b"".join(map(serialize_row, rows)), digest_size=8).digest()
        for rows in examples
    ]
