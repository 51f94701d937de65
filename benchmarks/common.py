"""What the benchmarks share: data, networks, and timing side by side."""

import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_bayesreg as kbr

CROSSENTROPY = "sparse_categorical_crossentropy"
_pauses = []  # When the clock stopped, negated, and when it went on.


def load_arrays(name):
    """Return the training and test sets of a TFDS data set, each as (images, labels)."""
    data = kbr.datasets.load(name, batch_size=100_000)
    return [next(split.as_numpy_iterator()) for split in (data.train, data.test)]


def load_splits(name, validation):
    """Return what to train and measure on. With `validation`, the test set is never touched."""
    (x, y), test = load_arrays(name)
    return (
        [(x[:-10_000], y[:-10_000]), (x[-10_000:], y[-10_000:])] if validation else [(x, y), test]
    )


def make_lenet300(shape=(28, 28, 1), classes=10):
    """Return LeNet-300-100."""
    hidden = [layers.Dense(300, "relu"), layers.Dense(100, "relu")]
    return keras.Sequential(
        [keras.Input(shape), layers.Flatten(), *hidden, layers.Dense(classes, "softmax")]
    )


def train_classifier(model, x, y, steps, rate=1e-3, batch_size=64, seed=0):
    """Run Adam with cosine decay."""
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    model.compile(optimizer, CROSSENTROPY, metrics=["accuracy"], steps_per_execution=10)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed).repeat()
    batches = batches.batch(batch_size, drop_remainder=True)
    model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)
    return model


def compute_error_percent(model, x, y):
    """Return the error rate in percent."""
    return 100 * np.mean(model.predict(x, batch_size=500, verbose=0).argmax(1) != y)


def format_summary(values, digits=2):
    runs = ", ".join(f"{value:.{digits}f}" for value in values)
    return f"{np.mean(values):.{digits}f} ({runs})"


def read_clock():
    return time.perf_counter() - sum(_pauses)


def fit_without_idle_time(model, *args, callbacks=(), library=keras, **options):
    """Run `fit` quietly, with the clock stopped while TensorFlow discards an epoch's iterator.

    That often waits for tf.data's autotuner, whose sleeps double in length. It would round the time
    of an epoch up to 0.32 s, 0.64 s, 1.28 s and so on, whatever the model.
    """
    if keras.config.backend() != "tensorflow":
        return model.fit(*args, callbacks=list(callbacks), verbose=0, **options)

    def pause_clock(*_):
        _pauses.append(-time.perf_counter())

    def resume_clock(batch=0, logs=None):
        if batch == 0:
            _pauses.append(time.perf_counter())

    pausing = library.callbacks.LambdaCallback(
        on_epoch_begin=pause_clock, on_train_batch_begin=resume_clock, on_train_end=pause_clock
    )
    history = model.fit(*args, callbacks=[*callbacks, pausing], verbose=0, **options)
    resume_clock()
    return history


def measure_seconds(f):
    start = read_clock()
    f()
    return read_clock() - start


def measure_best_times(contenders, rounds=5, warm=True):
    """Return the best time of each function. They are interleaved, to share any noise."""
    times = [[measure_seconds(f) for f in contenders.values()] for _ in range(rounds + warm)]
    return dict(zip(contenders, np.min(times[warm:], axis=0).tolist(), strict=True))


def make_fit_fn(model, x, y, batch_size, loss=CROSSENTROPY, library=keras, **options):
    """Compile with default settings, and return a function that runs `fit` for one epoch."""
    model.compile("adam", loss, **options)
    return lambda: fit_without_idle_time(model, x, y, batch_size, library=library)


def print_times(title, seconds, per=1):
    """Print each time, and its ratio to the first."""
    first = next(iter(seconds.values()))
    print(title)
    for name, value in seconds.items():
        print(f"  {name:<44}{1000 * value / per:>10.2f} ms{value / first:>9.2f}×", flush=True)
