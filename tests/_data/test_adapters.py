import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_bayesreg._data.adapters import BatchReader, DataSource, get_cardinality
from keras_bayesreg._data.shuffling import shuffle_batches

X = np.arange(12.0).reshape(6, 2)


class LoggingDataset(keras.utils.PyDataset):
    num_batches = 2

    def __init__(self):
        super().__init__()
        self.events = []

    def __getitem__(self, index):
        self.events.append(index)
        return X[index::2], X[index::2, 0]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def test_read_chunks_calls_epoch_hooks():
    list(DataSource(dataset := LoggingDataset()).read_chunks())
    assert dataset.events == ["begin", 0, 1, "end"]


def test_batch_reader_calls_no_epoch_hook():
    assert BatchReader(dataset := LoggingDataset()).num_examples == 6
    assert dataset.events == [0, 1]


def test_get_cardinality_reads_num_batches_and_length():
    assert [get_cardinality(x) for x in (LoggingDataset(), range(3), iter([X]), X)] == [
        2,
        3,
        None,
        None,
    ]


def test_peek_chunk_does_not_consume_a_generator():
    source = DataSource(((X + offset, X) for offset in range(9)), name="unlabeled")
    np.testing.assert_array_equal(source.peek_chunk()[0], X)
    np.testing.assert_array_equal(next(source.read_chunks())[0], X)


@pytest.mark.parametrize("key", [1, "1"])
@pytest.mark.parametrize(
    "y", [np.array([0, 1, 1]), np.eye(2)[[0, 1, 1]]], ids=["sparse", "one_hot"]
)
def test_class_weight_accepts_integer_and_string_keys(key, y):
    ((_, _, weights),) = BatchReader(X[:3], y, class_weight={key: 20})
    assert weights.tolist() == [1, 20, 20]


def test_allow_nan_inputs_still_validates_targets():
    x = np.where(X > 9, np.nan, X)
    assert BatchReader(x, X, allow_nan_inputs=True).total_weight == 6
    with pytest.raises(ValueError, match="`y` holds NaN"):
        list(BatchReader(X, x, allow_nan_inputs=True))


def test_frame_with_text_and_numbers_becomes_a_dict_of_columns():
    frame = pd.DataFrame({"zip": ["007", "1e3"], "area": pd.array([1, None], "Int64")})
    x = DataSource(frame, require_targets=False).peek_chunk()[0]
    assert x["zip"].tolist() == [["007"], ["1e3"]]
    np.testing.assert_array_equal(x["area"], [[1.0], [np.nan]])


def test_text_column_with_missing_value_is_rejected_by_name():
    with pytest.raises(ValueError, match=r"'site'.* row 1"):
        DataSource(pd.DataFrame({"site": ["a", None], "area": [1.0, 2.0]}))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 7))
def test_shuffle_batches_covers_every_example_in_one_pass(chunk_sizes, batch_size):
    num_examples = sum(chunk_sizes)
    chunks = np.split(np.arange(num_examples), np.cumsum(chunk_sizes)[:-1])
    batches = shuffle_batches(lambda: chunks, batch_size, np.random.default_rng(0), 2**20)
    first_pass = np.stack([next(batches) for _ in range(-(-num_examples // batch_size))])
    assert first_pass.shape[1] == batch_size
    assert set(first_pass.flat) == set(range(num_examples))
