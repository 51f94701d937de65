"""Runs exported files as a deployment would. It imports neither Keras nor `keras_bayesreg`."""

import os

import numpy as np

SUFFIXES = {"tf_saved_model": "", "litert": ".tflite", "onnx": ".onnx"}


def run_file(path, x):
    """Return a file's single output, or a dict of them. Several inputs are given as a dict."""
    path = os.fspath(path)
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        values = session.run(None, _name_inputs(x, [i.name for i in session.get_inputs()]))
        outputs = {o.name: y for o, y in zip(session.get_outputs(), values, strict=True)}
    elif path.endswith(".tflite"):
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(path).get_signature_runner()
        outputs = runner(**_name_inputs(x, runner.get_input_details()))
    else:
        import tensorflow as tf

        loaded = tf.saved_model.load(path)
        assert not any("mixture" in v.name or "strength" in v.name for v in loaded.variables)
        signature = loaded.signatures["serving_default"]
        inputs = _name_inputs(x, signature.structured_input_signature[1])
        outputs = signature(**{name: tf.constant(value) for name, value in inputs.items()})
    outputs = {name: np.asarray(y) for name, y in outputs.items()}
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _name_inputs(x, names):
    if isinstance(x, dict):
        return x
    (name,) = names
    return {name: x}
