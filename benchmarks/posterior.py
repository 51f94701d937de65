"""The cost of posteriors, beside the network's own and beside laplace-torch."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_diabetes

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior


def standardize_arrays(*arrays):
    return [((a - a.mean(0)) / a.std(0)).astype("float32") for a in arrays]


def train_regressor(x, t, seed, epochs, precision=None):
    """Train a tanh network with 50 units, under this prior precision or a tuned one."""
    keras.utils.set_random_seed(seed)
    net = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(50, "tanh"), layers.Dense(1)])
    net = kbr.with_prior(net, GaussianPrior(precision or 1.0, num_examples=len(x)))
    net.compile("adam", GaussianLikelihood())
    callbacks = [] if precision else [kbr.callbacks.EvidenceTuning(x, t)]
    common.fit_without_idle_time(net, x, t, epochs=epochs, callbacks=callbacks)
    return net


def train_classifier(x, y, epochs, precision=None, callbacks=()):
    prior = precision and GaussianPrior(precision, num_examples=len(x))
    options = {"kernel_regularizer": prior, "bias_regularizer": prior}
    net = keras.Sequential(
        [
            keras.Input((784,)),
            layers.Dense(100, "tanh", **options),
            layers.Dense(10, "softmax", **options),
        ]
    )
    net.compile("adam", common.CROSSENTROPY)
    common.fit_without_idle_time(net, x, y, epochs=epochs, callbacks=callbacks)
    return net


def load_mnist():
    (x, y), (x_test, y_test) = common.load_splits("mnist", validation=False)
    return x[:10_000].reshape(-1, 784), y[:10_000], x_test.reshape(-1, 784), y_test


def make_peer(net, likelihood, x, y, **options):
    """Return laplace-torch's posterior for a two-layer tanh network, and a function that fits it."""
    import torch
    from laplace import Laplace

    w1, b1, w2, b2 = (torch.tensor(w.numpy()) for w in net.trainable_weights)
    torch_net = torch.nn.Sequential(
        torch.nn.Linear(*w1.shape), torch.nn.Tanh(), torch.nn.Linear(*w2.shape)
    )
    torch_net.load_state_dict({"0.weight": w1.T, "0.bias": b1, "2.weight": w2.T, "2.bias": b2})
    peer = Laplace(torch_net, likelihood, subset_of_weights="all", **options)
    batches = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), 500
    )
    return peer, lambda: peer.fit(batches)


def run_speed():
    import torch

    x, y, x_test, _ = load_mnist()
    net, new = train_classifier(x, y, 2, 1.0), x_test[:100]
    peer, fit_peer = make_peer(net, "classification", x, y, hessian_structure="kron")

    def fit_posterior():
        return kbr.Posterior(net, x, y, weights="all", curvature="kron")

    start = time.perf_counter()
    posterior = fit_posterior()
    print(f"The first fit takes {time.perf_counter() - start:.2f} s")
    common.print_times(
        "Fitting", common.measure_best_times({"ours": fit_posterior, "laplace-torch": fit_peer}, 5)
    )
    predictions = {
        "ours": lambda: posterior.predict(new),
        "laplace-torch": lambda: [peer(c) for c in torch.tensor(new).split(50)],
    }
    common.print_times("Predicting 100", common.measure_best_times(predictions, 1, warm=False))
    tracemalloc.start()
    posterior.predict(new)
    print(f"Its arrays peak at {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB")
    tracemalloc.stop()


def run_tuning():
    x, y, _, _ = load_mnist()
    tuning = {
        "fit": lambda: train_classifier(x, y, 20, 1.0),
        "tuned": lambda: train_classifier(x, y, 20, 1.0, [kbr.callbacks.EvidenceTuning(x, y)]),
    }
    common.print_times("20 epochs, 784-100-10", common.measure_best_times(tuning, 3))
    x, t = standardize_arrays(*load_diabetes(return_X_y=True))
    tuning = {
        "fit": lambda: train_regressor(x, t, 0, 150, 1.0),
        "tuned": lambda: train_regressor(x, t, 0, 150),
    }
    common.print_times("150 epochs, 10-50-1", common.measure_best_times(tuning, 3))


def run_wide():
    """A last layer of 1,000 classes, on a small network and on ResNet50."""
    rng = np.random.default_rng(0)
    small = keras.Sequential(
        [keras.Input((20,)), layers.Dense(64, "tanh"), layers.Dense(1000, "softmax")]
    )
    for name, net, size in (
        ("20-64-1000", small, 2000),
        ("ResNet50", keras.applications.ResNet50(weights=None), 96),
    ):
        x, y = rng.random((size, *net.input_shape[1:]), "float32"), rng.integers(1000, size=size)
        net.compile(loss=common.CROSSENTROPY)
        tracemalloc.start()
        posterior = kbr.Posterior(net, x, y, verbose=0)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        work = {
            "the network's predict": lambda net=net, x=x: net.predict(x, verbose=0),
            "fitting": lambda net=net, x=x, y=y: kbr.Posterior(net, x, y, verbose=0),
            "predicting": lambda posterior=posterior, x=x: posterior.predict(x, verbose=0),
        }
        net.predict(x[:32], verbose=0)
        common.print_times(
            f"{name}, for each of {size} rows; arrays peak at {peak:.0f} MiB",
            common.measure_best_times(work, 1, warm=False),
            per=size,
        )


def run_embedding():
    rng = np.random.default_rng(0)
    x, y = rng.integers(100_000, size=(640, 20)), rng.integers(2, size=640)
    parts = [
        layers.Embedding(100_000, 64),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, "sigmoid"),
    ]
    net = kbr.with_prior(
        keras.Sequential([keras.Input((20,), dtype="int32"), *parts]),
        GaussianPrior(num_examples=len(x)),
    )
    epoch, tuning = common.make_fit_fn(net, x, y, 32, "bce"), [kbr.callbacks.EvidenceTuning(x, y)]
    work = {
        "an epoch": epoch,
        "an epoch, set-up and an update": lambda: common.fit_without_idle_time(
            net, x, y, callbacks=tuning
        ),
    }
    common.print_times("A 100,000 × 64 embedding", common.measure_best_times(work, 2))


def run_served():
    x, t = standardize_arrays(*load_diabetes(return_X_y=True))
    net, row, calls = train_regressor(x, t, 0, 1), tf.constant(x[:1]), {}
    with tempfile.TemporaryDirectory() as directory:
        for name, model in (("network", net), ("mean and variance", kbr.Posterior(net, x, t))):
            kbr.export(model, f"{directory}/{name}", verbose=False)
            loaded = tf.saved_model.load(f"{directory}/{name}")
            calls[name] = lambda loaded=loaded: [loaded.serve(row) for _ in range(200)]
    common.print_times(
        "One row through a SavedModel, 10-50-1", common.measure_best_times(calls), per=200
    )


def make_unet(num_classes):
    def add_convolutions(h, filters):
        for _ in range(2):
            h = layers.Conv2D(filters, 3, padding="same", activation="relu")(h)
        return h

    inputs = keras.Input((None, None, 1))
    fine = add_convolutions(inputs, 8)
    coarse = layers.UpSampling2D()(add_convolutions(layers.MaxPooling2D()(fine), 16))
    h = add_convolutions(layers.Concatenate()([fine, coarse]), 8)
    return keras.Model(inputs, layers.Conv2D(num_classes, 1, activation="softmax")(h))


def run_pixels():
    """Segment noisy Fashion-MNIST images into background, footwear and other clothing."""
    (images, labels), _ = common.load_splits("fashion_mnist", validation=False)
    images, labels = images[:330], labels[:330]
    masks = (images[..., 0] > 0.1) * (1 + np.isin(labels, (5, 7, 9)))[:, None, None]
    images = images + np.random.default_rng(0).normal(0, 0.1, images.shape).astype("float32")
    (x, x_val, x_test), (y, y_val, y_test) = (np.split(a, [30, 80]) for a in (images, masks))
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        net = common.train_classifier(make_unet(3), x, y, steps=600, rate=0.01, batch_size=6)
        posterior, conformal = (
            kbr.Posterior(net, x, y, validation_data=v) for v in (None, (x_val, y_val))
        )
        results = {
            "network": net.predict(x_test, verbose=0),
            "Posterior": posterior.predict(x_test).mean,
            "with validation_data": conformal.predict(x_test).mean,
        }
        for name, p in results.items():
            print(
                f"seed {seed}, {name}: NLL {-np.log(np.take_along_axis(p, y_test[..., None], -1) + 1e-30).mean():.3f}"
            )
        is_covered = np.take_along_axis(conformal.predict_set(x_test, 0.9), y_test[..., None], -1)
        print(f"seed {seed}: 90% sets cover {is_covered.mean():.1%}")
    for new in (x_test, np.tile(x_test[:16], (1, 8, 8, 1))):
        work = {
            "the network's predict": lambda new=new: net.predict(new, verbose=0),
            "Posterior.predict": lambda new=new: posterior.predict(new),
        }
        common.print_times(f"Predicting {new.shape}", common.measure_best_times(work, 3))


def write_reference():
    """Store laplace-torch's outputs for the tests."""
    import torch

    rng = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    net = keras.Sequential(
        [
            keras.Input((3,)),
            *(
                layers.Dense(n, a, bias_initializer="random_normal")
                for n, a in ((5, "tanh"), (3, None))
            ),
        ]
    )
    x, new, t = (rng.standard_normal((n, 3), "float32") for n in (20, 5, 20))
    for case, y, sigma in (("regression", t, 0.5), ("classification", np.arange(20) % 3, 1.0)):
        peer, fit = make_peer(
            net, case, x, y, hessian_structure="full", prior_precision=2.0, sigma_noise=sigma
        )
        fit()
        stored = {f"w{i}": w for i, w in enumerate(net.get_weights())}
        if case == "regression":
            stored["variance"] = peer(torch.tensor(new))[1].diagonal(dim1=1, dim2=2).numpy()
        path = Path(__file__).parents[1] / "tests" / "data" / f"laplace_torch_{case}.npz"
        np.savez(
            path, x=x, y=y, new=new, log_evidence=peer.log_marginal_likelihood().item(), **stored
        )


SECTIONS = {
    "speed": run_speed,
    "tuning": run_tuning,
    "pixels": run_pixels,
    "wide": run_wide,
    "embedding": run_embedding,
    "served": run_served,
    "write_reference": write_reference,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS)[:-1])
    for section in parser.parse_args().only:
        SECTIONS[section]()
