"""`export`: write a model or posterior to a temporary path, verify it, and move it into place."""

import collections
import os
import warnings
from typing import Any

import keras

from keras_bayesreg._export import signature as signatures
from keras_bayesreg._export import worker, writing
from keras_bayesreg._export.comparison import Arrays, Reference
from keras_bayesreg._export.config import QUANTIZATION, VERIFICATION
from keras_bayesreg._export.errors import (
    ConversionError,
    describe_conversion_error,
    validate_layers,
)
from keras_bayesreg._export.job import ExportJob, ExportResult
from keras_bayesreg._export.reference import compute_references
from keras_bayesreg._export.serving import PreprocessedModel, ServingModel
from keras_bayesreg._export.signature import Signature
from keras_bayesreg._model import traversal
from keras_bayesreg._model.input_specs import get_input_specs
from keras_bayesreg._model.wrapper import unwrap_model
from keras_bayesreg._types import Config
from keras_bayesreg._utils import file_io, validation
from keras_bayesreg.compression.pruning.dead_units import has_dead_weights
from keras_bayesreg.compression.pruning.slimming import slim
from keras_bayesreg.posterior import Posterior

_FORMATS = ("tf_saved_model", "litert", "onnx", "openvino", "torch", "xla_saved_model")


def export(
    model: keras.Model | Posterior,
    filepath: str | os.PathLike,
    format: str = "tf_saved_model",
    verbose: bool | None = None,
    input_signature: Any = None,
    *,
    int8_data: Any = None,
    validation_data: Any = None,
    tolerance: float | None = None,
    confidence_level: float | None = None,
    **kwargs: Any,
) -> None:
    """Export what `model.predict` computes, and verify the file against `model`.

    The file is written to a temporary path and run in its format's own runtime. It replaces
    `filepath` only if its outputs agree with the model's. It omits priors and dead units, includes
    a KerasHub task's preprocessor, and disables layers such as `RandomRotation`.

    Args:
        model: A built model, or a `Posterior`, whose export returns `mean` and `variance`.
        filepath: The destination. After any failure it is unchanged.
        format: `"tf_saved_model"`, `"litert"` or `"onnx"`. Keras's other formats are written
            without verification, with a warning.
        verbose: Whether to print the file's precision and its difference from the model.
        input_signature: A list with the `keras.InputSpec`s or `tf.TensorSpec`s of each argument.
        int8_data: For `format="litert"`, a few hundred typical inputs, as arrays or a batched data
            set. The file then computes in int8, except for operations that would exceed
            `tolerance`. It still takes and returns floats.
        validation_data: The inputs on which the file is verified, in the same forms or as
            `(inputs, targets)`. The default is `int8_data`, or else synthetic inputs.
        tolerance: The largest RMS difference of an output or target, as a fraction of its standard
            deviation. The default is 0.01, or 0.05 for int8 files and mixed-precision models.
        confidence_level: For a `Posterior`, also serve `lower` and `upper`, or `prediction_set`.
        **kwargs: Options of the format's converter, as for `keras.Model.export`.

    Raises:
        ValueError: If the format cannot represent a layer, or the file exceeds `tolerance`.

    Example:
        >>> net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        >>> kbr.export(net, tmp_path / "net.onnx", format="onnx", verbose=False)
        >>> [path.name for path in tmp_path.iterdir()]
        ['net.onnx']
    """
    is_posterior = isinstance(model, Posterior)
    _validate_arguments(model, filepath, format, int8_data, tolerance, confidence_level, kwargs)
    network = model.model if is_posterior else unwrap_model(model)
    served_model = model.as_model(confidence_level) if is_posterior else network
    if dataset := kwargs.get("representative_dataset"):
        samples = list(getattr(dataset, "input_gen", dataset)())  # A generator cannot be pickled.
        kwargs["representative_dataset"] = lambda: iter(samples)
        if validation_data is None:  # Synthetic inputs would be outside the calibrated ranges.
            validation_data = collections.deque((sample,) for sample in samples)
    signature, calibration_batches, validation_batches = _read_inputs(
        served_model, input_signature, int8_data, validation_data
    )
    is_remote = writing.needs_tensorflow_worker(format, signature)
    if is_remote or format == "litert":
        worker.start_worker()
    writing.import_writer(format)  # A missing extra is reported before any long work.

    serving = ServingModel(served_model, signature, network)
    source = "`int8_data`" if validation_data is None else "`validation_data`"
    is_quantized = int8_data is not None or bool(kwargs.get("optimizations"))
    reference, quantized_reference = compute_references(
        serving,
        validation_batches,
        source if validation_batches else "synthetic inputs",
        tolerance,
        is_quantized,
    )
    if not is_posterior:
        serving = _remove_unused_weights(serving, reference)

    is_directory = format.endswith("saved_model")
    with file_io.stage_output(filepath, is_directory) as path:
        job = ExportJob(
            format, path, signature, kwargs, reference, quantized_reference, calibration_batches
        )
        try:
            if is_remote:
                saved = model if is_posterior else serving.model
                result = writing.write_file_in_worker(saved, confidence_level, job)
            else:
                result = writing.write_file(serving, job)
        except ConversionError as error:
            raise ValueError(describe_conversion_error(error, network, format)) from None
    _report_result(result, reference, filepath, verbose is None or verbose)


def _validate_arguments(
    model: keras.Model | Posterior,
    filepath: str | os.PathLike,
    format: str,
    int8_data: Any,
    tolerance: float | None,
    confidence_level: float | None,
    options: Config,
) -> None:
    validation.validate_choice("format", format, _FORMATS)
    if tolerance is not None:
        validation.validate_non_negative("tolerance", tolerance)
    if format == "litert" and not os.fspath(filepath).endswith(".tflite"):
        raise ValueError(f"A LiteRT `filepath` must end in '.tflite'. Received: {filepath=}")
    unknown_options = sorted(options.keys() - {"is_static", "jax2tf_kwargs"})
    if format == "tf_saved_model" and unknown_options:  # Keras would ignore them.
        raise ValueError(f"{format=} has no options {unknown_options}.")
    if int8_data is not None and (format != "litert" or isinstance(model, Posterior)):
        raise ValueError(
            '`int8_data` is for a model, and needs format="litert". Received: '
            f"{format=}, and a {type(model).__name__}"
        )
    if isinstance(model, Posterior):
        if format in writing.PORTABLE_FORMATS:
            model.check_portable()
        model = model.model
    elif confidence_level is not None:
        raise ValueError(
            f"`confidence_level` needs a `Posterior`. Received: a {type(model).__name__}"
        )
    validation.validate_built_model(unwrap_model(model))
    validate_layers(model, format)


def _read_inputs(
    model: keras.Model, input_signature: Any, int8_data: Any, validation_data: Any
) -> tuple[Signature, list[Arrays] | None, list[Arrays] | None]:
    """Return the signature, the calibration batches and the validation batches."""
    declared = get_input_specs(model) if input_signature is None else input_signature
    num_inputs = 1 if signatures.find_tokenizers(model) else len(keras.tree.flatten(declared))
    argument, calibration, sample = "validation_data", None, None
    if int8_data is not None:
        num_examples = QUANTIZATION.max_calibration_examples
        calibration = signatures.sample_inputs(int8_data, "int8_data", num_inputs, num_examples)
    if validation_data is not None:
        num_examples = VERIFICATION.max_examples
        sample = signatures.sample_inputs(validation_data, argument, num_inputs, num_examples)
    elif calibration is not None:
        argument, sample = "int8_data", calibration.sample_examples(VERIFICATION.max_examples)
    example = None if sample is None else next(iter(sample))[0]
    signature = signatures.resolve_signature(model, input_signature, example)
    return (
        signature,
        signatures.read_batches(calibration, "int8_data", signature) if calibration else None,
        signatures.read_batches(sample, argument, signature) if sample else None,
    )


def _remove_unused_weights(serving: ServingModel, reference: Reference) -> ServingModel:
    """Return `serving` without priors and dead units, unless that changes its outputs."""
    model = serving.model
    if not (traversal.find_priors(model) or has_dead_weights(model)):
        return serving
    try:
        network = slim(model)
    except ValueError as error:
        reason = str(error)
    else:
        preprocessor = getattr(model, "preprocessor", None)
        if preprocessor is not None and not hasattr(network, "preprocess_samples"):
            network = PreprocessedModel(network, preprocessor, name=model.name)
        slimmed = ServingModel(network, serving.get_signature())
        with slimmed.open_runner() as run:
            difference = reference.measure_difference(run)
        if difference.value <= min(reference.tolerance, VERIFICATION.float_tolerance):
            return slimmed
        reason = f"Without them, it differs in {difference.location} by {difference.value:.3g}."
    warnings.warn(
        f"Model '{model.name}' is exported with its priors and dead units. {reason}", stacklevel=3
    )
    return serving


def _report_result(
    result: ExportResult, reference: Reference, filepath: str | os.PathLike, verbose: bool
) -> None:
    warning = result.warning
    if result.difference is None:
        warning = "it is not verified, since `export` has no runtime for it"
    elif reference.is_random:
        warning = "only its output shapes are verified, since the model is random at inference"
    if warning or result.difference is None:
        warnings.warn(f"Saved '{filepath}', but {warning}.", stacklevel=3)
    elif verbose:
        print(
            f"Saved '{filepath}' ({result.description}). On {reference.source}, it differs from "
            f"the model by {result.difference.value:.2g} stddevs (tolerance={reference.tolerance})."
        )
