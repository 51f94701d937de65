"""A classifier's test NLL without validation data, beside the network's and the best temperature's.

The directory holds embeddings/banking77_minilm.npz and embeddings/eurosat_resnet18.npz, each with
`x_train`, `y_train`, `x_test` and `y_test`, and mnist.npz.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import optimize, special

import keras_bayesreg as kbr


def compute_nll(p, labels):
    return -np.log(np.take_along_axis(p, labels[..., None], -1) + 1e-30).mean()


def train_network(net, x, y, rate, num_steps, batch_size, use_evidence=False):
    callbacks = []
    if use_evidence:
        net = kbr.with_prior(net, kbr.regularizers.GaussianPrior(num_examples=len(x)))
        callbacks = [kbr.callbacks.EvidenceTuning(x, y, every=1)]
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, num_steps))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(optimizer, loss, steps_per_execution=num_steps // 5)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(min(batch_size, len(x)))
    net.fit(
        batches,
        steps_per_epoch=num_steps // 5,
        epochs=5,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )
    return net


def report_nll(title, net, x, y, x_test, y_test):
    """Print the three NLLs, and return the posterior's ratio to the best temperature's."""
    z = net.predict(x_test, 500, verbose=0).astype("float64")

    def compute_tempered_nll(log_temperature):
        return compute_nll(special.softmax(z / np.exp(log_temperature), axis=-1), y_test)

    best = optimize.minimize_scalar(compute_tempered_nll, bounds=(-3, 3)).fun
    nll = compute_nll(kbr.Posterior(net, x, y, verbose=0).predict(x_test, verbose=0).mean, y_test)
    print(
        f"{title}: network {compute_tempered_nll(0):.3f}, best temperature {best:.3f}, Posterior {nll:.3f}",
        flush=True,
    )
    return nll / best


def run_embeddings(directory, rng):
    for name in ("banking77_minilm", "eurosat_resnet18"):
        data = dict(np.load(directory / "embeddings" / f"{name}.npz"))
        labels, order = data["y_train"], rng.permutation(len(data["y_train"]))
        test = data["x_test"].astype("float32"), data["y_test"].astype(int)
        for per_class in (2, 5, 10, 100):
            rows = rng.permutation(
                np.hstack([order[labels[order] == c][:per_class] for c in np.unique(labels)])
            )
            x, y = data["x_train"][rows].astype("float32"), labels[rows]
            for use_evidence in (False, True):
                net = keras.Sequential(
                    [keras.Input(x.shape[1:]), layers.Dense(int(labels.max()) + 1)]
                )
                net = train_network(net, x, y, 0.03, 1000, 128, use_evidence)
                title = f"{name}, {per_class} labels a class" + use_evidence * ", EvidenceTuning"
                yield report_nll(title, net, x, y, *test)


def make_residual_network():
    def add_convolution(h, strides=1):
        h = layers.Conv2D(16, 3, strides, "same", use_bias=False)(h)
        return layers.BatchNormalization(momentum=0.9)(h)

    inputs = keras.Input((14, 14, 1))
    h = layers.ReLU()(add_convolution(inputs, strides=2))
    for _ in range(2):
        h = layers.ReLU()(h + add_convolution(layers.ReLU()(add_convolution(h))))
    return keras.Model(inputs, layers.Dense(10)(layers.Flatten()(h)))


def run_residual(directory, rng):
    data = np.load(directory / "mnist.npz")
    images, rows = data["x_train"], rng.permutation(60_000)[:500]
    x, x_test = (
        a.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4), "float32") / 255
        for a in (images[rows], data["x_test"][:2000])
    )
    y, y_test = data["y_train"][rows], data["y_test"][:2000].astype(int)
    for use_evidence in (False, True):
        net = train_network(make_residual_network(), x, y, 0.01, 400, 32, use_evidence)
        title = "residual network, 500 MNIST images" + use_evidence * ", EvidenceTuning"
        yield report_nll(title, net, x, y, x_test, y_test)


def main():
    sections = {"embeddings": run_embeddings, "residual": run_residual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    ratios = [
        r
        for name in args.only
        for r in sections[name](args.directory, np.random.default_rng(args.seed))
    ]
    print(f"On average {np.mean(ratios) - 1:+.1%} against the best temperature")


if __name__ == "__main__":
    main()
