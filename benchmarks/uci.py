"""Test log-likelihoods and conformal interval widths of the manual's recipe, on real tables.

The directory holds concrete.npz, energy.npz, kin8nm.npz, power-plant.npz and yacht.npz, each with
`x`, `y` and the `test_index` of the 20 splits of Hernández-Lobato and Adams (2015), and the UCI
repository's winequality-red.csv. `--intervals` needs MAPIE.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import stats
from sklearn.ensemble import GradientBoostingRegressor

import keras_bayesreg as kbr

SETS = ("yacht", "energy", "concrete", "kin8nm", "power-plant", "wine")
STEPS_PER_EPOCH, NUM_EPOCHS, CONFIDENCE_LEVEL = 100, 40, 0.9


def fit_recipe(x, y, validation_data=None):
    """Run the recipe of docs/evidence.md."""
    hidden = [layers.Dense(32, "gelu"), layers.Dense(32, "gelu")]
    net = keras.Sequential([keras.Input(x.shape[1:]), *hidden, layers.Dense(1)])
    net = kbr.with_prior(net, lambda _: kbr.regularizers.GaussianPrior(num_examples=len(x)))
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(0.03, STEPS_PER_EPOCH * NUM_EPOCHS)
    )
    net.compile(optimizer, kbr.losses.GaussianLikelihood(), steps_per_execution=STEPS_PER_EPOCH)
    batches = (
        tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(1024).cache().repeat()
    )
    callbacks = [kbr.callbacks.EvidenceTuning(x, y, every=1)]
    net.fit(
        batches,
        steps_per_epoch=STEPS_PER_EPOCH,
        epochs=NUM_EPOCHS,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )
    return kbr.Posterior(net, x, y, validation_data=validation_data, verbose=0)


def load_table(name, directory):
    """Return the inputs, the targets, and the test rows of each split."""
    if name == "wine":  # Random splits, in the proportions of the others.
        table = np.loadtxt(directory / "winequality-red.csv", delimiter=";", skiprows=1)
        splits = [np.random.default_rng(seed).permutation(len(table))[:160] for seed in range(20)]
        return table[:, :-1], table[:, -1], splits
    data = np.load(directory / f"{name}.npz")
    return data["x"], data["y"].ravel(), data["test_index"]


def measure_likelihood(x, y, train, test, target_scale):
    prediction = fit_recipe(x[train], y[train]).predict(x[test])
    density = stats.norm(prediction.mean[:, 0], np.sqrt(prediction.variance[:, 0]))
    return {
        "log-likelihood": density.logpdf(y[test]).mean() - np.log(target_scale),
        "inside 95%": np.mean(np.abs(density.cdf(y[test]) - 0.5) < 0.475),
    }


def measure_intervals(x, y, train, test, target_scale):
    """Compare split conformal intervals, with a fifth of the training rows held out for both."""
    from mapie.regression import SplitConformalRegressor

    validation, train = np.split(train, [len(train) // 5])
    posterior = fit_recipe(x[train], y[train], (x[validation], y[validation]))
    peer = SplitConformalRegressor(
        GradientBoostingRegressor(random_state=0), CONFIDENCE_LEVEL, prefit=False
    )
    peer.fit(x[train], y[train]).conformalize(x[validation], y[validation])
    intervals = {
        "ours": np.hstack(posterior.predict_interval(x[test], CONFIDENCE_LEVEL)).T,
        "MAPIE": peer.predict_interval(x[test])[1][..., 0].T,
    }
    results = {}
    for name, (lower, upper) in intervals.items():
        results[f"{name} width"] = target_scale * np.mean(upper - lower)
        results[f"{name} coverage"] = np.mean((lower <= y[test]) & (y[test] <= upper))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--intervals", action="store_true", help="compare widths with MAPIE's")
    parser.add_argument(
        "--validation", action="store_true", help="test on a fifth of the training rows"
    )
    args = parser.parse_args()
    measure = measure_intervals if args.intervals else measure_likelihood
    for name in args.sets:
        (x, y, splits), runs = load_table(name, args.directory), []
        for seed, test in enumerate(splits[: args.splits]):
            keras.utils.set_random_seed(seed)
            train = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(len(x)), test))
            if args.validation:
                test, train = np.split(train, [len(train) // 5])
            standardized = [
                ((a - a[train].mean(0)) / a[train].std(0)).astype("float32") for a in (x, y)
            ]
            runs.append(measure(*standardized, train, test, y[train].std()))
        for key in runs[0]:
            values = [run[key] for run in runs]
            print(f"{name}, {key}: {np.mean(values):.3f} {np.round(values, 3)}", flush=True)


if __name__ == "__main__":
    main()
