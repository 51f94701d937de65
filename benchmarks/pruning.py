"""The test error of `compress`, beside baselines with the same cost and number of steps.

    python benchmarks/pruning.py resnet18 DATA_DIRECTORY WORK_DIRECTORY --speedup 10 --epochs 3

The data directory holds `mnist.npz`, Fashion-MNIST's four `.gz` files, `eurosat.npz` or
`banking77.npz`. The work directory caches the original, and receives each result as a slim model for
`device.py`. The method `torch-pruning` needs the package of that name.
"""

import argparse
import bisect
import math
import time
from pathlib import Path

import keras
import numpy as np
from pruning_tasks import TASKS, compile_model, compute_error, train_model

import keras_bayesreg as kbr
from keras_bayesreg.compression.distillation.data import DistillationData
from keras_bayesreg.compression.pruning.costs import count_macs
from keras_bayesreg.compression.pruning.slicing import SlicedModel
from keras_bayesreg.compression.pruning.units import UnitGraph


def make_narrow_model(units, target_macs):
    """Return an untrained network with the same fraction of each layer's units, and its cost."""

    def make_mask(fraction):
        keep_mask = np.ones(len(units.is_fixed), bool)
        for layer_units in units.layers.values():
            if layer_units.description.gated_dimension:
                ids = layer_units.ids[layer_units.description.cost_dimensions[-1]]
                keep_mask[ids[max(1, round(fraction * len(ids))) :]] = False
        return keep_mask | units.is_fixed

    fractions = np.linspace(0, 1, 513)
    index = bisect.bisect_left(
        fractions, target_macs, key=lambda f: count_macs(units, make_mask(f))
    )
    keep_mask = make_mask(fractions[index])
    return keras.models.clone_model(SlicedModel(units, keep_mask).model), count_macs(
        units, keep_mask
    )


def load_original(task, args, x, y):
    path = args.work_directory / f"{args.task}_original_{args.original_seed}.keras"
    if not path.exists():
        keras.utils.set_random_seed(args.original_seed)
        num_steps = task.epochs * (len(y) // task.batch_size)
        model = task.make_model(args.preset or task.preset)
        start = time.process_time()
        train_model(model, x, y, num_steps, task.learning_rate, task.batch_size).save(path)
        print(
            f"{args.task} original: {(time.process_time() - start) / task.epochs:.0f} s of CPU an epoch"
        )
    return compile_model(keras.saving.load_model(path, compile=False))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    methods = ["original", "compress", "narrow", "torch-pruning"]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods[:3])
    parser.add_argument("--speedup", type=float)
    parser.add_argument("--ratio", type=float)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--original-seed", type=int, default=0)
    parser.add_argument("--preset", help="a local copy of the pretrained model")
    parser.add_argument(
        "--validation", action="store_true", help="test on a sixth of the training data"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    task = TASKS[args.task]
    (x, y), test = task.load_data(args.data_directory, args.preset or task.preset)
    if args.validation:
        args.work_directory /= "validation"
        is_held_out = np.arange(len(y)) % 6 == 0
        (x, y), test = (
            keras.tree.map_structure(lambda a, m=m: a[m], (x, y))
            for m in (~is_held_out, is_held_out)
        )
    args.work_directory.mkdir(parents=True, exist_ok=True)
    original = load_original(task, args, x, y)
    if "original" in args.methods:
        print(f"{args.task} original: error {compute_error(original, *test):.2f}%", flush=True)
    data = DistillationData(x, epochs=args.epochs)
    num_steps = args.epochs * data.steps_per_epoch

    for seed in args.seeds:
        for method in (method for method in args.methods if method != "original"):
            keras.utils.set_random_seed(seed)
            start, name = (
                time.process_time(),
                f"{args.task}_{method}_{args.speedup}_{args.ratio}_{args.epochs}_{seed}",
            )
            if method == "compress":
                budgets = {"speedup": args.speedup, "ratio": args.ratio}
                model, report = kbr.compress(
                    original, x, y, epochs=args.epochs, verbose=0, **budgets
                )
                widths = "-".join(str(layer.units[0]) for layer in report.layers if layer.units)
                details = f"{report.multiply_adds[1]:,} multiply-adds, {report.bytes:,} bytes in .kbr, held-out agreement {report.agreement:.2%}, widths {widths}"
                model = kbr.compression.slim(model)
            else:
                units = UnitGraph(kbr.with_prior(original, None), x)
                target_macs = sum(units.macs.values()) / args.speedup
                if method == "narrow":
                    model, macs = make_narrow_model(units, target_macs)
                    train_model(model, x, y, num_steps, task.narrow_learning_rate, data.batch_size)
                else:
                    from pruning_peer import prune_and_fine_tune

                    model, macs = prune_and_fine_tune(
                        units.graph,
                        x,
                        y,
                        args.speedup,
                        num_steps,
                        task.narrow_learning_rate,
                        data.batch_size,
                    )
                details = f"{math.ceil(macs):,} multiply-adds"
            seconds = time.process_time() - start
            print(
                f"{name}: error {compute_error(model, *test):.2f}%, {seconds:.0f} s of CPU, {details}",
                flush=True,
            )
            if isinstance(model, keras.Model):
                model.save(args.work_directory / f"{name}.keras")


if __name__ == "__main__":
    main()
