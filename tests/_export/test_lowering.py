"""Layers that Keras alone cannot convert run in LiteRT and ONNX, without Flex operations."""

import keras
import numpy as np
import pytest
from export_runtimes import run_file
from helpers import array, assert_close, normal, sequential
from keras import layers

pytestmark = pytest.mark.backends("tensorflow")


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_recurrent_layers_run_at_any_batch_size_and_length(export_file):
    bidirectional = layers.Bidirectional(layers.LSTM(3, return_sequences=True))
    model = sequential((None, 2), layers.Masking(), bidirectional, layers.GRU(2))
    x = normal(3, 5, 2) * (np.arange(5) < np.array([[5], [2], [4]]))[..., None]
    assert_close(run_file(export_file(model, "litert"), x), array(model(x)))


def test_stateful_layer_has_int8_weights_and_keeps_its_state(export_file):
    model = keras.Sequential([keras.Input((3, 8), 1), layers.GRU(64, stateful=True)])
    x = normal(4, 3, 8)
    path = export_file(model, "litert", int8_data=x)
    assert not array(model.layers[0].states[0]).any()
    assert path.stat().st_size < 2 * model.count_params()
    assert_close(run_file(path, x[:1]), array(model(x[:1])), 0.05)
    with pytest.raises(ValueError, match=r"layer 'gru.*stateful=False"):
        export_file(model, "onnx")


@pytest.mark.parametrize("int8_data", [None, normal(16, 4, 4, 1)], ids=["float", "int8"])
def test_mixed_precision_model_is_exported_in_float32(export_file, int8_data):
    keras.config.set_dtype_policy("mixed_float16")
    model, x = sequential((4, 4, 1), layers.Conv2D(4, 3), layers.Flatten()), normal(3, 4, 4, 1)
    actual = run_file(export_file(model, "litert", int8_data=int8_data), x)
    assert actual.dtype == "float32"
    assert_close(actual, array(model(x)), 2e-3 if int8_data is None else 0.03)
    assert model.layers[0].compute_dtype == "float16"


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_bicubic_and_antialiased_resizing_run_at_any_size(export_file, format):
    bicubic = layers.Resizing(8, 10, "bicubic", crop_to_aspect_ratio=True)
    model = sequential((None, None, 2), bicubic, layers.Resizing(3, 4, antialias=True))
    path = export_file(model, format)
    for x in (normal(2, 5, 17, 2), normal(1, 23, 11, 2)):
        assert_close(run_file(path, x), array(model(x)), 1e-3)


def test_grouped_convolution_and_gelu_run_in_onnx(export_file):
    model, x = (
        sequential((5, 5, 4), layers.Conv2D(4, 3, groups=2, activation="gelu")),
        normal(2, 5, 5, 4),
    )
    assert_close(run_file(export_file(model, "onnx"), x), array(model(x)))
