"""Soft weight sharing as a regularizer, compared with the best Gaussian prior of a sweep.

Prints the test error in percent, from 1,000 MNIST labels. Validation data selects the precision.
"""

import argparse
import functools

import common
import keras
import numpy as np
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg._data.shuffling import sample_balanced_indices
from keras_bayesreg.regularizers import GaussianPrior, MixtureOfGaussiansPrior

NUM_LABELS, NUM_STEPS, PRECISIONS = 1000, 1500, (0.03, 0.3, 3)


def make_locally_connected_network():
    hidden = [kbr.layers.LocallyConnected2D(n, 5, 2, activation="relu") for n in (4, 12)]
    head = [layers.Flatten(), layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden, *head])


NETWORKS = {
    "dense": common.make_lenet300,
    "convolutional": kbr.models.convnet,
    "local": make_locally_connected_network,
}


def measure_errors(make_network, make_prior, data, seeds):
    (x, y), held_out = data
    errors = []
    for seed in seeds:
        indices = sample_balanced_indices(y, NUM_LABELS, seed)
        keras.utils.set_random_seed(seed)
        model = kbr.with_prior(make_network(), make_prior(num_examples=NUM_LABELS))
        common.train_classifier(model, x[indices], y[indices], NUM_STEPS, 3e-3, 32, seed)
        errors.append(common.compute_error_percent(model, *held_out))
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    args = parser.parse_args()
    validation, test = (
        common.load_splits("mnist", is_validation) for is_validation in (True, False)
    )
    gaussians = {p: functools.partial(GaussianPrior, p) for p in PRECISIONS}
    for name in args.networks:
        sweep = {
            precision: np.mean(measure_errors(NETWORKS[name], make_prior, validation, (8, 9)))
            for precision, make_prior in gaussians.items()
        }
        best = min(sweep, key=sweep.get)
        print(f"{name}, on validation data:", {p: round(float(e), 2) for p, e in sweep.items()})
        priors = {f"Gaussian, α = {best}": gaussians[best], "mixture": MixtureOfGaussiansPrior}
        for title, make_prior in priors.items():
            errors = measure_errors(NETWORKS[name], make_prior, test, range(5))
            print(f"  {title}: {common.format_summary(errors)}", flush=True)


if __name__ == "__main__":
    main()
