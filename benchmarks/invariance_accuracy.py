"""Test error with few labels: plain, tangent propagation, and augmentation, with default settings."""

import argparse
import math

import common
import keras
import numpy as np
from keras import layers

import keras_bayesreg as kbr


def make_keras_augmentation():
    """Return Keras's own layers, which draw uniformly, with the spread of `handwriting()`."""
    shift, _, rotation, scale, stretch, shear, _ = math.sqrt(3) * kbr.layers.handwriting().stddevs
    zoom = math.hypot(scale, stretch)
    return [
        layers.RandomRotation(rotation / (2 * math.pi)),
        layers.RandomTranslation(shift, shift),
        layers.RandomZoom(zoom, zoom),
        layers.RandomShear(shear, shear),
    ]


METHODS = {
    "plain": lambda net, transform: net,
    "tangent": lambda net, transform: kbr.TangentPropModel(net, transform),
    "tangent+augment": lambda net, transform: kbr.TangentPropModel(net, transform, augment=True),
    "keras": lambda net, transform: keras.Sequential([*make_keras_augmentation(), net]),
    "augment": lambda net, transform: keras.Sequential([transform, net]),
    "taylor": lambda net, transform: kbr.TangentPropModel(net, transform, penalty="taylor"),
    "tangent/8": lambda net, transform: kbr.TangentPropModel(net, transform, fraction=1 / 8),
}


def sample_cylinder_bell_funnel(size, rng):
    """Draw the three noisy pulse shapes of Saito (1994), at random times and lengths."""
    labels, t = np.arange(size) % 3, np.arange(128)
    start = rng.uniform(16, 32, (size, 1))
    phase = (t - start) / rng.uniform(32, 96, (size, 1))
    shape = np.choose(labels[:, None], [np.ones_like(phase), phase, 1 - phase]) * (
        abs(phase - 0.5) <= 0.5
    )
    x = rng.normal(6, 1, (size, 1)) * shape + rng.normal(size=shape.shape)
    return (x[..., None] / 6).astype("float32"), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="mnist", help="a TFDS name, or 'signals'")
    parser.add_argument("--size", type=int, default=1000, help="training examples")
    parser.add_argument("--side", type=int, default=28, help="resize images to this")
    parser.add_argument("--dense", action="store_true", help="use LeNet-300-100")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:4])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--validation", action="store_true", help="measure on held-out training data"
    )
    args = parser.parse_args()

    signals = args.dataset == "signals"
    if signals:
        (x, y), test = (
            sample_cylinder_bell_funnel(3000, np.random.default_rng(seed)) for seed in (0, 1)
        )
    else:
        (x, y), test = (
            (np.array(keras.ops.image.resize(images, (args.side, args.side))), labels)
            for images, labels in common.load_splits(args.dataset, args.validation)
        )
    classes = int(y.max()) + 1
    for method in args.methods:
        errors = []
        for seed in range(args.seeds):
            keras.utils.set_random_seed(seed)
            order = np.random.default_rng(seed).permutation(len(y))
            if args.size < len(y):
                order = np.concatenate(
                    [order[y[order] == c][: args.size // classes] for c in range(classes)]
                )
            net = (common.make_lenet300 if args.dense or signals else kbr.models.convnet)(
                x.shape[1:], classes
            )
            transform = kbr.layers.handwriting()
            if signals:
                stddevs = {
                    kbr.layers.Translation: 0.04,
                    kbr.layers.Scaling: 0.15,
                    kbr.layers.Elastic: 0.02,
                }
                transform = kbr.layers.Compose(
                    [kind(stddev, rank=1) for kind, stddev in stddevs.items()]
                )
            common.train_classifier(
                METHODS[method](net, transform), x[order], y[order], steps=2000, seed=seed
            )
            errors.append(common.compute_error_percent(net, *test))
        task = f"{args.dataset} {x.shape[1:]} n={args.size}{' dense' if args.dense else ''}"
        print(f"{task}  {method}: {common.format_summary(errors)}", flush=True)


if __name__ == "__main__":
    main()
