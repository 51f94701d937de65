import socket
import tomllib
from pathlib import Path

import numpy as np
import pytest

import keras_bayesreg as kbr

pytestmark = pytest.mark.backends("tensorflow")  # The module is `tf.data` on any backend.


@pytest.fixture(autouse=True)
def _disable_network(monkeypatch):
    def raise_unreachable(*args, **kwargs):
        raise socket.gaierror("no network")

    monkeypatch.setattr(socket, "getaddrinfo", raise_unreachable)


def read_examples(dataset):
    images, labels = zip(*dataset.as_numpy_iterator(), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def hash_images(dataset):
    return [image.tobytes() for image in read_examples(dataset)[0]]


def test_load_samples_balanced_seeded_disjoint_splits(tfds_directory):
    data, again, other = (
        kbr.datasets.load(
            "mnist", 53, validation_size=20, batch_size=16, seed=seed, data_dir=tfds_directory
        )
        for seed in (0, 0, 1)
    )
    assert hash_images(data.train) == hash_images(again.train)
    images, labels = read_examples(data.train)
    assert (data.num_examples, data.input_shape, data.num_classes) == (53, (28, 28, 1), 10)
    assert (images.dtype, images.min(), images.max(), len(data.train)) == ("float32", 0, 1, 4)
    assert sorted(np.bincount(labels)) == [5] * 7 + [6] * 3
    assert hash_images(data.train) != hash_images(data.train)
    assert set(hash_images(data.train)) != set(hash_images(other.train))
    assert not set(hash_images(data.train)) & set(hash_images(data.validation))


def test_load_resizes_images(tfds_directory):
    data = kbr.datasets.load("mnist", image_size=(14, 10), data_dir=tfds_directory)
    assert (data.num_examples, data.validation) == (800, None)
    assert read_examples(data.test)[0].shape == (200, *data.input_shape) == (200, 14, 10, 1)


def test_load_errors_name_the_cause(tfds_directory, tmp_path):
    with pytest.raises(ValueError, match="only 800"):
        kbr.datasets.load("mnist", 801, data_dir=tfds_directory)
    with pytest.raises(ValueError, match="no data set named 'mnits'"):
        kbr.datasets.load("mnits", data_dir=tfds_directory)
    with pytest.raises(ConnectionError, match="no copy of 'mnist'"):
        kbr.datasets.load("mnist", data_dir=tmp_path)


def test_datasets_extra_declares_importlib_resources():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert "importlib_resources" in project["optional-dependencies"]["datasets"]
