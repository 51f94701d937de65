"""`export` writes what `predict` computes, or else leaves the destination unchanged."""

import os
from pathlib import Path

import export_runtimes
import keras
import numpy as np
import pytest
from export_runtimes import SUFFIXES, run_file
from helpers import array, assert_close, blob, mlp, mlp_logits, normal, run_python, sequential
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg._export import api

X = blob(12, 12, batch=4)
on_tensorflow = pytest.mark.backends("tensorflow")


class Gain(keras.Layer):
    """Multiplies by `gain`, or by `traced_gain` in a TensorFlow graph."""

    def __init__(self, gain=1.0, traced_gain=None, **kwargs):
        super().__init__(**kwargs)
        self.gain, self.traced_gain = gain, traced_gain

    def call(self, x):
        is_traced = self.traced_gain is not None and not hasattr(x, "numpy")
        return keras.ops.multiply(x, self.traced_gain if is_traced else self.gain)


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def models():
    def make_network(*first):
        return sequential((12, 12, 1), *first, layers.Flatten(), layers.Dense(3, "softmax"))

    keras.utils.set_random_seed(0)
    prior = kbr.regularizers.MixtureOfGaussiansPrior(num_examples=4)
    augmented = make_network(
        layers.RandomRotation(0.3),
        kbr.layers.handwriting(),
        kbr.layers.Noise(0.1),
        kbr.layers.LocallyConnected2D(2, 3, 2),
    )
    return {
        "tangent": kbr.TangentPropModel(kbr.with_prior(augmented, prior), kbr.layers.handwriting()),
        "lenet5": kbr.models.lenet5((12, 12, 1)),
    }


def test_export_equals_predict_in_a_process_without_this_package(models, tmp_path):
    np.save(tmp_path / "x.npy", X)
    files = {}
    for name, model in models.items():
        for format, suffix in SUFFIXES.items():
            export = type(model).export if name == "tangent" else kbr.export
            export(model, str(tmp_path / (name + suffix)), format=format, verbose=False)
            files[name + suffix] = model
    script = f"""
import sys, numpy as np
sys.modules["keras_bayesreg"] = sys.modules["keras"] = None
sys.path.append({str(Path(export_runtimes.__file__).parent)!r})
from export_runtimes import run_file
np.savez("y.npz", **{{name: run_file(name, np.load("x.npy")) for name in {list(files)}}})
"""
    run_python("-c", script, cwd=tmp_path)
    actual = dict(np.load(tmp_path / "y.npz"))
    for name, model in files.items():
        assert_close(actual[name], array(model(X, training=False)))


@pytest.mark.parametrize("format", SUFFIXES)
def test_export_keeps_the_names_and_order_of_inputs_and_outputs(export_file, format):
    z, a = keras.Input((3,), name="z"), keras.Input((3,), name="a")
    normalized = layers.Normalization(mean=[1, 2, 3], variance=[4, 4, 4])(z)
    model = keras.Model([z, a], {"second": Gain(2.0)(normalized) - a, "first": layers.ReLU()(a)})
    x = {"a": normal(5, 3), "z": normal(5, 3, seed=1)}
    actual = run_file(export_file(model, format, validation_data=(x, np.zeros(5))), x)
    assert_close(actual["second"], x["z"] - [1, 2, 3] - x["a"])
    assert_close(actual["first"], x["a"].clip(0))


def test_export_keeps_an_attribute_assigned_after_construction(export_file):
    class Temperature(keras.Layer):
        temperature = 1.0

        def call(self, logits):
            return logits / self.temperature

    model = sequential((None, 3), layers.Dense(4), layers.Dense(2), Temperature())
    model.layers[0].kernel.assign(array(model.layers[0].kernel) * [0, 1, 1, 1])
    model.layers[2].temperature, x = 3.0, normal(2, 7, 3)
    kernels = [array(layer.kernel) for layer in model.layers[:2]]
    assert_close(run_file(export_file(model, "onnx"), x), x @ kernels[0] @ kernels[1] / 3)


@on_tensorflow
def test_export_serves_a_subclassed_network_with_named_inputs(tmp_path):
    class Sum(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x["a"] + 2 * x["b"])

    x = {"a": X[:, 0, :, 0], "b": X[:, 5, :, 0]}
    model = kbr.TangentPropModel(Sum(), {"a": kbr.layers.Noise(0.1)})
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(x, np.ones((4, 2)), verbose=0)
    model.export(tmp_path / "saved", verbose=False)
    assert_close(run_file(tmp_path / "saved", x), model.predict(x, verbose=0))


@on_tensorflow
def test_export_keeps_the_integer_dtype_of_a_signature(export_file):
    class Remainder(keras.Model):
        def call(self, ids):
            return ids % 97

    ids, model = np.array([[123_456_789], [987_654_321]]), Remainder()
    model.build((None, 1))
    signature = [keras.InputSpec(shape=(None, 1), dtype="int64")]
    path = export_file(model, "tf_saved_model", input_signature=signature)
    assert_close(run_file(path, ids), ids % 97)


@on_tensorflow
def test_export_removes_dead_units_and_keeps_the_input_name(export_file):
    import tensorflow as tf

    model, x = sequential((3,), layers.Dense(4), layers.Dense(2)), normal(5, 3)
    model.layers[1].kernel.assign(array(model.layers[1].kernel) * [[0], [1], [1], [1]])
    path = export_file(model, "tf_saved_model")
    assert_close(run_file(path, {model.inputs[0].name: x}), array(model(x)))
    assert (3, 2) in [tuple(v.shape) for v in tf.saved_model.load(path).variables]


@on_tensorflow
def test_export_discards_a_slimmed_model_that_is_right_at_one_length_only(export_file, monkeypatch):
    """The faulty `slim` replaces a sum over steps by 32 times their mean."""
    x = keras.Input((None, 2))
    model = keras.Model(x, keras.ops.sum(x, axis=1))
    monkeypatch.setattr(api, "has_dead_weights", lambda model: True)
    monkeypatch.setattr(api, "slim", lambda _: keras.Model(x, 32 * keras.ops.mean(x, axis=1)))
    for validation_data in (None, normal(4, 32, 2)):
        with pytest.warns(UserWarning, match="exported with its priors and dead units"):
            path = export_file(model, "onnx", validation_data=validation_data)
        assert_close(run_file(path, normal(3, 7, 2)), normal(3, 7, 2).sum(axis=1))


@on_tensorflow
@pytest.mark.parametrize("format", SUFFIXES)
def test_export_rejects_a_file_that_differs_and_keeps_the_earlier_one(
    export_file, tmp_path, format
):
    export_file(mlp(), format)
    earlier = read_tree(tmp_path)
    faulty = sequential((2,), Gain([1e4, 1.0], [1e4, 1.2], name="scores"))
    with pytest.raises(ValueError, match=r"target 1, by 0\.\d+ .* exceeds tolerance=0.01"):
        export_file(faulty, format)
    assert read_tree(tmp_path) == earlier
    assert_close(
        run_file(export_file(faulty, format, tolerance=1), normal(1, 2)), normal(1, 2) * [1e4, 1.2]
    )


@on_tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_export_names_a_layer_that_the_format_cannot_represent(export_file, tmp_path, format):
    model = sequential((4, 4, 1), layers.Dense(1), layers.Resizing(3, 3, "lanczos3", name="shrink"))
    with pytest.raises(ValueError, match=r"layer 'shrink' \(Resizing\).*SavedModel") as raised:
        export_file(model, format)
    assert len(str(raised.value)) < 300
    assert not list(tmp_path.iterdir())


@on_tensorflow
def test_export_survives_an_interrupt_with_the_earlier_file(export_file, tmp_path, monkeypatch):
    model = mlp()
    path = export_file(model, "onnx")

    def interrupt_write(serving, job):
        job.path.write_bytes(b"partial")
        raise KeyboardInterrupt

    monkeypatch.setattr(api.writing, "write_file", interrupt_write)
    with pytest.raises(KeyboardInterrupt):
        export_file(mlp(seed=1), "onnx")
    assert list(tmp_path.iterdir()) == [path]
    assert_close(run_file(path, normal(2, 3)), mlp_logits(model.get_weights(), normal(2, 3)))


@on_tensorflow
def test_export_warns_that_a_random_model_is_verified_by_shape(export_file):
    class Sampling(layers.GaussianNoise):
        def call(self, x):
            return super().call(x, training=True)

    model = sequential((50,), Sampling(1.0))
    with pytest.warns(UserWarning, match="random at inference"):
        path = export_file(model, "tf_saved_model")
    assert run_file(path, np.zeros((20, 50), "float32")).std() == pytest.approx(1, 0.1)


@on_tensorflow
def test_export_asks_for_data_if_the_model_rejects_synthetic_inputs(export_file):
    lookup = layers.IntegerLookup(vocabulary=[70, 80], num_oov_indices=0)
    model, x = keras.Sequential([keras.Input((1,), dtype="int64"), lookup]), np.array([[80], [70]])
    with pytest.raises(ValueError, match="real inputs as `validation_data`"):
        export_file(model, "tf_saved_model")
    path = export_file(model, "tf_saved_model", validation_data=x)
    assert run_file(path, x).tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tflite"}, "`format` must be"),
        ({"format": "litert"}, "must end in '.tflite'"),
        ({"int8_data": normal(4, 3)}, 'needs format="litert"'),
        ({"validation_dat": normal(4, 3)}, "no options"),
        ({"tolerance": -1}, "`tolerance`"),
        ({"confidence_level": 0.9}, "needs a `Posterior`"),
        ({"validation_data": normal(4, 5)}, r"`validation_data` must hold .* shape=\(4, 5\)"),
        ({"validation_data": {"other": normal(4, 3)}}, "Missing input"),
        ({"input_signature": [(None, 3)]}, "must have a shape and a dtype"),
    ],
)
def test_export_validates_its_arguments(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kbr.export(mlp(), tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.backends("jax", "torch")
def test_saved_files_load_on_tensorflow(models, tmp_path):
    np.save(tmp_path / "x.npy", X)
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
    kbr.compression.save_weights(models["lenet5"], tmp_path / "lenet5.kbr")
    script = f"""
import keras, numpy as np, keras_bayesreg as kbr
names = {list(models)}
models = {{name: keras.saving.load_model(name + ".keras", compile=False) for name in names}}
models["kbr"] = kbr.models.lenet5((12, 12, 1))
kbr.compression.load_weights(models["kbr"], "lenet5.kbr")
np.savez("y.npz", **{{name: m(np.load("x.npy"), training=False) for name, m in models.items()}})
"""
    run_python("-c", script, cwd=tmp_path, env={**os.environ, "KERAS_BACKEND": "tensorflow"})
    actual = dict(np.load(tmp_path / "y.npz"))
    for name, model in {**models, "kbr": models["lenet5"]}.items():
        assert_close(actual[name], array(model(X, training=False)))
