"""Labeled images from tensorflow-datasets, ready for `fit`."""

import dataclasses
import os
from typing import Any

import numpy as np

from keras_bayesreg._data.shuffling import sample_balanced_indices
from keras_bayesreg._utils.validation import require_extra, validate_count

with require_extra("datasets"):
    import importlib_resources  # noqa: F401  (TFDS fails much later without it.)
    import requests
    import tensorflow as tf
    import tensorflow_datasets as tfds

__all__ = ["Data", "load"]

_CATALOG_URL = "https://storage.googleapis.com/tfds-data"


@dataclasses.dataclass(frozen=True)
class Data:
    """Batches of `(image, label)`, with float32 pixels between 0 and 1.

    Attributes:
        train: The training set, in a new order each epoch.
        validation: Further examples from the training split, or None if none were asked for.
        test: The test split, or the validation split of a data set that has no labeled test split.
        num_examples: The size of `train`, which priors need.
        input_shape: The shape of one image.
        num_classes: The number of classes.
    """

    train: Any
    validation: Any
    test: Any
    num_examples: int
    input_shape: tuple[int, ...]
    num_classes: int


def load(
    name: str,
    train_size: int | None = None,
    *,
    validation_size: int = 0,
    batch_size: int = 64,
    image_size: tuple[int, int] | None = None,
    seed: int = 0,
    data_dir: str | os.PathLike | None = None,
) -> Data:
    """Load an image classification data set, and download it first if there is no local copy.

    Args:
        name: Its name in the TFDS catalog, such as `"mnist"` or `"cifar10"`.
        train_size: Train on this many examples, as even across the classes as they allow. By
            default, on all that validation leaves.
        validation_size: Hold this many examples of the training split out, likewise balanced.
        batch_size: The size of a batch.
        image_size: Resize to this height and width. Needed if the images differ in size.
        seed: Chooses the examples and their order.
        data_dir: Where TFDS keeps its data; by default `TFDS_DATA_DIR` or its home directory.

    Raises:
        ConnectionError: If there is no local copy and the download fails.
    """
    batch_size = validate_count("batch_size", batch_size)
    validation_size = validate_count("validation_size", validation_size, minimum=0)
    builder = _prepare_builder(name, data_dir)
    features = builder.info.features
    keys = builder.info.supervised_keys or ("image", "label")
    feature_types = (tfds.features.Image, tfds.features.ClassLabel)
    if not all(
        k in features and isinstance(features[k], f)
        for k, f in zip(keys, feature_types, strict=True)
    ):
        raise ValueError(f"Data set '{name}' is not one of labeled images. It holds {features}.")
    image, label = (features[key] for key in keys)
    shape = (*(image_size or image.shape[:2]), image.shape[2])
    if None in shape:
        raise ValueError(
            f"The images of '{name}' differ in size. Pass `image_size=(height, width)`."
        )

    def preprocess_example(example: dict) -> tuple[Any, Any]:
        pixels = tf.image.convert_image_dtype(example[keys[0]], "float32")
        return tf.image.resize(pixels, image_size) if image_size else pixels, example[keys[1]]

    def read_labels(split: str) -> np.ndarray:
        decoders = tfds.decode.PartialDecoding({keys[1]: True})
        batches = builder.as_dataset(split, decoders=decoders, batch_size=8192)
        return np.concatenate([batch[keys[1]].numpy() for batch in batches])

    def make_dataset(split: str, indices: np.ndarray | None = None, shuffle: bool = False) -> Any:
        dataset, size = builder.as_dataset(split), builder.info.splits[split].num_examples
        if indices is not None and len(indices) < size:
            is_selected, size = tf.constant(np.isin(np.arange(size), indices)), len(indices)
            dataset = dataset.enumerate().filter(lambda i, _: is_selected[i]).map(lambda _, e: e)
        dataset = dataset.map(preprocess_example).apply(
            tf.data.experimental.assert_cardinality(size)
        )
        max_cached_examples = 2**29 // int(np.prod(shape))  # 2 GiB
        dataset = dataset.cache() if size <= max_cached_examples else dataset
        dataset = dataset.shuffle(min(size, max_cached_examples), seed) if shuffle else dataset
        return dataset.batch(batch_size).prefetch(tf.data.AUTOTUNE)

    splits = builder.info.splits
    test = next(
        (s for s in ("test", "validation") if s in splits and read_labels(s).min() >= 0), None
    )
    if test is None or "train" not in splits:
        raise ValueError(
            f"Data set '{name}' needs a train and a test split. It has {list(splits)}."
        )
    train_indices, validation_indices = np.arange(splits["train"].num_examples), None
    if train_size is not None or validation_size:
        labels = read_labels("train")
        if validation_size:
            validation_indices = sample_balanced_indices(labels, validation_size, seed)
            train_indices = np.setdiff1d(train_indices, validation_indices)
        if train_size is not None:
            train_indices = train_indices[
                sample_balanced_indices(labels[train_indices], train_size, seed)
            ]
    validation = None if validation_indices is None else make_dataset("train", validation_indices)
    train = make_dataset("train", train_indices, shuffle=True)
    return Data(train, validation, make_dataset(test), len(train_indices), shape, label.num_classes)


def _prepare_builder(name: str, data_dir: str | os.PathLike | None) -> Any:
    root = tfds.core.Path(
        os.path.expanduser(
            data_dir or os.environ.get("TFDS_DATA_DIR") or tfds.core.constants.DATA_DIR
        )
    )
    directory = root / name.partition(":")[0]
    try:
        if not any(any(directory.glob(f"{depth}/dataset_info.json")) for depth in ("*", "*/*")):
            builder_names = tfds.list_builders(with_community_datasets=False)
            if directory.relative_to(root).parts[0] not in builder_names:
                raise ValueError(f"TFDS has no data set named '{name}'.")
            # Without a network, TFDS retries its catalog for minutes before it even downloads.
            requests.head(_CATALOG_URL, timeout=10)
        builder = tfds.builder(name, data_dir=root)
        if not builder.is_prepared():
            builder.download_and_prepare()
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise ConnectionError(
            f"There is no copy of '{name}' in {root}, and it cannot be downloaded. Connect to the "
            "network, or set `data_dir` or TFDS_DATA_DIR to a directory that has it."
        ) from error
    return builder
