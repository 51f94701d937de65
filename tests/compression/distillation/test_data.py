import itertools

import numpy as np
import pytest
import tensorflow as tf

from keras_bayesreg.compression.distillation import data as data_module
from keras_bayesreg.compression.distillation.data import DistillationData

IDS = np.arange(100, dtype="float32")[:, None]


def make_dataset(noise=0.0):
    dataset = tf.data.Dataset.from_tensor_slices(IDS).shuffle(100).batch(10)
    return dataset.map(lambda x: x + noise * tf.random.uniform(tf.shape(x)))


def collect_ids(batches):
    return {int(value) for batch in batches for value in batch[0].ravel()}


def assert_disjoint_split(data):
    training_batches = itertools.islice(data.iterate_training_batches(np.random.default_rng(0)), 30)
    held_out, trained = collect_ids(data.held_out), collect_ids(training_batches)
    assert (len(held_out), held_out | trained, held_out & trained) == (10, set(range(100)), set())


@pytest.mark.parametrize("make_inputs", [IDS.copy, make_dataset])
def test_distillation_data_never_trains_on_held_out_examples(make_inputs):
    assert_disjoint_split(DistillationData(make_inputs(), batch_size=10))


def test_distillation_data_holds_out_examples_of_augmenting_dataset():
    with pytest.warns(UserWarning, match="Pass `validation_data`"):
        assert_disjoint_split(DistillationData(make_dataset(noise=0.5)))


def test_distillation_data_rejects_augmenting_dataset_too_large_to_cache(monkeypatch):
    monkeypatch.setattr(data_module, "_BUFFER_BYTES", 200)
    with pytest.raises(ValueError, match="Pass `validation_data`"):
        DistillationData(make_dataset(noise=0.5))


def test_distillation_data_split_ignores_dataset_order():
    first, second = (DistillationData(make_dataset()) for _ in range(2))
    assert collect_ids(first.held_out) == collect_ids(second.held_out)


def test_distillation_data_shuffles_sorted_dataset():
    dataset = tf.data.Dataset.from_tensor_slices(IDS).batch(10)
    stream = DistillationData(dataset).make_stream(lambda x: x)
    assert all(np.ptp(stream[index][0]) > 30 for index in range(9))


def test_distillation_data_weights_have_unit_mean():
    weights = 1e-6 * (1 + IDS[:, 0] % 2)
    x, actual = DistillationData(IDS, sample_weight=weights).make_stream(lambda x: x)[0]
    assert actual == pytest.approx((1 + x[:, 0] % 2) / 1.5)


@pytest.mark.parametrize(("epochs", "expected"), [(None, 128), (3, 32), (1000, 50), (9000, 128)])
def test_distillation_data_default_batch_size_shrinks_for_short_runs(epochs, expected):
    assert DistillationData(IDS, epochs=epochs).batch_size == expected
