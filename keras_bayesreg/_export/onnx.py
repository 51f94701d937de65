"""Writing and verifying an ONNX file."""

import os

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx

from keras_bayesreg._export import lowering
from keras_bayesreg._export.comparison import Arrays
from keras_bayesreg._export.errors import ConversionError
from keras_bayesreg._export.job import ExportJob, ExportResult
from keras_bayesreg._export.serving import FlatServingModel, ServingModel, flatten_outputs

_FATAL_LOG_LEVEL = 4


def write_file(serving: ServingModel, job: ExportJob) -> ExportResult:
    onnx.save(_convert_model(serving, job), job.path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL

    def run_onnx(arrays: Arrays) -> Arrays:
        feeds = {name: _decode_strings(x) for name, x in zip(job.input_names, arrays, strict=True)}
        used = {declared.name: feeds[declared.name] for declared in session.get_inputs()}
        output_names = job.sort_output_names([output.name for output in session.get_outputs()])
        return flatten_outputs(session.run(output_names, used))

    try:
        session = onnxruntime.InferenceSession(job.path, options, ["CPUExecutionProvider"])
        return job.verify_file(run_onnx)
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):  # They have no common base.
            raise
        raise ConversionError(str(error).replace(os.fspath(job.path), "the file")) from error


def _convert_model(serving: ServingModel, job: ExportJob) -> onnx.ModelProto:
    options = dict(job.options)
    options["opset"] = options.pop("opset_version", None)
    specs = keras.tree.map_structure(
        lambda s: tf.TensorSpec(s.shape, s.dtype, s.name), job.signature
    )
    function = tf.function(FlatServingModel(serving).call, input_signature=specs, autograph=False)
    with lowering.lower_layers(serving.network, job.format, serving.is_posterior):
        captures = function.get_concrete_function().graph.captures
    try:
        model, _ = tf2onnx.convert.from_function(function, specs, **options)
    except ValueError as error:
        raise ConversionError(str(error)) from error

    # tf2onnx turns a captured tensor, such as the mean of `Normalization`, into an input.
    captured = {placeholder.name: value for value, placeholder in captures}
    for declared in [x for x in model.graph.input if x.name in captured]:
        value = captured[declared.name]
        readers = [node.name for node in model.graph.node if declared.name in node.input]
        if readers and value.dtype == tf.resource:
            raise ConversionError("it has no TensorFlow resources", " ".join(readers))
        if readers:
            constant = onnx.numpy_helper.from_array(np.asarray(value), declared.name)
            model.graph.initializer.append(constant)
        model.graph.input.remove(declared)
    # It passes an operation that ONNX lacks through, with only a line in its log.
    if unknown := [n for n in model.graph.node if not onnx.defs.has(n.op_type, n.domain)]:
        op_types = ", ".join(dict.fromkeys(node.op_type for node in unknown))
        raise ConversionError(f"it has no {op_types}", " ".join(node.name for node in unknown))
    return model


def _decode_strings(x: np.ndarray) -> np.ndarray:
    return np.strings.decode(x.astype(bytes)).astype(object) if x.dtype == object else x
