"""The size, latency and test error of int8 LiteRT files, on one thread and one example at a time.

    python benchmarks/device.py resnet18 DATA_DIRECTORY WORK_DIRECTORY/resnet18_*.keras

The models are those that `pruning.py` saves.
"""

import argparse
import gzip
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from pruning_tasks import TASKS

import keras_bayesreg as kbr


def slice_examples(x, indices):
    return keras.tree.map_structure(lambda array: array[indices], x)


def export_int8(model, x):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.tflite")
        kbr.export(
            model, path, format="litert", int8_data=slice_examples(x, slice(200)), verbose=False
        )
        return path.read_bytes()


def compute_file_error(interpreter, x, y):
    run, predictions = interpreter.get_signature_runner(), []
    for index in range(len(y)):
        example = slice_examples(x, slice(index, index + 1))
        inputs = example if isinstance(x, dict) else dict.fromkeys(run.get_input_details(), example)
        predictions += [output.argmax() for output in run(**inputs).values()]
    return 100 * np.mean(predictions != y)


def time_invocation(interpreter):
    start = time.perf_counter()
    interpreter.invoke()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    args = parser.parse_args()
    task = TASKS[args.task]
    (x, _), test = task.load_data(args.data_directory, task.preset)
    if task.preset:
        import keras_hub  # noqa: F401  It registers the classes of the saved models.

    files = [export_int8(keras.saving.load_model(path, compile=False), x) for path in args.models]
    interpreters = [Interpreter(model_content=file, num_threads=1) for file in files]
    errors = [compute_file_error(interpreter, *test) for interpreter in interpreters]
    # The files take turns, so that all see the same load. The first call of a turn fills the cache.
    rounds = [[min(time_invocation(i) for _ in range(5)) for i in interpreters] for _ in range(60)]
    for path, file, error, seconds in zip(
        args.models, files, errors, np.min(rounds, axis=0), strict=True
    ):
        sizes = f"{len(file):,} bytes, {len(gzip.compress(file)):,} with gzip"
        print(f"{path.stem}: {sizes}, {1e6 * seconds:.1f} µs, error {error:.2f}%")


if __name__ == "__main__":
    main()
