"""The coverage of 95% intervals without validation data, over networks and ways to train them.

The directory holds the UCI sets, as for uci.py.
"""

import argparse
import itertools
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_bayesreg as kbr

MODES = ("plain", "L2", "dropout", "early stopping", "weights", "EvidenceTuning")
TASKS = (
    ("dense", "synthetic", 100),
    ("dense", "synthetic", 2500),
    ("dense", "synthetic", 10_000),
    ("dense", "concrete", 500),
    ("dense", "kin8nm", 1500),
    ("convolutional", "signals", 200),
    ("recurrent", "signals", 300),
)
NUM_TEST = 1000


def load_data(name, num_rows, directory, rng):
    """Return standardized inputs and targets, with up to `NUM_TEST` rows beyond `num_rows`."""
    size = num_rows + NUM_TEST
    if name == "synthetic":
        x = rng.normal(size=(size, 8))
        y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + 0.5 * rng.normal(size=size)
    elif name == "signals":
        x = rng.normal(size=(size, 8, 2))
        y = np.abs(x[:, :, 0]).mean(1) + 0.3 * x[:, -1, 1] + 0.2 * rng.normal(size=size)
    else:
        data = np.load(directory / f"{name}.npz")
        rows = rng.permutation(len(data["x"]))[:size]
        x, y = data["x"][rows], data["y"].ravel()[rows]
    return [((a - a.mean(0)) / a.std(0)).astype("float32") for a in (x, y)]


def make_network(architecture, input_shape, mode):
    options = {"kernel_regularizer": keras.regularizers.L2(1e-4)} if mode == "L2" else {}
    hidden = {
        "dense": lambda: [layers.Dense(64, "relu", **options) for _ in range(2)],
        "convolutional": lambda: [
            *(layers.Conv1D(24, 3, activation="relu", **options) for _ in range(2)),
            layers.Flatten(),
        ],
        "recurrent": lambda: [layers.GRU(16, unroll=True, **options)],
    }[architecture]()
    dropout = [layers.Dropout(0.2)] if mode == "dropout" else []
    return keras.Sequential(
        [keras.Input(input_shape), *hidden, *dropout, layers.Dense(1, **options)]
    )


def measure_coverage(architecture, x, y, num_rows, mode, rng):
    """Train a network, and return the coverage and the seconds that `Posterior` took."""
    (x, x_test), (y, y_test) = np.split(x, [num_rows]), np.split(y, [num_rows])
    net, loss, weights = make_network(architecture, x.shape[1:], mode), "mse", None
    options, num_epochs = {}, 6 if num_rows < 1000 else 12
    if mode == "weights":
        weights = rng.uniform(0.25, 1.75, num_rows).astype("float32")
    if mode == "early stopping":
        (x_val, x_test), (y_val, y_test) = np.split(x_test, [100]), np.split(y_test, [100])
        stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        options = {"validation_data": (x_val, y_val), "callbacks": [stopping]}
    if mode == "EvidenceTuning":
        net = kbr.with_prior(net, lambda _: kbr.regularizers.GaussianPrior(num_examples=num_rows))
        loss = kbr.losses.GaussianLikelihood()
        options = {"callbacks": [kbr.callbacks.EvidenceTuning(x, y, every=1)]}
    rate = keras.optimizers.schedules.CosineDecay(0.01, 200 * num_epochs)
    net.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=200)
    columns = (x, y) if weights is None else (x, y, weights)
    batches = tf.data.Dataset.from_tensor_slices(columns).batch(100).cache().repeat()
    net.fit(batches, steps_per_epoch=200, epochs=num_epochs, shuffle=False, verbose=0, **options)

    start = time.process_time()
    posterior = kbr.Posterior(net, x, y, sample_weight=weights, verbose=0)
    seconds = time.process_time() - start
    lower, upper = posterior.predict_interval(x_test, verbose=0)
    return np.mean((lower[:, 0] <= y_test) & (y_test <= upper[:, 0])), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--tasks", nargs="+", type=int, default=range(len(TASKS)))
    parser.add_argument("--seed", type=int, default=1, help="0 was used in development")
    args, coverages, num_raised = parser.parse_args(), [], 0
    for index, mode in itertools.product(args.tasks, args.modes):
        architecture, name, num_rows = TASKS[index]
        keras.utils.set_random_seed(seed := 1000 * args.seed + 10 * index + MODES.index(mode))
        x, y = load_data(name, num_rows, args.directory, rng := np.random.default_rng(seed))
        try:
            coverage, seconds = measure_coverage(architecture, x, y, num_rows, mode, rng)
        except ValueError as error:
            if "validation_data" not in str(error):
                raise
            num_raised, result = num_raised + 1, "raises"
        else:
            coverages.append(coverage)
            result = f"{coverage:.1%}, {seconds:.1f} s"
        print(f"{architecture}, {name}, {num_rows} rows, {mode}: {result}", flush=True)
    num_inside = sum(0.9 <= coverage <= 0.99 for coverage in coverages)
    print(
        f"{num_inside} of {len(coverages)} in 90–99%, the lowest {min(coverages):.1%}; {num_raised} raise"
    )


if __name__ == "__main__":
    main()
