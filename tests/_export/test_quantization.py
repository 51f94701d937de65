"""An int8 file agrees with its model, and keeps only the harmful operations in float."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from export_runtimes import run_file
from helpers import array, assert_close, mlp, normal, sequential
from keras import layers

X = normal(64, 4)
on_tensorflow = pytest.mark.backends("tensorflow")


def compute_errors(path, model, x):
    """Return RMS error / stddev for each target."""
    expected = array(model(x))
    return np.sqrt(np.mean((run_file(path, x) - expected) ** 2, axis=0)) / expected.std(axis=0)


def list_int8_shapes(path):
    tensors = Interpreter(str(path)).get_tensor_details()
    return {tuple(tensor["shape"]) for tensor in tensors if tensor["dtype"] == np.int8}


def test_int8_table_in_mixed_units_is_accurate_and_small(export_file):
    scales = np.logspace(-2, 5, 32, dtype="float32")
    x = (normal(128, 32) + 3) * scales
    normalization = layers.Normalization(mean=3 * scales, variance=scales**2)
    hidden = [layers.Dense(units, "relu") for units in (320, 280)]
    model = sequential((32,), normalization, *hidden, layers.Dense(1))
    path = export_file(model, "litert", int8_data=x)
    assert compute_errors(path, model, x).max() < 0.05
    assert 3 * path.stat().st_size < 4 * model.count_params()
    assert {(320, 32), (280, 320), (1, 320)} <= list_int8_shapes(path)


@on_tensorflow
@pytest.mark.parametrize(("scale", "offset"), [(1.0, 1013.0), ([1000.0, 1.0], 0.0)])
def test_int8_regressor_is_accurate_in_each_target(export_file, scale, offset):
    model = sequential(
        (4,), layers.Dense(16, "relu"), layers.Dense(2), layers.Rescaling(scale, offset)
    )
    path = export_file(model, "litert", int8_data=X)
    assert compute_errors(path, model, X).max() < 0.03
    assert (16, 4) in list_int8_shapes(path)


@on_tensorflow
def test_int8_keeps_a_score_that_is_joined_to_boxes(export_file):
    x = keras.Input((4,))
    boxes = layers.Rescaling(640.0)(layers.Dense(4, "sigmoid")(x))
    model = keras.Model(x, layers.Concatenate()([boxes, layers.Dense(1, "sigmoid")(x)]))
    assert compute_errors(export_file(model, "litert", int8_data=X), model, X).max() < 0.05


@on_tensorflow
def test_int8_keeps_in_float_only_a_kernel_with_outliers(export_file):
    """A huge weight on an input that is always 0 would round the rest of its column to 0."""
    model = sequential((32,), *(layers.Dense(units, "tanh") for units in (32, 64, 128)))
    kernel, x = model.layers[0].kernel, normal(64, 32) * np.float32(np.arange(32) > 0)
    kernel.assign(np.where(np.arange(32)[:, None] == 0, 1e3, array(kernel)))
    path = export_file(model, "litert", int8_data=x)
    assert compute_errors(path, model, x).max() < 0.05
    assert list_int8_shapes(path) >= {(64, 32), (128, 64)}


@on_tensorflow
def test_int8_raises_beyond_the_tolerance(export_file, tmp_path):
    with pytest.raises(ValueError, match=r"`int8_data`.* output 'dense.*tolerance=1e-05"):
        export_file(mlp(4), "litert", int8_data=X, tolerance=1e-5)
    assert not list(tmp_path.iterdir())


@on_tensorflow
def test_int8_is_verified_on_validation_data(export_file):
    with pytest.raises(ValueError, match="On `validation_data`"):
        export_file(sequential((4,), layers.Dense(2)), "litert", int8_data=X, validation_data=9 * X)


@on_tensorflow
def test_int8_file_is_slimmed_and_takes_inputs_by_name(export_file):
    z, a = keras.Input((30,), name="z"), keras.Input((2,), name="a")
    last = layers.Dense(2)
    model = keras.Model([z, a], last(layers.Dense(400, "relu")(layers.Concatenate()([z, a]))))
    last.kernel.assign(array(last.kernel) * (np.arange(400) < 40)[:, None])
    x = [normal(64, 30), 2 * normal(64, 2)]
    path = export_file(model, "litert", int8_data=x)
    assert_close(run_file(path, {"z": x[0], "a": x[1]}), array(model(x)), 0.05)
    assert {(40, 32), (2, 40)} <= list_int8_shapes(path)
    with pytest.raises(ValueError, match="`int8_data` must hold inputs"):
        export_file(model, "litert", int8_data=[x[1], x[1]])


@on_tensorflow
def test_int8_data_is_conformed_to_a_static_signature(export_file):
    model, x = sequential((4, 1), layers.Conv1D(2, 3)), X[:8]
    signature = [keras.InputSpec(shape=(3, 4, 1), dtype="float32")]
    path = export_file(model, "litert", int8_data=x.astype("float64"), input_signature=signature)
    assert_close(run_file(path, x[:3, :, None]), array(model(x[:3])), 0.03)
    assert (3, 4, 1) in list_int8_shapes(path) or (3, 1, 4, 1) in list_int8_shapes(path)


@on_tensorflow
def test_representative_dataset_is_also_the_validation_data(export_file):
    import tensorflow as tf

    model, x = sequential((4,), layers.Dense(2)), X / 100
    options = {
        "optimizations": [tf.lite.Optimize.DEFAULT],
        "representative_dataset": lambda: ([row[None]] for row in x),
    }
    path = export_file(model, "litert", **options)
    assert compute_errors(path, model, x).max() < 0.05
    assert (2, 4) in list_int8_shapes(path)


@on_tensorflow
def test_int8_honors_integer_input_and_output_types(export_file):
    import tensorflow as tf

    options = {"inference_input_type": tf.int8, "inference_output_type": tf.uint8}
    interpreter = Interpreter(
        str(export_file(sequential((4,), layers.Dense(2)), "litert", int8_data=X, **options))
    )
    details = *interpreter.get_input_details(), *interpreter.get_output_details()
    assert [tensor["dtype"] for tensor in details] == [np.int8, np.uint8]
