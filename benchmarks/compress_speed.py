"""The CPU time of `compress` beside plain `fit`: an epoch, and the wait before the first step.

python benchmarks/compress_speed.py epoch lenet300 DATA_DIRECTORY --speedup 20 --epochs 10
python benchmarks/compress_speed.py setup
"""

import argparse
import contextlib
import time
from pathlib import Path

import keras
import numpy as np
from pruning_tasks import TASKS, compile_model

import keras_bayesreg as kbr


class FirstStep(Exception):
    """Ends a run after its first step."""


def measure_seconds(run):
    start = time.process_time()
    with contextlib.suppress(FirstStep):
        run()
    return time.process_time() - start


def stop_run(batch, logs=None):
    raise FirstStep


def measure_setup(args):
    x, y = np.random.default_rng(0).random((320, 64, 64, 3), "float32"), np.arange(320) % 10
    model = compile_model(
        keras.applications.MobileNetV2(
            (64, 64, 3), weights=None, classes=10, classifier_activation=None
        )
    )
    options = {
        "callbacks": [keras.callbacks.LambdaCallback(on_train_batch_end=stop_run)],
        "verbose": 0,
    }
    compress = measure_seconds(lambda: kbr.compress(model, x, y, speedup=4, epochs=1, **options))
    return measure_seconds(lambda: model.fit(x, y, **options)), compress


def measure_epoch(args):
    task = TASKS[args.task]
    (x, y), _ = task.load_data(args.data_directory, task.preset)
    model, batch_size = compile_model(task.make_model(task.preset)), task.batch_size
    first, second = (
        measure_seconds(lambda: model.fit(x, y, batch_size=batch_size, verbose=0)) for _ in range(2)
    )
    options = {
        "speedup": args.speedup,
        "ratio": args.ratio,
        "epochs": args.epochs,
        "batch_size": batch_size,
    }
    compress = measure_seconds(lambda: kbr.compress(model, x, y, verbose=0, **options))
    return (first + (args.epochs - 1) * second) / args.epochs, compress / args.epochs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    commands.add_parser("setup").set_defaults(measure=measure_setup)
    epoch = commands.add_parser("epoch")
    epoch.set_defaults(measure=measure_epoch)
    epoch.add_argument("task", choices=TASKS)
    epoch.add_argument("data_directory", type=Path)
    epoch.add_argument("--speedup", type=float)
    epoch.add_argument("--ratio", type=float)
    epoch.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    plain, compress = args.measure(args)
    print(f"fit {plain:.1f} s, compress {compress:.1f} s: {compress / plain:.2f} times")


if __name__ == "__main__":
    main()
