import functools
import multiprocessing

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    array,
    assert_close,
    blob,
    normal,
)
from keras import layers, ops

from keras_bayesreg import layers as kl

RNG = np.random.default_rng(0)


@pytest.mark.usefixtures("uncompiled_kernels")
def test_tf_data_map_accepts_unknown_sizes():
    import tensorflow as tf

    def apply_in_map(spatial_shape):
        layer = kl.Compose([kl.handwriting(), kl.Elastic(0.02), kl.Noise(0.1)], seed=0)
        spec = tf.TensorSpec((None, *spatial_shape, 1))
        dataset = tf.data.Dataset.from_generator(lambda: [x], output_signature=spec)
        return next(dataset.map(lambda x: layer(x, training=True)).as_numpy_iterator())

    x = blob(8, 10)
    assert np.std(apply_in_map((8, 10)) - x) > 0.09
    assert_close(apply_in_map((None, None)), apply_in_map((8, 10)), 1e-4)


def test_parallel_map_samples_each_example_and_epoch_independently():
    layer = kl.Brightness(1.0, seed=1)
    data = tf.data.Dataset.from_tensor_slices(np.zeros((200, 1), "float32")).batch(2)
    data = data.map(lambda x: layer(x, training=True), num_parallel_calls=4)
    assert len(np.unique([batch for _ in range(3) for batch in data.as_numpy_iterator()])) > 597


def apply_to_zeros(layer, rows):
    return layer(np.zeros((len(rows), 1), "float32"), training=True)


@pytest.mark.backends("jax")  # One backend will do, as each worker takes seconds to start.
def test_pickled_transforms_sample_independently():
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        draws = pool.map(functools.partial(apply_to_zeros, kl.Brightness(1.0)), [range(2)] * 2, 1)
    assert len(np.unique(draws)) == 4


@pytest.mark.backends("torch")
def test_data_loader_workers_sample_each_epoch_independently():
    import torch

    collate = functools.partial(apply_to_zeros, kl.Brightness(1.0))
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, collate_fn=collate)
    assert len(np.unique([array(batch) for _ in range(3) for batch in loader])) == 12


def test_dict_call_inherits_training_flag():
    class Outer(layers.Layer):
        def call(self, x, training=None):
            return flip({"images": x})["images"]

    flip, x = kl.Flip(), normal(16, 2, 2, 1)
    assert (array(Outer()(x)) == x).all()
    assert (array(Outer()(x, training=True)) != x).any()


def test_dict_call_transforms_images_masks_and_keypoints_together():
    images, flip = RNG.integers(256, size=(8, 4, 6, 1), dtype="uint8"), kl.Flip(seed=0)
    data = {
        "images": images,
        "segmentation_masks": images[..., 0],
        "keypoints": np.zeros((8, 1, 2)),
        "name": ["a"] * 8,
    }
    (batch,) = tf.data.Dataset.from_tensors(data).map(flip).as_numpy_iterator()
    mirrored = batch["keypoints"][:, 0, 0] == 5
    assert 0 < mirrored.sum() < 8
    assert (
        batch["images"] == np.where(mirrored[:, None, None, None], images[:, :, ::-1], images)
    ).all()
    assert batch["segmentation_masks"].dtype == "uint8"
    assert (batch["segmentation_masks"] == batch["images"][..., 0]).all()


def test_map_without_training_flag_augments():
    noise, x = kl.Noise(1.0), np.zeros((2, 3), "float32")
    dataset = tf.data.Dataset.from_tensors(x)
    assert next(dataset.map(noise).as_numpy_iterator()).all()
    assert not next(dataset.map(lambda x: noise(x, training=False)).as_numpy_iterator()).any()
    with pytest.raises(ValueError, match="dataset of pairs"):
        tf.data.Dataset.from_tensors((x, x)).map(noise)


@pytest.mark.backends("tensorflow")
def test_map_of_sequential_augments():
    dataset = tf.data.Dataset.from_tensors(np.zeros((2, 3), "float32"))
    assert next(dataset.map(keras.Sequential([kl.Noise(1.0)])).as_numpy_iterator()).all()


def test_py_dataset_without_training_flag_augments_during_fit():
    noise, zeros = kl.Noise(1.0), np.zeros((8, 1), "float32")

    class Batches(keras.utils.PyDataset):
        num_batches = 1

        def __getitem__(self, index):
            return ops.convert_to_numpy(noise(zeros)), zeros

    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", run_eagerly=True)
    assert model.fit(Batches(), verbose=0).history["loss"][0] > 0.1


def test_dict_with_masks_in_functional_model_raises():
    images = keras.Input((4, 4, 1))
    with pytest.raises(ValueError, match="cannot transform masks"):
        kl.Flip()({"images": images, "segmentation_masks": images})
