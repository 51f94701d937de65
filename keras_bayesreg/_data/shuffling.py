"""Shuffling in bounded memory, and stratified sampling."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.validation import validate_count


def shuffle_batches(
    read_chunks: Callable[[], Iterable[Nest]],
    batch_size: int,
    rng: np.random.Generator,
    max_bytes: int,
    max_examples: float = math.inf,
) -> Iterator[Nest]:
    """Call `read_chunks()` repeatedly, and yield its examples in random batches of `batch_size`.

    The shuffle buffer holds about `max_bytes` or `max_examples`. A larger chunk, such as a
    memory-mapped array, is indexed without a copy. Iteration ends after a pass with no examples.
    """
    has_examples = True
    while has_examples:
        has_examples = False
        for buffer in _fill_buffers(read_chunks(), max_bytes, max_examples):
            has_examples = True
            groups = buffer if len(buffer) == 1 else arrays.concatenate_by_shape(buffer)
            batches = [
                _sample_batch_indices(arrays.count_examples(g), batch_size, rng) for g in groups
            ]
            # Shapes are interleaved, as Keras infers the open sizes from the first two batches.
            positions = np.concatenate([np.arange(len(b)) / len(b) for b in batches])
            group_indices = np.repeat(np.arange(len(groups)), list(map(len, batches)))
            iterators = list(map(iter, batches))
            for index in group_indices[np.argsort(positions, kind="stable")]:
                yield arrays.slice_examples(groups[index], next(iterators[index]))


def sample_balanced_indices(labels: np.ndarray, num_examples: int, seed: int) -> np.ndarray:
    """Return `num_examples` random indices, as evenly over the classes as their counts allow."""
    if validate_count("size", num_examples) > len(labels):
        raise ValueError(f"Cannot sample {num_examples} examples: there are only {len(labels)}.")
    order = np.random.default_rng(seed).permutation(len(labels))
    rank_in_class = np.empty(len(labels), int)
    for label in np.unique(labels):
        is_member = labels[order] == label
        rank_in_class[is_member] = np.arange(is_member.sum())
    return order[np.argsort(rank_in_class, kind="stable")[:num_examples]]


def _fill_buffers(chunks: Iterable[Nest], max_bytes: int, max_examples: float) -> Iterator[list]:
    buffer, num_bytes, num_examples = [], 0, 0
    for chunk in filter(arrays.count_examples, chunks):
        buffer.append(chunk)
        num_bytes += arrays.count_bytes(chunk)
        num_examples += arrays.count_examples(chunk)
        if num_bytes >= max_bytes or num_examples >= max_examples:
            yield buffer
            buffer, num_bytes, num_examples = [], 0, 0
    if buffer:
        yield buffer


def _sample_batch_indices(
    num_examples: int, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return one row of indices for each batch. The last row wraps around to the first."""
    num_batches = math.ceil(num_examples / batch_size)
    return np.resize(rng.permutation(num_examples), (num_batches, batch_size))
