"""`kbr.export` in each format: which models it holds, what verification costs, and int8 files.

families, architectures: the tables of docs/export.md. A cell is a file's RMS error over the stddev
    of the model's output, as this script measures it again, or else a refusal.
speed: the time of a float export, beside `keras.Model.export`, which verifies nothing.
int8: the size and latency of int8 files, beside those of the LiteRT converter alone.
"""

import argparse
import contextlib
import functools
import io
import logging
import re
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from export_models import ARCHITECTURES, FAMILIES, make_dense_lenet, make_lenet5_caffe

import keras_bayesreg as kbr

COLUMNS = {
    "SavedModel": ("tf_saved_model", ""),
    "ONNX": ("onnx", ".onnx"),
    "LiteRT": ("litert", ".tflite"),
    "int8": ("litert", ".tflite"),
}


def run_file(path, format, x):
    """Run a model with one output, without `keras_bayesreg`."""
    if format == "tf_saved_model":
        loaded = tf.saved_model.load(path)
        return np.asarray(loaded.serve(x), "float32")
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        return session.run(None, x if isinstance(x, dict) else {session.get_inputs()[0].name: x})[0]
    runner = Interpreter(str(path)).get_signature_runner()
    (output,) = runner(
        **x if isinstance(x, dict) else dict.fromkeys(runner.get_input_details(), x)
    ).values()
    return output


def measure_cell(model, x, column, directory):
    """Return the table cell for one model and format."""
    format, suffix = COLUMNS[column]
    path = Path(directory, column + suffix)
    dtypes = keras.tree.flatten(keras.tree.map_structure(lambda spec: spec.dtype, model.inputs))
    batch = keras.tree.map_structure(
        lambda a: a[: model.inputs[0].shape[0] or 16].astype(
            object if dtypes[0] == "string" else dtypes[0]
        ),
        x,
    )
    try:
        kbr.export(
            model, path, format, verbose=column == "int8", int8_data=x if column == "int8" else None
        )
    except ValueError as error:
        print(f"    {column}: {str(error)[:400]}")
        layer_type = re.search(r"layer '.*?' \((\w+)\)", str(error))
        return f"refuses `{layer_type[1]}`" if layer_type else "refuses"
    inputs = tf.constant(batch) if dtypes[0] == "string" else batch
    with keras.StatelessScope([(v, v.value) for v in model.variables]):
        outputs = model(
            model.preprocessor(inputs) if hasattr(model, "preprocessor") else inputs, training=False
        )
    expected = keras.ops.convert_to_numpy(keras.ops.cast(outputs, "float32"))
    error = (
        np.sqrt(
            np.mean((run_file(path, format, batch) - expected) ** 2) / expected.var(axis=0).mean()
        )
        if len(expected) > 1
        else np.std(run_file(path, format, batch) - expected) / expected.std()
    )
    cell = "<0.001" if error < 1e-3 else f"{error:.3f}"
    float_path = Path(directory, "LiteRT.tflite")
    return (
        f"{cell}, {float_path.stat().st_size / path.stat().st_size:.1f}× smaller"
        if column == "int8" and float_path.exists() and model.count_params() > 10_000
        else cell
    )


def run_sweep(factories, args):
    print("| Model |", " | ".join(args.columns), "|")
    for name, make_model in factories.items():
        if re.search(args.match, name):
            keras.utils.set_random_seed(0)
            model, x = make_model(args.data_directory)
            with tempfile.TemporaryDirectory() as directory:
                cells = [measure_cell(model, x, column, directory) for column in args.columns]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


def measure_speed(args):
    factories = {
        "LeNet-300-100": make_dense_lenet,
        "convnet()": kbr.models.convnet,
        "MobileNetV2 at 96×96": lambda: keras.applications.MobileNetV2(
            weights=None, input_shape=(96, 96, 3)
        ),
    }
    for name, make_model in factories.items():
        if not re.search(args.match, name):
            continue
        model = make_model()
        model(np.zeros((1, *model.input_shape[1:]), "float32"))  # Keras's ONNX export requires it.
        for format, suffix in dict(map(COLUMNS.get, args.columns)).items():
            with tempfile.TemporaryDirectory() as directory:
                arguments = f"{directory}/model{suffix}", format, False
                exporters = (
                    functools.partial(model.export, *arguments),
                    functools.partial(kbr.export, model, *arguments),
                )
                seconds = np.array(
                    [list(map(measure_seconds, exporters)) for _ in range(args.rounds)]
                )
            (keras_first, first), (keras_best, best) = seconds[0], seconds.min(axis=0)
            print(
                f"{name}, {format}: {best:.2f} s against {keras_best:.2f} s, {best / keras_best:.2f}×; the first call {first:.2f} s against {keras_first:.2f} s",
                flush=True,
            )


def measure_int8(args):
    with np.load(args.data_directory / "mnist.npz") as data:
        images, labels = data["x_train"][:6400, ..., None] / np.float32(255), data["y_train"][:6400]
    rng = np.random.default_rng(0)
    standardized = rng.normal(size=(6400, 64)).astype("float32")
    table = (standardized + 3) * np.logspace(-2, 5, 64, dtype="float32")
    normalization = keras.layers.Normalization()
    normalization.adapt(table)
    dense_layers = [keras.layers.Dense(units, "relu") for units in (320, 256)]
    table_network = keras.Sequential(
        [keras.Input((64,)), normalization, *dense_layers, keras.layers.Dense(2, "softmax")]
    )
    for name, model, x, y in (
        ("LeNet-300-100", make_dense_lenet(), images, labels),
        ("LeNet-5", make_lenet5_caffe(), images, labels),
        (
            "table in mixed units",
            table_network,
            table,
            (standardized[:, :8].sum(axis=1) > 0).astype(int),
        ),
    ):
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
        model.fit(x[:5400], y[:5400], 32, verbose=0)
        print(f"{name}: {model.count_params():,} weights")
        with tempfile.TemporaryDirectory() as directory:
            paths = {
                label: Path(directory, f"{label}.tflite") for label in ("float", "converter", "kbr")
            }
            model.export(paths["float"], "litert", False)
            model.export(
                paths["converter"],
                "litert",
                False,
                optimizations=[tf.lite.Optimize.DEFAULT],
                representative_dataset=lambda x=x: ([row[None]] for row in x[:200]),
            )
            kbr.export(model, paths["kbr"], "litert", int8_data=x[:200])
            interpreters = {
                label: Interpreter(str(path), num_threads=1) for label, path in paths.items()
            }
            for interpreter in interpreters.values():
                interpreter.allocate_tensors()
            seconds = np.min(
                [
                    [timeit.timeit(i.invoke, number=100) for i in interpreters.values()]
                    for _ in range(20)
                ],
                axis=0,
            )
            for (label, path), duration in zip(paths.items(), seconds, strict=True):
                accuracy = np.mean(run_file(path, "litert", x[5400:]).argmax(axis=1) == y[5400:])
                print(
                    f"  {label:<10}{path.stat().st_size:>10,} bytes{1e4 * duration:>8.1f} µs, accuracy {accuracy:.1%}"
                )


def measure_seconds(fn):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        fn()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument(
        "--data-directory",
        type=Path,
        help="with mnist.npz, eurosat.npz, banking77.npz and sunspots.csv",
    )
    parser.add_argument("--match", default="", help="a regular expression that selects models")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--rounds", type=int, default=3, help="of each timing")
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    TASKS[args.task](args)


TASKS = {
    "families": lambda args: run_sweep(FAMILIES, args),
    "architectures": lambda args: run_sweep(ARCHITECTURES, args),
    "speed": measure_speed,
    "int8": measure_int8,
}

if __name__ == "__main__":
    main()
