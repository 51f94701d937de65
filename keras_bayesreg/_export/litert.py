"""Writing and verifying a LiteRT file. The converter and the runtime run in the worker."""

import functools
import os
import re
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_bayesreg._export import flatbuffer, lowering, worker
from keras_bayesreg._export.comparison import Arrays, Runner
from keras_bayesreg._export.errors import ConversionError
from keras_bayesreg._export.job import ExportJob, ExportResult
from keras_bayesreg._export.quantization import describe_float_weights, quantize_model
from keras_bayesreg._export.selective import Evaluator
from keras_bayesreg._export.serving import FlatServingModel, ServingModel, flatten_outputs
from keras_bayesreg._types import Config

_INTEGER_TARGET_OPTIONS = {"inference_input_type", "inference_output_type", "target_spec"}


def write_file(serving: ServingModel, job: ExportJob) -> ExportResult:
    with tempfile.TemporaryDirectory() as directory:
        with lowering.lower_layers(serving.network, job.format, serving.is_posterior):
            FlatServingModel(serving).export(
                directory, verbose=False, input_signature=job.signature
            )
        return worker.run_in_worker(_convert_file, directory, job)


def _convert_file(directory: str, job: ExportJob) -> ExportResult:
    """Convert the SavedModel in `directory`, verify the result, and write it to `job.path`."""
    try:
        content, result = _convert_model(directory, job)
    except RuntimeError as error:
        raise ConversionError(str(error)) from None
    except Exception as error:
        if type(error).__name__ != "ConverterError":  # TensorFlow does not export the class.
            raise
        raise _summarize_converter_error(str(error)) from None
    job.path.write_bytes(content)
    return result


def _convert_model(directory: str, job: ExportJob) -> tuple[bytes, ExportResult]:
    evaluator = Evaluator(job.quantized_reference, functools.partial(_make_runner, job))

    def make_converter(**options: Any) -> tf.lite.TFLiteConverter:
        return _make_converter(directory, {**options, **job.options})

    if job.calibration_batches is None:
        content = make_converter().convert()
        if _needs_custom_runtime(job.options, content):
            return content, ExportResult(None)
        if not job.options.get("optimizations"):
            return content, job.verify_file(evaluator.make_runner(content))
        candidate, warning = evaluator.evaluate_model(content, "quantized"), None
    else:
        # A fault of the conversion would otherwise look like one of the quantization.
        content = _make_converter(directory, {}).convert()
        job.verify_file(evaluator.make_runner(content))
        feeds = [
            dict(zip(job.input_names, batch, strict=True)) for batch in job.calibration_batches
        ]
        allow_float = _INTEGER_TARGET_OPTIONS.isdisjoint(job.options)
        candidate = quantize_model(make_converter, content, feeds, evaluator, allow_float)
        warning = describe_float_weights(candidate.content)
    remedy = "Export without quantization, or pass a larger `tolerance`."
    job.quantized_reference.validate_difference(candidate.difference, remedy)
    return candidate.content, ExportResult(candidate.difference, candidate.description, warning)


def _make_converter(directory: str, options: Config) -> tf.lite.TFLiteConverter:
    """Return a converter with the attributes `options`. By default it allows no Flex operation."""
    converter = tf.lite.TFLiteConverter.from_saved_model(directory, ["serving_default"])
    for name, value in options.items():
        is_nested = name == "target_spec" and isinstance(value, dict)
        owner, attributes = (
            (converter.target_spec, value) if is_nested else (converter, {name: value})
        )
        for attribute, setting in attributes.items():
            if not hasattr(owner, attribute):
                raise ValueError(f"The LiteRT converter has no option `{attribute}`.")
            setattr(owner, attribute, setting)
    return converter


def _needs_custom_runtime(options: Config, content: bytes) -> bool:
    """Return whether the user allowed Flex or custom operations, and the model has any."""
    if options.keys().isdisjoint({"target_spec", "allow_custom_ops"}):
        return False
    return any(code.customCode for code in flatbuffer.parse_model(content).operatorCodes)


def _make_runner(job: ExportJob, content: bytes) -> Runner:
    interpreter = Interpreter(model_content=content, num_threads=os.process_cpu_count())
    signature = interpreter.get_signature_runner()
    inputs, outputs = signature.get_input_details(), signature.get_output_details()
    output_names = job.sort_output_names(list(outputs))

    def run_litert(arrays: Arrays) -> Arrays:
        pairs = zip(job.input_names, arrays, strict=True)
        results = signature(**{name: _quantize_array(x, inputs[name]) for name, x in pairs})
        return flatten_outputs([_dequantize_array(results[n], outputs[n]) for n in output_names])

    return run_litert


def _quantize_array(x: np.ndarray, details: Config) -> np.ndarray:
    """Convert `x` for an input that `inference_input_type` made an integer."""
    scale, zero_point = details["quantization"]
    if not scale:
        return np.ascontiguousarray(x)
    limits = np.iinfo(details["dtype"])
    return np.round(x / scale + zero_point).clip(limits.min, limits.max).astype(details["dtype"])


def _dequantize_array(y: np.ndarray, details: Config) -> np.ndarray:
    scale, zero_point = details["quantization"]
    return (y.astype("float32") - zero_point) * scale if scale else y


def _summarize_converter_error(message: str) -> ConversionError:
    """Reduce pages of MLIR diagnostics to the rejected operations and their locations."""
    lines = [line for line in message.splitlines() if "error: loc(" in line]
    operations = dict.fromkeys(re.findall(r"'tf\.(\w+)' op", "\n".join(lines)))
    first_reason = lines[0].rpartition("): ")[2] if lines else message
    reason = f"it has no built-in form of {', '.join(operations)}" if operations else first_reason
    return ConversionError(reason, "\n".join(lines))
