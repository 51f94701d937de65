"""Time every feature on each backend, on inputs that nothing was tuned to.

Each cell is the time as a multiple of some plain Keras work. In brackets is the extra wait for the
first call, if it is over two seconds. Work that a user does once is timed once, from a cold start,
and its whole time follows the multiple.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_bayesreg as kbr
from keras_bayesreg import layers as kl

BACKEND = keras.config.backend()
STEPS = 4  # The batches in one call of `fit`.
EPOCHS = 5  # Of `compress`.


def make_strided_network(shape, conv):
    stack = [conv(n, 3, strides=2, activation="relu") for n in (8, 16, 16)]
    return keras.Sequential(
        [keras.Input(shape), *stack, layers.Flatten(), layers.Dense(10, "softmax")]
    )


def make_transformer():
    x = keras.Input((64, 32))
    h = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x))
    h = h + layers.Dense(32)(layers.Dense(128, "gelu")(h))
    return keras.Model(x, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(h)))


# Each is a function that gives the network, the batch size and a transform.
CASES = {
    "convnet": lambda: (kbr.models.convnet(), 1280, kl.handwriting()),
    "signals": lambda: (
        make_strided_network((16_000, 2), layers.Conv1D),
        32,
        kl.Compose([kl.Translation(0.05, rank=1), kl.Elastic(0.02, rank=1)]),
    ),
    "volumes": lambda: (make_strided_network((64, 64, 64, 1), layers.Conv3D), 8, kl.Rotation(0.1)),
    "transformer": lambda: (make_transformer(), 64, kl.Noise(0.1)),
    "ResNet50": lambda: (
        keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=10),
        8,
        kl.handwriting(),
    ),
}


class Row(NamedTuple):
    feature: str
    against: str
    ours: Callable
    plain: Callable
    once: bool = False


def generate_training_rows(net, x, y, batch_size, transform):
    def make_fit_fn(model, **options):
        return common.make_fit_fn(model, x, y, batch_size, **options)

    def make_tangent_model(prior=None, **options):
        return kbr.TangentPropModel(kbr.with_prior(net, prior), transform, **options)

    def make_mixture():
        return kbr.regularizers.MixtureOfGaussiansPrior(num_examples=len(x))

    fit, gaussian = make_fit_fn(net), kbr.regularizers.GaussianPrior(num_examples=len(x))
    yield Row("Gaussian prior", "`fit`", make_fit_fn(kbr.with_prior(net, gaussian)), fit)
    yield Row("mixture prior", "`fit`", make_fit_fn(kbr.with_prior(net, make_mixture())), fit)
    yield Row("`TangentPropModel`", "`fit`", make_fit_fn(make_tangent_model()), fit)
    yield Row("the same, augmenting", "`fit`", make_fit_fn(make_tangent_model(augment=True)), fit)
    if BACKEND == "tensorflow":
        both = (
            make_fit_fn(m, jit_compile=True)
            for m in (make_tangent_model(make_mixture()), kbr.with_prior(net, None))
        )
        yield Row("tangents and mixture, XLA", "`fit`, XLA", *both)


def generate_function_rows(net, x, y, batch_size, transform):
    batch = keras.ops.convert_to_tensor(x[:batch_size])

    def make_batch_call(f):
        return lambda: keras.ops.convert_to_numpy(f(batch))

    def augment(x):
        return transform(x, training=True)

    def penalty(x):
        return kbr.tangent_penalty(net, x, transform)

    def passes():
        return [forward() for _ in range(STEPS)]

    forward = make_batch_call(net)
    yield Row("transform, eager", "a pass", make_batch_call(augment), forward)
    if BACKEND == "tensorflow":
        dataset = tf.data.Dataset.from_tensors(batch).repeat(STEPS).map(augment)
        yield Row("transform in `tf.data`", "a pass", lambda: list(dataset), passes)
        yield Row(
            "transform under XLA", "a pass", make_batch_call(compile_with_xla(augment)), forward
        )
    yield Row("exact `tangent_penalty`", "a pass", make_batch_call(penalty), forward)
    if BACKEND != "torch":
        yield Row(
            "the same under XLA",
            "a pass, XLA",
            make_batch_call(compile_with_xla(penalty)),
            make_batch_call(compile_with_xla(net)),
        )


def generate_evidence_rows(net, x, y, batch_size, transform):
    x, y = x[: min(batch_size, 256)], y[: min(batch_size, 256)]
    net.compile("adam", common.CROSSENTROPY)
    step, posteriors = functools.partial(net.train_on_batch, x, y), []
    yield Row("`Posterior`", "a step", lambda: posteriors.append(kbr.Posterior(net, x, y)), step)
    yield Row("its `predict`", "a step", lambda: posteriors[-1].predict(x), step)

    tuned = kbr.with_prior(net, kbr.regularizers.GaussianPrior(num_examples=len(x)))
    tuned.compile("adam", common.CROSSENTROPY)
    tuning = kbr.callbacks.EvidenceTuning(x, y, every=1)
    tuning.set_model(tuned)
    tuning.set_params({"epochs": 1})
    tuning.on_train_begin()
    epochs = itertools.count(1)
    yield Row(
        "an `EvidenceTuning` update", "a step", lambda: tuning.on_epoch_begin(next(epochs)), step
    )


def generate_file_rows(net, x, y, batch_size, transform):
    def compress():
        kbr.compress(net, x, y, ratio=10, epochs=EPOCHS, batch_size=batch_size, verbose=0)

    def retrain():
        copy = kbr.with_prior(net, None)
        copy.compile("adam", common.CROSSENTROPY)
        copy.fit(x, y, batch_size, EPOCHS, verbose=0)

    net.compile("adam", common.CROSSENTROPY)
    yield Row("`compress`", "a new `fit`", compress, retrain, once=True)
    with tempfile.TemporaryDirectory() as directory:
        yield Row(
            "`save_weights`",
            "Keras's",
            lambda: kbr.compression.save_weights(net, f"{directory}/net.kbr"),
            lambda: net.save_weights(f"{directory}/net.weights.h5"),
        )
        if BACKEND != "torch":
            wrapped = kbr.TangentPropModel(net, transform)
            yield Row(
                "`export`",
                "Keras's",
                lambda: wrapped.export(f"{directory}/ours", verbose=False),
                lambda: net.export(f"{directory}/plain", verbose=False),
                once=True,
            )


def generate_rows(name):
    net, batch_size, transform = CASES[name]()
    rng = np.random.default_rng(0)
    x = rng.random((STEPS * batch_size, *net.input_shape[1:]), "float32")
    y = rng.integers(10, size=len(x))
    for group in (
        generate_training_rows,
        generate_function_rows,
        generate_evidence_rows,
        generate_file_rows,
    ):
        yield from group(net, x, y, batch_size, transform)


def compile_with_xla(f):
    if BACKEND == "tensorflow":
        return tf.function(f, jit_compile=True)
    import jax

    return jax.jit(f)


def measure_cell(row, warm):
    def format_ratio(ours, plain):
        return np.format_float_positional(ours / plain, 2, fractional=False, trim="-")

    try:
        first = common.measure_seconds(row.ours)
    except ValueError as error:  # A stated limit.
        print(error, file=sys.stderr)
        return "refused"
    if row.once:
        whole = f"; {first:.0f} s" if first > 0.5 else ""
        return format_ratio(first, common.measure_seconds(row.plain)) + whole
    if row.plain not in warm:
        warm.add(row.plain)
        row.plain()
    contenders = {"ours": row.ours, "plain": row.plain}
    best = common.measure_best_times(contenders, rounds=1, warm=False)
    if sum(best.values()) < 1:  # Short times are the noisy ones.
        best = common.measure_best_times(contenders, rounds=3, warm=False)
    wait = first - best["ours"]
    return format_ratio(**best) + (f" ({wait:.0f} s)" if wait > 2 else "")


def print_table(names):
    rows = {}
    for name in names:
        warm = set()
        for row in generate_rows(name):
            cells = rows.setdefault((row.feature, row.against), [])
            cells.append(measure_cell(row, warm))
            print(name, row.feature, cells[-1], file=sys.stderr, flush=True)
    timing = "import keras, time; t = time.time(); import keras_bayesreg; print(time.time() - t)"
    imported = float(subprocess.check_output([sys.executable, "-c", timing]))
    print(f"Once Keras is loaded, the import takes {imported:.1f} s.\n")
    print("|", " | ".join([BACKEND, "Against", *names]), "|")
    print("|---" * (len(names) + 2) + "|")
    for labels, cells in rows.items():
        print("|", " | ".join([*labels, *cells]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax", "torch"])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    if args.backends == [BACKEND]:
        print_table(args.only)
    else:
        for backend in args.backends:
            command = [sys.executable, __file__, "--backends", backend, "--only", *args.only]
            subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}, check=True)
