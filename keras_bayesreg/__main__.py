"""Show the three jobs on real data: learn from few labels, give error bars, and shrink a model."""

import argparse
import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_bayesreg as kbr
from keras_bayesreg._data.shuffling import sample_balanced_indices, shuffle_batches
from keras_bayesreg._data.streaming import BatchStream
from keras_bayesreg._utils.validation import require_extra, validate_count

_NUM_TEST_IMAGES = 1000
_NUM_TRAINING_CARS = _NUM_VALIDATION_CARS = 100
_BATCH_SIZE = 32

type LabeledData = tuple[np.ndarray, np.ndarray]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _make_parser()
    args = parser.parse_args(argv)
    try:
        validate_count("--steps", args.steps)
        validate_count("--train-size", args.train_size)
        if validate_count("--seed", args.seed, minimum=0) >= 2**31:
            raise ValueError(f"`--seed` must be below 2**31. Received: --seed={args.seed}")
        with require_extra("demo"):
            import matplotlib  # noqa: F401  (Fail before training if it is missing.)
            from mlxtend.data import autompg_data
        output_directory = _choose_output_directory(args.output)
        labeled, unlabeled, test = _load_images(args.dataset, args.train_size, args.seed)
        output_directory.mkdir(parents=True, exist_ok=True)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    print(f"1. Few labels: {len(labeled[1]):,} labeled images, and {len(unlabeled):,} unlabeled.")
    error_rates, model = _train_classifiers(labeled, unlabeled, test, args.steps, args.seed)
    print("\n2. Error bars: a car's fuel economy, from its weight.")
    posterior, cars = _fit_posterior(autompg_data(), args.steps, args.seed)
    print("\n3. A small model, from the last network of part 1.")
    compressed_model, report = _compress_classifier(model, unlabeled, test, args.steps)

    _plot_results(error_rates, posterior, cars, report, output_directory / "comparison.png")
    model_path = output_directory / "saved_model"
    kbr.export(compressed_model, model_path, validation_data=test[0], verbose=False)
    print("   its SavedModel was loaded, and gives the same outputs on test images")
    print(f"\nFigure: {output_directory / 'comparison.png'}\nThe small model: {model_path}")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m keras_bayesreg",
        description=f"{__doc__} Writes a figure, and the small model as a SavedModel.",
    )
    add = parser.add_argument
    add("--output", type=Path, help="a new or empty directory (default: bayesreg_demo, numbered)")
    add("--dataset", metavar="NAME", help="a TFDS image set (default: 5,000 MNIST digits)")
    add("--train-size", type=int, default=100, help="labeled images (default: %(default)s)")
    add("--steps", type=int, default=600, help="steps for each method (default: %(default)s)")
    add("--seed", type=int, default=0, help="for data and weights (default: %(default)s)")
    return parser


def _train_classifiers(
    labeled: LabeledData, unlabeled: np.ndarray, test: LabeledData, num_steps: int, seed: int
) -> tuple[dict[str, float], keras.Model]:
    """Return the test error rate of each training method, and the model of the last one."""
    error_rates = {}
    for method in ("plain Keras", "with transforms", "with unlabeled data"):
        keras.utils.set_random_seed(seed)  # Every method starts from the same weights.
        model = kbr.models.convnet(unlabeled.shape[1:], int(test[1].max()) + 1)
        if method != "plain Keras":
            model = kbr.TangentPropModel(model, kbr.layers.handwriting(), augment=True)
        optimizer = _make_optimizer(3e-3, num_steps)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        options = {"steps_per_epoch": num_steps, "verbose": int(sys.stdout.isatty())}
        if method == "with unlabeled data":
            model.fit(*labeled, _BATCH_SIZE, unlabeled=unlabeled, **options)
        else:
            _fit_on_stream(model, labeled, _BATCH_SIZE, **options)
        error_rates[method] = float(np.mean(model.predict(test[0], 250, 0).argmax(1) != test[1]))
        print(f"   {method:<22}{error_rates[method]:>6.1%} test error", flush=True)
    return error_rates, model


def _fit_posterior(table: LabeledData, num_steps: int, seed: int) -> tuple[kbr.Posterior, Any]:
    """Return a calibrated posterior for the Auto MPG table, and its training data."""
    features, mpg = table
    order = np.random.default_rng(seed).permutation(len(mpg))
    columns = (((a - a.mean()) / a.std())[order, None] for a in (features[:, 3], mpg))
    boundaries = [_NUM_TRAINING_CARS, _NUM_TRAINING_CARS + _NUM_VALIDATION_CARS]
    train, validation, test = zip(*(np.split(c, boundaries) for c in columns), strict=True)

    layers = [keras.Input((1,)), keras.layers.Dense(20, "tanh"), keras.layers.Dense(2)]
    prior = kbr.regularizers.GaussianPrior(num_examples=_NUM_TRAINING_CARS)
    model = kbr.with_prior(keras.Sequential(layers), prior)
    model.compile(_make_optimizer(0.02, num_steps), kbr.losses.HeteroscedasticLikelihood())
    callbacks = [kbr.callbacks.EvidenceTuning(*train, every=1)]
    options = {"steps_per_epoch": math.ceil(num_steps / 6), "epochs": 6, "verbose": 0}
    _fit_on_stream(model, train, _NUM_TRAINING_CARS, callbacks=callbacks, **options)

    posterior = kbr.Posterior(model, *train, validation_data=validation)
    lower, upper = posterior.predict_interval(test[0], confidence_level=0.95)
    coverage = np.mean((lower <= test[1]) & (test[1] <= upper))
    print(f"   {coverage:.1%} of {len(test[1])} test cars lie inside their 95% conformal interval")
    return posterior, train


def _compress_classifier(
    model: keras.Model, images: np.ndarray, test: LabeledData, num_steps: int
) -> tuple[keras.Model, kbr.compression.Report]:
    num_examples = 2 * num_steps * _BATCH_SIZE
    compressed_model, report = kbr.compress(
        model,
        images[:num_examples],
        speedup=8,
        epochs=math.ceil(num_examples / len(images)),
        batch_size=_BATCH_SIZE,
        validation_data=test,
        verbose=int(sys.stdout.isatty()),
    )
    num_weights = kbr.compression.slim(compressed_model).count_params()
    error_rate = 1 - report.after["accuracy"]
    print(f"   {report.speedup:.1f} times fewer multiply-adds")
    print(f"   {num_weights:,} of {report.parameters:,} weights, at {error_rate:.1%} test error")
    return compressed_model, report


def _make_optimizer(learning_rate: float, num_steps: int) -> keras.optimizers.Optimizer:
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, num_steps))


def _fit_on_stream(model: keras.Model, data: Any, batch_size: int, **options: Any) -> None:
    stream = BatchStream(lambda rng: shuffle_batches(lambda: [data], batch_size, rng, 1), 0)
    with stream.open_dataset() as batches:
        model.fit(batches, shuffle=False, **options)


def _choose_output_directory(requested: Path | None) -> Path:
    """Return `requested` if it is new or empty, or else the first unused default name."""
    if requested is None:
        names = (f"bayesreg_demo_{n}" if n > 1 else "bayesreg_demo" for n in itertools.count(1))
        return next(Path(name) for name in names if not Path(name).exists())
    if requested.exists() and (not requested.is_dir() or any(requested.iterdir())):
        raise FileExistsError(
            f"`--output` must be a new or empty directory. Received: --output={requested}"
        )
    return requested


def _load_images(
    dataset_name: str | None, num_labels: int, seed: int
) -> tuple[LabeledData, np.ndarray, LabeledData]:
    """Return the labeled images, all training images without labels, and the test set."""
    if dataset_name is not None:
        data = kbr.datasets.load(dataset_name, batch_size=1000, seed=seed)
        splits = (
            zip(*s.take(20).as_numpy_iterator(), strict=True) for s in (data.train, data.test)
        )
        (images, labels), test = ((np.concatenate(x), np.concatenate(y)) for x, y in splits)
    else:
        from mlxtend.data import mnist_data

        pixels, labels = mnist_data()
        images = (pixels / 255).reshape(-1, 28, 28, 1).astype("float32")
        order = sample_balanced_indices(labels, len(labels), seed)
        test, (images, labels) = (
            (images[i], labels[i]) for i in np.split(order, [_NUM_TEST_IMAGES])
        )
    if num_labels > len(labels):
        raise ValueError(
            f"`--train-size` must be at most {len(labels):,}. Received: --train-size={num_labels}"
        )
    indices = sample_balanced_indices(labels, num_labels, seed)
    return (images[indices], labels[indices]), images, test


def _plot_results(
    error_rates: dict[str, float],
    posterior: kbr.Posterior,
    cars: LabeledData,
    report: kbr.compression.Report,
    path: Path,
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    percentages = [100 * rate for rate in error_rates.values()]
    bars = left.barh(list(error_rates), percentages, color=["0.7", "C0", "C0"])
    left.bar_label(bars, fmt="%.1f", padding=3)
    left.set(title="Learn from few labels", xlabel="test error, %")

    kbr.plot.error_bars(posterior, np.linspace(-2.5, 3.5, 200), cars, ax=middle)
    middle.set(
        title="Give error bars", xlabel="a car's weight, standardized", ylabel="fuel economy"
    )

    before, after = report.multiply_adds or (0, 0)
    labels = [f"{1 - metrics['accuracy']:.1%} error" for metrics in (report.before, report.after)]
    bars = right.barh(["original", "compressed"], [before / 1e6, after / 1e6], color=["0.7", "C0"])
    right.bar_label(bars, labels, padding=3)
    right.set(title="Shrink the model", xlabel="millions of multiply-adds")
    for ax in (left, right):
        ax.invert_yaxis()
        ax.margins(x=0.3)
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
