"""Feeding `fit` a pseudo-labeled batch beside each labeled one."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._data.shuffling import shuffle_batches
from keras_bayesreg._data.streaming import BatchStream
from keras_bayesreg._model.input_specs import (
    build_for_inputs,
    get_fixed_batch_size,
    get_input_specs,
)
from keras_bayesreg._types import Config, Nest
from keras_bayesreg._utils.tensor_ops import flatten_non_none
from keras_bayesreg.models import unlabeled_data
from keras_bayesreg.models.config import UNLABELED
from keras_bayesreg.models.labeler import make_window_labeler
from keras_bayesreg.models.relabeling import RelabelingCallback
from keras_bayesreg.models.text import tokenize_inputs
from keras_bayesreg.models.unlabeled_data import read_windows


def split_inputs(x: Nest) -> tuple[Nest, dict[str, Nest] | None]:
    """Return a batch's labeled inputs, and its unlabeled part or None."""
    is_joint = isinstance(x, dict) and set(x) == {"labeled", "unlabeled"}
    return (x["labeled"], x["unlabeled"]) if is_joint else (x, None)


def prepare_fit(model: Any, arguments: Config, unlabeled: Any) -> tuple[Config, RelabelingCallback]:
    """Return the arguments for `keras.Model.fit`, with a `BatchStream` as `x`, and its callback."""
    unlabeled_source = unlabeled_data.open_unlabeled(unlabeled, arguments["x"])
    arguments = unlabeled_data.split_validation_data(arguments)
    names = "x", "y", "sample_weight", "class_weight"
    x, y, sample_weight, class_weight = (arguments.pop(name, None) for name in names)
    if sample_weight is not None and class_weight:
        raise ValueError("`sample_weight` and `class_weight` cannot both be given.")
    source = adapters.DataSource(x, y, sample_weight, class_weight)
    first_inputs, first_unlabeled = source.peek_chunk()[0], unlabeled_source.peek_chunk()[0]
    _validate_and_build(model, first_inputs, first_unlabeled)

    batch_size = arguments.pop("batch_size", None) or 32
    num_batches = math.ceil(arrays.count_examples(first_inputs) / batch_size)
    if adapters.is_dataset(x):
        batch_size = arrays.count_examples(first_inputs)
        num_batches = adapters.get_cardinality(x) or 0
    unlabeled_batch_size = get_fixed_batch_size(model) or UNLABELED.batch_ratio * batch_size
    steps = arguments.get("steps_per_epoch") or max(UNLABELED.min_steps_per_epoch, num_batches)
    seed = np.random.randint(2**30) if model.seed is None else model.seed
    rng = np.random.default_rng([seed, int(model.optimizer.iterations.numpy())])

    groups = next(read_windows(source.read_chunks, UNLABELED.max_labeled_examples, rng))
    if model.check_finite:
        arrays.validate_finite_batch(([group[0] for group in groups],))
    labeler = make_window_labeler(model, groups, unlabeled_batch_size)
    epochs, window_size = arguments.get("epochs", 1), UNLABELED.window_examples
    if not labeler.has_constant_features():  # A short run then needs several smaller windows.
        num_visits = epochs * steps * unlabeled_batch_size // UNLABELED.window_passes
        size = max(num_visits // UNLABELED.min_windows, UNLABELED.min_window_examples)
        window_size = min(window_size, size)
    is_array = not adapters.is_dataset(unlabeled)
    callback = RelabelingCallback(
        labeler,
        _read_unlabeled_windows(model, unlabeled_source, first_inputs, window_size, rng),
        num_unlabeled=arrays.count_examples(first_unlabeled) if is_array else None,
        batch_size=unlabeled_batch_size,
        steps_per_epoch=steps,
        epochs=epochs,
        rng=rng,
    )
    callback.start_run(arguments.get("initial_epoch", 0), model.steps_per_execution)

    def generate_batches(rng: np.random.Generator) -> Iterator[tuple]:
        limits = UNLABELED.labeled_buffer_bytes, UNLABELED.window_examples
        batches = shuffle_batches(source.read_chunks, batch_size, rng, *limits)
        for index, (inputs, targets, weights) in enumerate(batches):
            yield {"labeled": inputs, "unlabeled": callback.read_batch(index)}, targets, weights

    return {
        **arguments,
        "x": BatchStream(generate_batches, int(rng.integers(2**30))),
        "steps_per_epoch": steps,
        "validation_batch_size": arguments.get("validation_batch_size") or batch_size,
        "shuffle": False,
    }, callback


def _validate_and_build(model: Any, labeled: Nest, unlabeled: Nest) -> None:
    sample = unlabeled_data.sample_inputs(labeled)
    unlabeled_sample = tokenize_inputs(model.model, unlabeled_data.sample_inputs(unlabeled))
    specs = flatten_non_none(get_input_specs(model) if model.built else None)
    has_preprocessor = hasattr(model.model, "preprocess_samples")  # It may resize its inputs.
    has_open_sizes = has_preprocessor or any(None in spec.shape[1:] for spec in specs)
    unlabeled_data.validate_compatible_inputs(sample, unlabeled_sample, has_open_sizes)
    build_for_inputs(model, arrays.convert_to_tensors(sample))


def _read_unlabeled_windows(
    model: Any, source: adapters.DataSource, structure: Nest, size: int, rng: np.random.Generator
) -> Iterator[list[Nest]]:
    """Yield validated and tokenized windows, with inputs nested like `structure`."""

    def read_inputs() -> Iterator[Nest]:
        return (chunk[0] for chunk in source.read_chunks())

    for window in read_windows(read_inputs, size, rng):
        if model.check_finite:
            arrays.validate_finite_batch((window,), ("unlabeled",))
        leaves = (keras.tree.flatten(tokenize_inputs(model.model, group)) for group in window)
        yield [keras.tree.pack_sequence_as(structure, group) for group in leaves]
