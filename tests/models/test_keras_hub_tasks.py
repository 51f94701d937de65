import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import BACKEND, array, assert_close
from keras_hub import layers, models

import keras_bayesreg as kbr

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
TEXTS, LABELS = ["red fox", "fox", "red red", "a fox"], np.array([0, 1, 0, 1])


@pytest.fixture(scope="module")
def text_model():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "fox"]
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(tokens), 5)
    backbone = models.BertBackbone(len(tokens), 1, 1, 4, 4, dropout=0.0, max_sequence_length=5)
    model = kbr.TangentPropModel(models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0))
    model.compile(keras.optimizers.SGD(0.0), LOSS, run_eagerly=BACKEND == "tensorflow")
    return model


class TextBatches(keras.utils.PyDataset):
    num_batches = 1

    def __getitem__(self, index):
        return np.array(TEXTS), LABELS


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: (TEXTS, LABELS),
        lambda: (tf.data.Dataset.from_tensors((TEXTS, LABELS)),),
        lambda: (TextBatches(),),
        lambda: (collections.deque([[tuple(TEXTS), LABELS]]),),
    ],
    ids=["list", "tf.data", "PyDataset", "sized iterable"],
)
def test_text_classifier_trains_and_predicts_from_strings(text_model, make_data):
    task, data = text_model.model, make_data()
    logits = task(task.preprocessor(TEXTS))
    validation_data = data if len(data) > 1 else data[0]
    options = {"steps_per_epoch": 1, "validation_data": validation_data, "verbose": 0}
    batch_size = 4 if len(data) > 1 else None
    history = text_model.fit(*data, batch_size=batch_size, unlabeled=data[0], **options).history
    for name in ("loss", "val_loss"):
        assert history[name] == [pytest.approx(array(LOSS(LABELS, logits)), 1e-4)]
    assert history["unlabeled_loss"] == [pytest.approx(np.log(2), 0.05)]  # Logits start near 0.
    assert_close(text_model.predict(data[0], verbose=0), array(logits), 1e-4)


@pytest.mark.usefixtures("uncompiled_kernels")
def test_image_classifier_trains_its_head_from_directories(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        directory = tmp_path / (f"labeled/{index % 2}" if index < 4 else "unlabeled")
        directory.mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(directory / f"{index}.png", rng.uniform(size=(6, 6, 3)))
    labeled, unlabeled = (
        keras.utils.image_dataset_from_directory(tmp_path / name, labels, image_size=(6, 6))
        for name, labels in (("labeled", "inferred"), ("unlabeled", None))
    )
    converter = layers.ImageConverter(image_size=(4, 4), scale=1 / 255, interpolation="bilinear")
    backbone = models.VGGBackbone([1], [4], image_shape=(4, 4, 3))
    backbone.trainable = False
    task = models.ImageClassifier(backbone, 2, models.ImageClassifierPreprocessor(converter))
    model = kbr.TangentPropModel(task, kbr.layers.Flip(), augment=True)
    model.compile("sgd", LOSS)
    before = task.get_weights()
    history = model.fit(labeled, steps_per_epoch=2, verbose=0, unlabeled=unlabeled).history
    is_changed = [(a != b).any() for a, b in zip(before, task.get_weights(), strict=True)]
    assert is_changed == [False, False, True, True]
    assert history["unlabeled_loss"][0] > 0
