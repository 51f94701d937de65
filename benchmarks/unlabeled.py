"""Training with unlabeled examples: its gains, its harm and its cost. Errors are in percent.

The unlabeled examples are the training set without its labels. `--data` is a directory of .npz
files with the keys x_train, y_train, x_test and y_test:

    embeddings/banking77_minilm.npz  Banking77 through all-MiniLM-L6-v2, mean-pooled
    embeddings/eurosat_resnet18.npz  7,000 + 2,000 EuroSAT images through timm/resnet18.a1_in1k
    ucr/ItalyPowerDemand.npz         from the UCR archive
    mnist.npz, fashion_mnist.npz     pixels of 0-255
    eurosat.npz, cifar10.npz         JPEG files end to end, as jpeg_train and ends_train for x_train
    uci/concrete.npz                 keys x and y

The `embed` section writes `--dinov2`, the embeddings of CIFAR-10.
"""

import argparse
import io
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from sklearn.semi_supervised import LabelSpreading

import keras_bayesreg as kbr

LOSS = keras.losses.SparseCategoricalCrossentropy()
EMBEDDINGS = {"banking77": "banking77_minilm", "eurosat": "eurosat_resnet18", "cifar10": None}
ROWS = [*EMBEDDINGS, "digits", "breast_cancer", "italy_power", "concrete"]
SCENARIOS = ["balanced", "unlabeled_10_to_1", "both_10_to_1", "one_vs_rest", "20_labels"]


def load_npz(path):
    """Return `(x, y)` for training and for testing."""
    file, splits = np.load(path), []
    for split in ("train", "test"):
        if f"x_{split}" in file:
            x = file[f"x_{split}"].astype("float32")
        else:
            jpegs = np.split(file[f"jpeg_{split}"], file[f"ends_{split}"][:-1])
            x = np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs])
        splits.append((x, file[f"y_{split}"].astype("int32")))
    return splits


def load_row(name, args):
    if name in EMBEDDINGS:
        file_name = EMBEDDINGS[name]
        return load_npz(args.data / f"embeddings/{file_name}.npz" if file_name else args.dinov2)
    if name == "italy_power":  # Its own training split has only 67 series.
        x, y = map(
            np.concatenate, zip(*load_npz(args.data / "ucr/ItalyPowerDemand.npz"), strict=True)
        )
        x, y = x[..., 0], np.unique(y, return_inverse=True)[1]
    elif name == "concrete":  # Terciles of a continuous target: classes with no gaps between them.
        file = np.load(args.data / "uci/concrete.npz")
        x, y = file["x"], np.digitize(file["y"].ravel(), np.quantile(file["y"], [1 / 3, 2 / 3]))
    else:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    if name != "italy_power":
        x = x / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)
    splits = np.split(np.random.default_rng(0).permutation(len(y)), [int(0.7 * len(y))])
    return [(x[rows].astype("float32"), y[rows].astype("int32")) for rows in splits]


def sample_labels(y, counts, rng):
    counts = np.broadcast_to(counts, y.max() + 1)
    members = (np.flatnonzero(y == label) for label in range(len(counts)))
    return np.concatenate([rng.permutation(m)[:n] for m, n in zip(members, counts, strict=True)])


def make_scenario(scenario, train, test, rng):
    """Return the labeled pair, the unlabeled inputs, and the test data with example weights."""
    (x, y), (x_test, y_test) = train, test
    num_classes = y.max() + 1
    counts, keep_rates = 2 if num_classes > 3 else 5, np.ones(num_classes)
    if scenario == "one_vs_rest":
        positive = rng.integers(num_classes)
        y, y_test = ((labels == positive).astype("int32") for labels in (y, y_test))
        counts = [counts * (num_classes - 1), counts]
    elif scenario == "20_labels":
        counts = 20
    elif scenario != "balanced":
        keep_rates[rng.permutation(num_classes)[: num_classes // 2]] = 0.1
        counts = (20 * keep_rates).astype(int) if scenario == "both_10_to_1" else counts
    labeled = sample_labels(y, counts, rng)
    is_unlabeled = rng.random(len(y)) < keep_rates[y]
    is_unlabeled[labeled] = False
    return (x[labeled], y[labeled]), x[is_unlabeled], (x_test, y_test, keep_rates[y_test])


def compute_metrics(p, y, weights=None):
    """Return the error, the mean recall over classes, and the negative log likelihood."""
    is_right = p.argmax(axis=1) == y
    recall = np.mean([is_right[y == label].mean() for label in np.unique(y)])
    nll = np.average(-np.log(p[np.arange(len(y)), y] + 1e-7), weights=weights)
    return 100 - 100 * np.average(is_right, weights=weights), 100 * recall, nll


def compile_model(model, learning_rate, steps, loss=LOSS, **options):
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    model.compile(keras.optimizers.Adam(schedule), loss, **options)
    return model


def fit_labels_only(model, x, y, steps, batch_size=32):
    rows = np.random.default_rng(0).integers(len(y), size=steps * batch_size)
    model.fit(x[rows], y[rows], batch_size, shuffle=False, verbose=0)


def fit_baselines(labeled, unlabeled, x_test):
    """Yield the probabilities of a logistic probe and of `LabelSpreading`, on unit vectors."""
    (x, y), mean = labeled, unlabeled.mean(axis=0)
    x, unlabeled, x_test = (normalize(array - mean) for array in (x, unlabeled, x_test))
    yield "probe", LogisticRegression(alpha=1 / 30, max_iter=500).fit(x, y).predict_proba(x_test)
    spreading = LabelSpreading("knn", n_neighbors=10, alpha=0.9, max_iter=200)
    spreading.fit(
        np.concatenate([x, unlabeled]), np.pad(y, (0, len(unlabeled)), constant_values=-1)
    )
    yield "LabelSpreading", np.nan_to_num(spreading.predict_proba(x_test))


def run_tables(args):
    """Train a softmax layer on embeddings, and one hidden layer on the rest."""
    steps = args.steps or 1000
    for row in args.rows:
        data, models = load_row(row, args), {}
        for scenario in args.scenarios:
            results = {}
            for seed in args.seeds:
                labeled, unlabeled, (x_test, *test) = make_scenario(
                    scenario, *data, np.random.default_rng(seed)
                )
                keras.utils.set_random_seed(seed)
                num_classes = int(labeled[1].max()) + 1
                hidden = [] if row in EMBEDDINGS else [layers.Dense(64, "relu")]
                net = keras.Sequential(
                    [keras.Input(x_test.shape[1:]), *hidden, layers.Dense(num_classes, "softmax")]
                )
                weights = net.get_weights()
                if num_classes not in models:  # Reusing them saves the compilation.
                    pair = net, kbr.TangentPropModel(keras.models.clone_model(net))
                    rate = 3e-3 if hidden else 2e-2
                    models[num_classes] = [
                        compile_model(m, rate, steps, steps_per_execution=20) for m in pair
                    ]
                plain, model = models[num_classes]
                for network, trainer in ((plain, plain), (model.model, model)):
                    network.set_weights(weights)
                    for variable in trainer.optimizer.variables:
                        variable.assign(np.zeros(variable.shape))
                fit_labels_only(plain, *labeled, steps)
                model.fit(*labeled, steps_per_epoch=steps, verbose=0, unlabeled=unlabeled)
                predictions = {
                    "labels only": keras.ops.convert_to_numpy(plain(x_test)),
                    "unlabeled": keras.ops.convert_to_numpy(model(x_test)),
                }
                if scenario == "balanced":
                    predictions.update(fit_baselines(labeled, unlabeled, x_test))
                for method, p in predictions.items():
                    results.setdefault(method, []).append(compute_metrics(p, *test))
            means = {method: np.mean(values, axis=0) for method, values in results.items()}
            (error, recall, nll), before = means["unlabeled"], means["labels only"]
            is_harmed = error > before[0] + 0.5 or recall < before[1] - 2 or nll > 1.1 * before[2]
            cells = (f"{method} {e:.1f} / {r:.1f} / {n:.2f}" for method, (e, r, n) in means.items())
            print(row, scenario, *cells, "HARM" * int(is_harmed), sep=" | ", flush=True)


def compare_methods(args, name, make_network, transform, data, labels_per_class, steps, rate):
    (x, y), (x_test, y_test) = data
    steps, results = args.steps or steps, {}
    for seed in args.seeds:
        rows = sample_labels(y, labels_per_class, np.random.default_rng(seed))
        for method in args.methods:
            keras.utils.set_random_seed(seed)
            model, start = (
                kbr.TangentPropModel(make_network(), transform(x[rows], y[rows]), augment=True),
                time.perf_counter(),
            )
            compile_model(model, rate, steps)
            if method == "labels":
                fit_labels_only(model, x[rows], y[rows], steps, args.batch_size)
            else:
                model.fit(
                    x[rows], y[rows], args.batch_size, steps_per_epoch=steps, verbose=0, unlabeled=x
                )
            seconds = time.perf_counter() - start
            error, _, nll = compute_metrics(model.predict(x_test, 250, verbose=0), y_test)
            print(
                f"{name}, {method}, draw {seed}: {error:.2f}, NLL {nll:.2f}, {seconds:.0f} s",
                flush=True,
            )
            results.setdefault(method, []).append(error)
    print(name, {method: round(np.mean(errors), 2).item() for method, errors in results.items()})


def load_gray_images(path):
    return [(x[..., None] / 255, y) for x, y in load_npz(path)]


def run_mnist(args):
    data = load_gray_images(args.data / "mnist.npz")
    compare_methods(
        args,
        "MNIST",
        kbr.models.convnet,
        lambda x, y: kbr.layers.handwriting(),
        data,
        10,
        5000,
        2e-3,
    )


def run_fashion(args):
    def tune_transform(x, y):
        return kbr.tune_transform(kbr.layers.handwriting(), x, y, verbose=0)

    data = load_gray_images(args.data / "fashion_mnist.npz")
    compare_methods(args, "Fashion-MNIST", kbr.models.convnet, tune_transform, data, 25, 3000, 2e-3)


def make_resnet(args):
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(args.resnet)
    stack = layers.Rescaling(1 / 57.6, -1.99), backbone, layers.GlobalAveragePooling2D()
    return keras.Sequential([keras.Input((64, 64, 3)), *stack, layers.Dense(10, "softmax")])


def run_fine_tuning(args):
    data = load_npz(args.data / "eurosat.npz")
    compare_methods(
        args,
        "EuroSAT",
        lambda: make_resnet(args),
        lambda x, y: kbr.layers.photos(),
        data,
        5,
        2000,
        1e-3,
    )


def run_embed(args):
    """Embed 5,000 + 1,000 images of CIFAR-10: the class token of DINOv2 at 112×112."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(
        "hf://facebook/dinov2-small", image_shape=(112, 112, 3)
    )
    images = keras.Input((32, 32, 3))
    pixels = layers.Normalization(mean=[123.7, 116.3, 103.5], variance=[3410, 3263, 3292])(
        layers.Resizing(112, 112, "bicubic")(images)
    )
    encoder, result = keras.Model(images, backbone({"images": pixels})[:, 0]), {}
    for split, size, (x, y) in zip(
        ("train", "test"), (5000, 1000), load_npz(args.data / "cifar10.npz"), strict=True
    ):
        result |= {f"x_{split}": encoder.predict(x[:size], 25, verbose=0), f"y_{split}": y[:size]}
    np.savez(args.dinov2, **result)


def run_regression(args):
    """Predict a digit's total intensity and its width, which translation preserves."""
    (x, _), (x_test, _) = load_gray_images(args.data / "mnist.npz")

    def compute_targets(images):
        columns = images[..., 0].sum(axis=1)
        p, positions = columns / columns.sum(axis=1, keepdims=True), np.arange(28)
        stddevs = np.sqrt(p @ positions**2 - (p @ positions) ** 2)
        return np.stack([columns.sum(axis=1) / 30, stddevs], axis=1)

    steps = args.steps or 1000
    for method in args.methods:
        errors = []
        for seed in args.seeds:
            keras.utils.set_random_seed(seed)
            labeled = x[np.random.default_rng(seed).choice(len(x), 100, replace=False)]
            hidden = [layers.Conv2D(filters, 5, 2, activation="relu") for filters in (8, 16)]
            head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(2)]
            net = keras.Sequential([keras.Input((28, 28, 1)), *hidden, *head])
            model = kbr.TangentPropModel(
                net, kbr.layers.Translation(0.045), targets="fixed", augment=True
            )
            compile_model(model, 2e-3, steps, "mse")
            if method == "labels":
                fit_labels_only(model, labeled, compute_targets(labeled), steps)
            else:
                model.fit(
                    labeled, compute_targets(labeled), steps_per_epoch=steps, verbose=0, unlabeled=x
                )
            errors.append(
                np.sqrt(np.mean((net.predict(x_test, 500, 0) - compute_targets(x_test)) ** 2))
            )
        print(f"RMSE from 100 labels, {method}: {np.mean(errors):.3f}", flush=True)


def time_steps(model, steps, skipped_steps, **arguments):
    """Return the mean seconds of a step, relabeling included, after the first `skipped_steps`."""
    times = []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    model.compile("adam", LOSS)
    model.fit(
        **arguments,
        steps_per_epoch=skipped_steps,
        epochs=1 + steps // skipped_steps,
        callbacks=[callback],
        verbose=0,
    )
    return (times[-1] - times[0]) / steps


def compare_step_times(name, make_network, transform, x, y, batch_size, plain_steps, steps):
    rows = np.arange(2 * plain_steps * 4 * batch_size) % len(x)
    plain = time_steps(
        make_network(), plain_steps, plain_steps, x=x[rows], y=y[rows], batch_size=4 * batch_size
    )
    model = kbr.TangentPropModel(make_network(), transform)
    ours = time_steps(
        model, steps, steps // 4, x=x[:100], y=y[:100], batch_size=batch_size, unlabeled=x
    )
    print(
        f"{name}: plain step {1e3 * plain:.1f} ms, with unlabeled {1e3 * ours:.1f} ms, {ours / plain:.2f}×"
    )


def run_speed(args):
    """Time one window's steps and its labeling, against plain steps on as many examples."""
    x, y = load_gray_images(args.data / "mnist.npz")[0]
    compare_step_times("convnet", kbr.models.convnet, kbr.layers.handwriting(), x, y, 32, 100, 384)


def run_frozen_speed(args):
    def make_frozen_resnet():
        net = make_resnet(args)
        net.layers[1].trainable = False
        return net

    x, y = (array[:1000] for array in load_npz(args.data / "eurosat.npz")[0])
    compare_step_times("frozen ResNet-18", make_frozen_resnet, kbr.layers.photos(), x, y, 8, 20, 80)


def run_scaling(args):
    """Time one pass over ever more embeddings, compilation included."""
    x, y = load_row("banking77", args)[0]
    rows, rng = sample_labels(y, 2, np.random.default_rng(0)), np.random.default_rng(0)
    for size in (10**4, 10**5, 10**6):
        unlabeled = np.resize(x, (size, x.shape[1]))
        unlabeled[:, 0] += rng.normal(0, 0.01, size)  # Exact copies would be merged.
        net = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(77, "softmax")])
        steps, start = max(1000, size // 96), time.perf_counter()
        model = compile_model(kbr.TangentPropModel(net), 2e-2, steps)
        model.fit(x[rows], y[rows], steps_per_epoch=steps, verbose=0, unlabeled=unlabeled)
        print(
            f"{size:,} embeddings, {steps:,} steps: {time.perf_counter() - start:.1f} s", flush=True
        )


SECTIONS = {
    name.removeprefix("run_"): fn for name, fn in globals().items() if name.startswith("run_")
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--dinov2", type=Path, default="cifar10_dinov2.npz")
    parser.add_argument("--resnet", default="hf://timm/resnet18.a1_in1k", help="a KerasHub preset")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument(
        "--methods", nargs="+", choices=["labels", "unlabeled"], default=["labels", "unlabeled"]
    )
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=range(5), help="draws of the labels"
    )
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    for section in arguments.sections:
        SECTIONS[section](arguments)
