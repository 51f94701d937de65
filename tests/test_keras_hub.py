"""A KerasHub task preprocesses in `fit` and `predict`, and not when it is called."""

import keras
import numpy as np
import pytest
from export_runtimes import SUFFIXES, run_file
from helpers import array, assert_close, normal
from keras_hub import layers, models

import keras_bayesreg as kbr

X = np.random.default_rng(0).uniform(0, 255, (12, 8, 8, 3)).astype("float32")
LABELS, LOSS = np.arange(12) % 3, "sparse_categorical_crossentropy"
TEXTS = ["red fox", "fox", "a red red fox"]


@pytest.fixture
def image_task():
    converter = layers.ImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = models.ImageClassifierPreprocessor(converter)
    backbone = models.VGGBackbone([1], [16], image_shape=(8, 8, 3))
    task = models.ImageClassifier(backbone, 3, preprocessor, activation="softmax")
    task.compile("adam", LOSS)
    return task


@pytest.fixture(scope="module")
def text_task():
    """Return a BERT classifier with nonzero LoRA weights, and a length set after construction."""
    keras.utils.set_random_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "fox"]
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(tokens))
    backbone = models.BertBackbone(len(tokens), 1, 2, 8, 16, max_sequence_length=8)
    task = models.BertTextClassifier(backbone, 2, preprocessor)
    task.preprocessor.sequence_length = 5
    backbone.enable_lora(2)
    for seed, weight in enumerate(task.weights):
        weight.assign(0.5 * normal(*weight.shape, seed=seed))
    return task


def predict_texts(task):
    return array(task(task.preprocessor(TEXTS)))


def test_clones_and_wrappers_predict_and_train_as_the_task_does(image_task):
    expected = array(image_task(X / 255))
    loss = -np.log(expected[np.arange(12), LABELS]).mean()
    for model in (
        kbr.with_prior(image_task, kbr.regularizers.GaussianPrior(1e-9, num_examples=12)),
        kbr.TangentPropModel(image_task, kbr.layers.Rotation(0.1)),
    ):
        assert_close(model.predict(X, verbose=0), expected)
        model.compile("sgd", LOSS, jit_compile=False)
        assert model.fit(X, LABELS, verbose=0).history["loss"][0] == pytest.approx(loss, 1e-4)


def test_posterior_is_centered_on_the_task_predictions(image_task):
    expected = array(image_task(X / 255))
    total = -np.log(expected[np.arange(12), LABELS]).sum()
    assert kbr.negative_log_posterior(image_task, X, LABELS) == pytest.approx(total, 1e-4)
    posterior = kbr.Posterior(image_task, X, LABELS)
    posterior.variance_scale = 0
    assert_close(posterior.predict(X).mean, expected)


def test_with_prior_keeps_the_vocabulary_and_lora_weights(text_task, tmp_path):
    clone = kbr.with_prior(text_task, None)
    assert_close(clone.preprocessor(["fox red"])["token_ids"], [[2, 6, 5, 3, 0]])
    assert_close(predict_texts(clone), predict_texts(text_task))
    assert [w.trainable for w in clone.weights] == [w.trainable for w in text_task.weights]
    assert not {*map(id, clone.weights)} & {*map(id, text_task.weights)}
    clone.backbone.save_lora_weights(str(tmp_path / "clone.lora.h5"))


def test_export_serves_a_text_task_on_strings(text_task, tmp_path):
    kbr.export(text_task, tmp_path / "saved", verbose=False)
    assert_close(run_file(tmp_path / "saved", TEXTS), predict_texts(text_task))
    with pytest.raises(ValueError, match=r"BertTokenizer.*preprocessor = None"):
        kbr.export(text_task, tmp_path / "model.tflite", "litert")


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_export_resizes_images_of_the_validation_size(image_task, format, tmp_path):
    converter = layers.ImageConverter((8, 8), scale=1 / 255, interpolation="bicubic")
    image_task.preprocessor = models.ImageClassifierPreprocessor(converter)
    kernel = image_task.backbone.trainable_weights[0]
    kernel.assign(array(kernel) * (np.arange(16) > 0))  # A dead filter.
    x, path = np.concatenate([X, X[:, ::-1]], axis=1), tmp_path / f"model{SUFFIXES[format]}"
    kbr.export(image_task, path, format, verbose=False, validation_data=x)
    assert_close(run_file(path, x), array(image_task(image_task.preprocessor(x))), 1e-3)


@pytest.mark.backends("tensorflow")
def test_compress_and_export_keep_the_preprocessor(image_task, tmp_path):
    small, report = kbr.compress(image_task, X, LABELS, ratio=3, epochs=20, verbose=0)
    assert report.after["loss"] == pytest.approx(report.before["loss"], 0.02)
    kbr.export(small, tmp_path / "saved", verbose=False)
    assert_close(run_file(tmp_path / "saved", X), array(small(X / 255)))
