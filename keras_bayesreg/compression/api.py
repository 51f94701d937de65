"""`compress`: one call that makes a trained model small or fast."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._model import cloning, gradient_checks
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.tensor_ops import map_non_none
from keras_bayesreg._utils.validation import (
    validate_count,
    validate_finite,
    validate_non_negative,
    validate_positive,
)
from keras_bayesreg.compression import ratio_search
from keras_bayesreg.compression.builtin_losses import replace_gaussian_losses
from keras_bayesreg.compression.distillation.checkpoints import CheckpointStore
from keras_bayesreg.compression.distillation.config import CONFIG
from keras_bayesreg.compression.distillation.data import DistillationData
from keras_bayesreg.compression.distillation.distiller import Distiller
from keras_bayesreg.compression.distillation.progress import RunProgress, validate_callbacks
from keras_bayesreg.compression.distillation.teacher import Teacher, strip_preprocessor
from keras_bayesreg.compression.pruning.graph import is_functional
from keras_bayesreg.compression.pruning.pruner import prune_units, validate_speedup
from keras_bayesreg.compression.pruning.slicing import merge_lora_weights
from keras_bayesreg.compression.pruning.units import UnitGraph
from keras_bayesreg.compression.quantization.weight_sharing import share_weights, validate_ratio
from keras_bayesreg.compression.report import Report, measure_layers
from keras_bayesreg.compression.serialization.weights_file import serialize_weights
from keras_bayesreg.losses.compile_config import CompiledLossConfig, clone_compile_arguments

type Weights = list[np.ndarray]


class RatioNotReached(ValueError):
    """`compress` could not meet all of its budgets.

    Attributes:
        model: The closest model that it reached.
        report: That model's `Report`.
    """

    def __init__(self, message: str, model: keras.Model, report: Report) -> None:
        super().__init__(f"{message} This error's `model` and `report` hold it.\n\n{report}")
        self.model, self.report = model, report


def compress(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    ratio: float | None = None,
    speedup: float | None = None,
    max_drop: float | None = None,
    keep: Sequence[str] = (),
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 0.035,
    validation_data: Any = None,
    sample_weight: Any = None,
    class_weight: dict[int, float] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    checkpoint_directory: str | os.PathLike | None = None,
    verbose: int = 1,
) -> tuple[keras.Model, Report]:
    """Distill a model into a clone that needs fewer multiply-adds or fewer bytes.

    The clone learns the original's outputs, so it keeps whatever training gave the original. Pass
    `speedup`, one of `ratio` and `max_drop`, or both.

    Args:
        model: A trained, compiled model or KerasHub task. It is not modified.
        x: Training inputs, or a batched data set.
        y: Their targets, which only the report needs; None for a data set.
        ratio: 4 bytes × the number of parameters ÷ the size of the file from `save_weights`.
        speedup: How many times fewer multiply-adds the model needs once `slim` or `export` has
            removed its dead units.
        max_drop: How much worse the first compiled metric, or else the loss, may be on
            `validation_data`. The result has the highest ratio that was found within that.
        keep: The names of layers to leave bit for bit.
        epochs: The number of passes over the data, for each budget. By default 60, or 2,000 steps
            if that is more. High ratios gain from 20,000 steps or more.
        batch_size: For arrays. By default 128, or down to 32 to give a short run more steps.
        learning_rate: Adam's peak rate, relative to the size of each kernel's weights. Beyond
            500,000 kernel weights, it is scaled by the inverse square root of their number.
        validation_data: The data for the report. By default, a tenth of the data, and at most 2,000
            examples, are held out for that.
        sample_weight: The weight of each example in the distillation loss.
        class_weight: The same, for each class.
        callbacks: Keras callbacks, which see the run as one `fit` of the returned model. The logs
            hold the distillation `loss` and, after each epoch, the report's metrics as `val_*`.
        checkpoint_directory: Where the state is saved after each epoch. The same call resumes an
            interrupted run from there, and a completed run deletes its checkpoints.
        verbose: As for `fit`.

    Returns:
        A compiled model of the original's class and shapes, without priors, and a `Report`.

    Raises:
        ValueError: Before any training, if an argument is invalid or some layers rule out a budget.
        RatioNotReached: If a budget is missed, or `speedup` alone costs more than `max_drop`.

    Source: Hinton, Vinyals and Dean, 2015; Molchanov et al., 2019; Nowlan and Hinton, 1992.
    """
    CompiledLossConfig.from_model(model, "`compress` reads from it what the outputs are")
    _validate_budgets(model, ratio, speedup, max_drop, validation_data)
    learning_rate = float(validate_positive("learning_rate", learning_rate))
    epochs = None if epochs is None else validate_count("epochs", epochs)
    batch_size = None if batch_size is None else validate_count("batch_size", batch_size)
    batch_size, callbacks = get_fixed_batch_size(model) or batch_size, validate_callbacks(callbacks)

    data = DistillationData(x, y, sample_weight, class_weight, validation_data, batch_size, epochs)
    if max_drop is not None and not data.has_held_out_targets:
        raise ValueError("`max_drop` needs `validation_data` with targets.")
    num_steps = (epochs or CONFIG.default_epochs) * data.steps_per_epoch
    num_steps = num_steps if epochs else max(num_steps, CONFIG.min_steps)
    settings = ratio, speedup, max_drop, keep, num_steps, learning_rate
    checkpoints = _open_checkpoints(checkpoint_directory, model, data, settings)

    teacher = Teacher(model, data.sample_inputs, keras.tree.flatten(keep))
    example_batch = teacher.sample_inputs[0]
    if speedup is not None:
        merge_lora_weights(teacher.network, teacher.kept_layers)
    if is_functional(teacher.network):  # The report repeats this, so any failure comes early.
        units = UnitGraph(teacher.network, example_batch, teacher.kept_layers)
    if speedup is not None:
        validate_speedup(units, speedup)
    if ratio is not None or max_drop is not None:
        validate_ratio(teacher, ratio, is_pruned=speedup is not None)
    result, network = _clone_and_compile(model, example_batch)
    weights, before = network.get_weights(), data.evaluate(result)

    def evaluate_weights(weights: Weights) -> dict[str, float]:
        network.set_weights(weights)
        return data.evaluate(result)

    def is_acceptable(weights: Weights) -> bool:
        drop = ratio_search.compute_drop(result, before, evaluate_weights(weights))
        return drop <= (max_drop or 0)

    num_runs: float = (speedup is not None) + (ratio is not None)
    num_runs += (max_drop is not None) * ratio_search.CONFIG.num_full_run_equivalents
    progress = RunProgress(
        callbacks, result, data.steps_per_epoch, math.ceil(num_runs * num_steps), evaluate_weights
    )
    options = {"run_eagerly": result.run_eagerly, "jit_compile": result.jit_compile}
    distiller = Distiller(teacher, data, progress, checkpoints, learning_rate, options, verbose)

    progress.begin_run()
    if speedup is not None:
        weights = prune_units(distiller, units, speedup, num_steps)
    if ratio is not None:
        weights = share_weights(distiller, weights, ratio, num_steps, speedup is not None)
    is_within_drop = max_drop is None or is_acceptable(weights)
    if max_drop is not None and is_within_drop:
        weights = _search_weights(distiller, weights, num_steps, speedup is not None, is_acceptable)
    progress.end_run(weights)

    after = evaluate_weights(weights)
    measured_on = "held-out" if validation_data is None else "validation"
    report = _make_report(network, teacher, data, before, after, measured_on)
    if checkpoints and not progress.is_stopped:
        checkpoints.delete_files()
    if ratio is not None and report.ratio < ratio:
        message = f"The best file is {report.ratio:,.1f} times smaller, short of ratio={ratio}."
        raise RatioNotReached(message, result, report)
    if speedup is not None and (report.speedup or 0) < speedup:
        message = f"The best model has speedup={report.speedup:.3g}, short of speedup={speedup}."
        raise RatioNotReached(message, result, report)
    if not is_within_drop:
        message = f"The model for speedup={speedup} exceeds max_drop={max_drop}."
        raise RatioNotReached(message, result, report)
    return result, report


def _validate_budgets(
    model: keras.Model, ratio: Any, speedup: Any, max_drop: Any, validation_data: Any
) -> None:
    if ratio is speedup is max_drop is None:
        raise ValueError("`compress` needs a budget: `ratio`, `speedup` or `max_drop`.")
    for name, value in (("ratio", ratio), ("speedup", speedup)):
        if value is not None and validate_finite(name, value) <= 1:
            raise ValueError(f"`{name}` must be above 1. Received: {name}={value!r}")
    if speedup is not None and not is_functional(unwrap_model(model)):
        raise ValueError(
            "`speedup` needs a Functional model, or a Sequential one that starts with "
            f"`keras.Input`. Model '{model.name}' has its own `call`."
        )
    if max_drop is not None:
        validate_non_negative("max_drop", max_drop)
        if ratio is not None:
            raise ValueError("`max_drop` chooses the ratio, so pass only one of the two.")
        if validation_data is None:
            raise ValueError("`max_drop` needs `validation_data`, which the model never saw.")


def _open_checkpoints(
    directory: str | os.PathLike | None, model: keras.Model, data: DistillationData, settings: tuple
) -> CheckpointStore | None:
    if directory is None:
        return None
    if not data.is_split_repeatable:
        raise ValueError(
            "`checkpoint_directory` needs `validation_data` if the data set `x` augments: a "
            "resumed run could not identify the held-out examples."
        )
    settings += data.num_examples, data.batch_size
    return CheckpointStore(directory, unwrap_model(model).get_weights(), settings)


def _clone_and_compile(model: keras.Model, example_batch: Nest) -> tuple[keras.Model, keras.Model]:
    """Return a compiled clone with nothing of this package in it, and that clone's network."""
    clone = cloning.clone_model(unwrap_model(model))
    network = strip_preprocessor(clone)
    batch_size = get_fixed_batch_size(network) or 2
    x = arrays.convert_to_tensors(map_non_none(lambda array: array[:batch_size], example_batch))
    gradient_checks.validate_weight_overrides(StatelessModel(network), x, network.trainable_weights)
    clone.compile(**replace_gaussian_losses(clone_compile_arguments(model), network, x))
    if clone.optimizer is not None:
        clone.optimizer.build(clone.trainable_variables)
    return clone, network


def _search_weights(
    distiller: Distiller,
    weights: Weights,
    num_steps: int,
    keep_zeros: bool,
    is_acceptable: Callable[[Weights], bool],
) -> Weights:
    """Return the acceptable weights with the smallest file, among `weights` and quantized ones."""
    best = weights

    def try_ratio(ratio: float, run_fraction: float) -> bool:
        nonlocal best
        steps = math.ceil(run_fraction * num_steps)
        candidate = share_weights(distiller, weights, ratio, steps, keep_zeros)
        if is_accepted := is_acceptable(candidate):
            best = min(best, candidate, key=lambda arrays: len(serialize_weights(arrays)))
        return is_accepted

    ratio_search.search_ratio(try_ratio)
    return best


def _make_report(
    network: keras.Model,
    teacher: Teacher,
    data: DistillationData,
    before: dict,
    after: dict,
    measured_on: str,
) -> Report:
    layers, macs = measure_layers(network, teacher.sample_inputs[0])
    num_bytes = len(serialize_weights(network.get_weights()))
    agreement, by_channel = teacher.compute_agreement(network, (x for x, _, _ in data.held_out))
    output = int(np.argmin([channels.min() for channels in by_channel]))
    worst = float(by_channel[output].min()), (output, int(by_channel[output].argmin()))
    return Report(layers, num_bytes, before, after, measured_on, agreement, macs, *worst)
