"""Tuned transforms against presets and plain training, and map and point targets.

Errors are in percent. The data directory of `ucr` holds one .npz for each set of the UCR archive (Dau
et al., 2018), with the keys x_train, y_train, x_test and y_test.
"""

import argparse
from pathlib import Path

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import ndimage

import keras_bayesreg as kbr
from keras_bayesreg._data.shuffling import sample_balanced_indices


def train_model(
    net, transform, x, y, steps, loss=common.CROSSENTROPY, batch_size=64, rate=1e-3, **options
):
    model = (
        net
        if transform is None
        else kbr.TangentPropModel(net, transform, **{"augment": True, **options})
    )
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)),
        loss,
        steps_per_execution=50,
    )
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat()
    model.fit(
        batches.batch(batch_size, drop_remainder=True),
        steps_per_epoch=steps,
        shuffle=False,
        verbose=0,
    )
    return net


def compare_methods(title, args, run_seed, digits=2):
    """Print each method's mean over the seeds. `run_seed(seed)` yields its name and its result."""
    runs = [dict(run_seed(seed)) for seed in range(args.seeds)]
    print(
        f"{title}:",
        "; ".join(
            f"{name} {common.format_summary([r[name] for r in runs], digits)}" for name in runs[0]
        ),
        flush=True,
    )
    return {name: np.mean([r[name] for r in runs]) for name in runs[0]}


def benchmark_rotated(args):
    (x, y), _ = common.load_splits("mnist", args.validation)

    def run_seed(seed):
        rows, rng = sample_balanced_indices(y, 300, seed), np.random.default_rng(seed)
        images = np.stack(
            [
                ndimage.rotate(image, rng.uniform(-90, 90), reshape=False, order=1)
                for image in x[rows]
            ]
        )
        yield (
            "rotation",
            kbr.tune_transform(
                kbr.layers.handwriting(), images, y[rows], seed=seed, verbose=0
            ).stddevs[2],
        )

    compare_methods("Digits rotated by up to 90°, whose σ is 0.91", args, run_seed)


def benchmark_images(args, name, size, baseline_name, make_baseline):
    (x, y), test = common.load_splits(name, args.validation)

    def run_seed(seed):
        rows = sample_balanced_indices(y, size, seed)
        tuned = kbr.tune_transform(kbr.layers.handwriting(), x[rows], y[rows], seed=seed, verbose=0)
        print("  stddevs", tuned.stddevs.round(3), flush=True)
        for method, transform in ((baseline_name, make_baseline()), ("tuned", tuned)):
            keras.utils.set_random_seed(seed)
            yield (
                method,
                common.compute_error_percent(
                    train_model(kbr.models.convnet(), transform, x[rows], y[rows], 2000), *test
                ),
            )

    compare_methods(f"{name}, {size} labels", args, run_seed)


def benchmark_digits(args):
    benchmark_images(args, "mnist", 300, "handwriting()", kbr.layers.handwriting)


def benchmark_fashion(args):
    benchmark_images(args, "fashion_mnist", 1000, "plain", lambda: None)


def make_small_network(length, classes):
    blocks = [
        layer
        for units in (16, 32)
        for layer in (
            layers.Conv1D(units, 7, padding="same", activation="relu"),
            layers.MaxPooling1D(),
        )
    ]
    return keras.Sequential(
        [
            keras.Input((length, 1)),
            *blocks,
            layers.Flatten(),
            layers.Dense(64, "relu"),
            layers.Dense(classes, "softmax"),
        ]
    )


def make_normalized_network(length, classes):
    """Return four strided, batch-normalized convolutions, then global pooling."""
    h = x = keras.Input((length, 1))
    for units in (32, 48, 64, 64):
        h = layers.Conv1D(units, 9, 1 + (h.shape[1] > 40), "same", use_bias=False)(h)
        h = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(h))
    h = layers.Concatenate()([layers.GlobalAveragePooling1D()(h), layers.GlobalMaxPooling1D()(h)])
    return keras.Model(x, layers.Dense(classes, "softmax")(h))


def benchmark_ucr(args):
    means = []
    for path in sorted(args.data_directory.glob("*.npz")):
        data = np.load(path)
        x, x_test = (
            data[f"x_{part}"].reshape(len(data[f"x_{part}"]), -1, 1).astype("float32")
            for part in ("train", "test")
        )
        classes, y = np.unique(data["y_train"], return_inverse=True)
        test = x_test, np.searchsorted(classes, data["y_test"])

        def run_seed(seed, x=x, y=y, test=test, classes=classes):
            tuned = kbr.tune_transform(kbr.layers.time_series(), x, y, seed=seed, verbose=0)
            print("  stddevs", tuned.stddevs[[0, 1, 2, -1]].round(3), flush=True)
            for method, make, transform in (
                ("plain", make_small_network, None),
                ("tuned", make_small_network, tuned),
                ("tuned, stronger network", make_normalized_network, tuned),
            ):
                keras.utils.set_random_seed(seed)
                net = make(x.shape[1], len(classes))
                train_model(net, transform, x, y, 1000, batch_size=32, rate=3e-3)
                yield method, common.compute_error_percent(net, *test)

        means.append(compare_methods(path.stem, args, run_seed))
    print("Mean:", {name: round(float(np.mean([m[name] for m in means])), 2) for name in means[0]})


def make_scenes(images, labels, count, seed):
    """Paste a garment and a shoe, rotated, into 40 × 40. Return that, its mask, and their centers."""
    rng, canvas = np.random.default_rng(seed), np.zeros((count, 2, 40, 40), "float32")
    for layer, kinds in zip(canvas.swapaxes(0, 1), ([0, 1, 2, 3, 4, 6], [5, 7, 9]), strict=True):
        for scene, image in zip(
            layer, images[rng.choice(np.flatnonzero(np.isin(labels, kinds)), count)], strict=True
        ):
            top, left = rng.integers(0, 21, 2)
            scene[top : top + 20, left : left + 20] = ndimage.rotate(
                ndimage.zoom(image[..., 0], 5 / 7, order=1),
                rng.normal(0, 15),
                reshape=False,
                order=1,
            )
    is_covered = canvas > 0.1
    masks = np.where(is_covered[:, 1], 2, is_covered[:, 0])
    centers = [[ndimage.center_of_mass(cover)[::-1] for cover in pair] for pair in is_covered]
    return (
        np.where(is_covered[:, 1], canvas[:, 1], canvas[:, 0])[..., None],
        masks,
        np.array(centers, "float32"),
    )


def make_u_net():
    x = keras.Input((40, 40, 1))
    skip = layers.Conv2D(8, 3, padding="same", activation="relu")(x)
    h = skip
    for units, stride in ((16, 2), (32, 2), (32, 1), (16, 1)):
        h = layers.Conv2D(units, 3, stride, "same", activation="relu")(h)
    h = layers.Conv2DTranspose(8, 4, 4, activation="relu")(h)
    return keras.Model(
        x,
        layers.Conv2D(3, 3, padding="same", activation="softmax")(layers.Concatenate()([h, skip])),
    )


def make_locator():
    blocks = [layers.Conv2D(units, 5, 2, "same", activation="relu") for units in (8, 16, 32)]
    head = [
        layers.Flatten(),
        layers.Dense(64, "relu"),
        layers.Dense(4),
        layers.Rescaling(10.0, 20.0),
        layers.Reshape((2, 2)),
    ]
    return keras.Sequential([keras.Input((40, 40, 1)), *blocks, *head])


def benchmark_targets(args):
    train, test = common.load_splits("fashion_mnist", args.validation)
    test_images, masks, centers = make_scenes(*test, 500, seed=99)

    def run_seed(seed):
        x, y, points = make_scenes(*train, 20, seed)
        for method, make in (("plain", lambda: None), ("photos()", kbr.layers.photos)):
            keras.utils.set_random_seed(seed)
            net = train_model(make_u_net(), make(), x, y, 1000, batch_size=16, rate=3e-3)
            yield (
                f"wrong pixels, {method}",
                100 * np.mean(net.predict(test_images, 100, 0).argmax(-1) != masks),
            )
            net = train_model(
                make_locator(), make(), x, points, 1000, "mse", 16, 3e-3, targets="points"
            )
            yield (
                f"distance in pixels, {method}",
                np.linalg.norm(net.predict(test_images, 100, 0) - centers, axis=-1).mean(),
            )

    compare_methods("20 scenes", args, run_seed)


def benchmark_speed(args):
    (x, y), _ = common.load_splits("mnist", False)
    rng = np.random.default_rng(0)
    large = tf.image.resize(np.repeat(x[:300], 3, -1), (224, 224)).numpy()

    def make_tuning_fn(x, transform=kbr.layers.handwriting):
        return lambda: kbr.tune_transform(transform(), x, y[: len(x)], verbose=0)

    steps = common.make_fit_fn(kbr.models.convnet(), x[:32_000], y[:32_000], 64)
    print(f"2,000 plain steps of 64: {4 * common.measure_best_times({0: steps}, 1)[0]:.1f} s")
    common.print_times(
        "Tuning",
        common.measure_best_times(
            {
                "300 digits": make_tuning_fn(x[:300]),
                "60,000 digits": make_tuning_fn(x),
                "224×224×3": make_tuning_fn(large),
            },
            1,
            warm=False,
        ),
    )

    scene, mask = rng.random((640, 40, 40, 1), "float32"), rng.integers(3, size=(640, 40, 40))
    models = {
        "plain": make_u_net(),
        "transformed masks": kbr.TangentPropModel(make_u_net(), kbr.layers.photos(), augment=True),
    }
    common.print_times(
        "A U-Net's step of 32",
        common.measure_best_times(
            {k: common.make_fit_fn(m, scene, mask, 32) for k, m in models.items()}, 3
        ),
        per=20,
    )

    transform = kbr.layers.Compose(
        [
            kind(0.1)
            for kind in (
                kbr.layers.Rotation,
                kbr.layers.Translation,
                kbr.layers.Scaling,
                kbr.layers.Shear,
            )
        ]
    )
    keras_layers = [
        layers.RandomRotation(0.03),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomZoom(0.1),
        layers.RandomShear(0.1, 0.1),
    ]

    def apply_keras_layers(data):
        for layer in keras_layers:
            data = layer(dict(data) if isinstance(data, dict) else data, training=True)
        return data

    image = tf.constant(rng.random((48, 96, 160, 3), "float32"))
    for title, data in (
        ("48×96×160×3", image),
        ("with its mask", {"images": image, "segmentation_masks": tf.round(image[..., :1])}),
    ):
        transform = type(transform).from_config(transform.get_config())
        graphs = {
            "ours": tf.function(lambda d, transform=transform: transform(d, training=True)),
            "Keras's four layers": tf.function(apply_keras_layers),
        }
        common.print_times(
            title,
            common.measure_best_times(
                {k: lambda f=f, data=data: f(data) for k, f in graphs.items()}
            ),
        )


SECTIONS = {
    fn.__name__.removeprefix("benchmark_"): fn
    for fn in (
        benchmark_rotated,
        benchmark_digits,
        benchmark_fashion,
        benchmark_ucr,
        benchmark_targets,
        benchmark_speed,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--data-directory", type=Path, help="holds the UCR sets")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--validation", action="store_true", help="measure on held-out training images"
    )
    arguments = parser.parse_args()
    for section in arguments.sections:
        SECTIONS[section](arguments)
