import itertools

import keras
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_bayesreg._data.shuffling import shuffle_batches
from keras_bayesreg.models.unlabeled_data import open_unlabeled, read_windows

CHUNK_SIZES = st.lists(st.integers(0, 300), min_size=1, max_size=6).filter(sum)


def make_chunks(sizes):
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


@given(CHUNK_SIZES, st.integers(1, 500), st.integers(0, 99))
def test_read_windows_covers_the_data_in_bounded_windows(sizes, max_examples, seed):
    windows = read_windows(lambda: make_chunks(sizes), max_examples, np.random.default_rng(seed))
    windows = [group for (group,) in itertools.islice(windows, sum(sizes) // max_examples + 1)]
    assert set(np.concatenate(windows)) == set(range(sum(sizes)))
    assert all(min(max_examples, sum(sizes)) <= len(w) < max_examples + 64 for w in windows)


def test_read_windows_samples_a_sorted_array_at_random():
    (window,) = next(read_windows(lambda: [np.arange(10**5)], 1000, np.random.default_rng(0)))
    assert abs(window.mean() - 50_000) < 3000


def test_open_unlabeled_shuffles_a_sorted_pydataset():
    class SortedBatches(keras.utils.PyDataset):
        num_batches = 1000

        def __getitem__(self, index):
            return np.full(10, index)

    chunks = itertools.islice(open_unlabeled(SortedBatches(), None).read_chunks(), 100)
    assert abs(np.mean([chunk[0] for chunk in chunks]) - 500) < 100


@given(CHUNK_SIZES, st.integers(1, 70), st.integers(0, 99))
def test_shuffle_batches_yields_every_example_in_a_pass(sizes, batch_size, seed):
    rng = np.random.default_rng(seed)
    stream = shuffle_batches(lambda: make_chunks(sizes), batch_size, rng, 2**20)
    batches = list(itertools.islice(stream, -(-sum(sizes) // batch_size)))
    assert {len(batch) for batch in batches} == {batch_size}
    assert set(np.concatenate(batches)) == set(range(sum(sizes)))
