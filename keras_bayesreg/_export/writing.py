"""Dispatching an export to its format's writer, under a backend that can write it."""

import collections
import contextlib
import importlib
import inspect
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import keras

from keras_bayesreg._backend import backend
from keras_bayesreg._export import worker
from keras_bayesreg._export.job import ExportJob, ExportResult
from keras_bayesreg._export.serving import ServingModel
from keras_bayesreg._export.signature import Signature, list_served_layers
from keras_bayesreg._model import cloning, keras_internals
from keras_bayesreg._model.clone_state import apply_layer_settings, get_layer_settings
from keras_bayesreg._types import Config
from keras_bayesreg._utils.validation import require_extra
from keras_bayesreg.posterior import Posterior

PORTABLE_FORMATS = ("litert", "onnx")  # They have only some of TensorFlow's operations.
_LIBRARIES = ("keras.", "keras_hub.", "keras_bayesreg.")
_WRITER_MODULES = {"tf_saved_model": "saved_model", "litert": "litert", "onnx": "onnx"}


def import_writer(format: str) -> ModuleType | None:
    """Return the module that writes and verifies `format`, or None if only Keras knows it."""
    if format not in _WRITER_MODULES:
        return None
    with require_extra(format):
        return importlib.import_module(f"{__package__}.{_WRITER_MODULES[format]}")


def needs_tensorflow_worker(format: str, signature: Signature) -> bool:
    """Return whether `format` must be written under TensorFlow, and another backend is active.

    Keras's own exporters for PyTorch either pin an older PyTorch or fail on common layers.
    """
    name = keras.config.backend()
    has_strings = any(spec.dtype == "string" for spec in keras.tree.flatten(signature))
    is_native = name == "tensorflow" or (
        name == "jax" and format == "tf_saved_model" and not has_strings
    )
    return format in _WRITER_MODULES and not is_native


def write_file(serving: ServingModel, job: ExportJob) -> ExportResult:
    """Write and verify `job.path`, under the active backend."""
    if (writer := import_writer(job.format)) is None:
        serving.export(os.fspath(job.path), job.format, False, job.signature, **job.options)
        return ExportResult(None)
    with contextlib.ExitStack() as stack:
        if job.format in PORTABLE_FORMATS:
            stack.enter_context(_compute_in_float32(serving.network))
            if serving.is_posterior:
                stack.enter_context(backend.use_portable_gradients())
        return writer.write_file(serving, job)


def write_file_in_worker(
    source: keras.Model | Posterior, confidence_level: float | None, job: ExportJob
) -> ExportResult:
    """Save `source`, then load and export it under the worker's TensorFlow backend."""
    is_posterior = isinstance(source, Posterior)
    network = source.model if is_posterior else source
    # A saved file omits the attributes that were assigned after construction.
    settings = {name: get_layer_settings(x) for name, x in _find_custom_layers(network).items()}
    with tempfile.TemporaryDirectory() as directory, cloning.ignore_lambda_warning():
        source.save(path := Path(directory, "posterior.npz" if is_posterior else "model.keras"))
        arguments = path, _find_custom_objects(network), settings, confidence_level, job
        try:
            return worker.run_in_worker(_write_saved_file, *arguments)
        except (AttributeError, ImportError, NotImplementedError, TypeError) as error:
            error.add_note(
                f"format={job.format!r} is written under the TensorFlow backend, so custom layers "
                "must use only `keras.ops`, and have a `get_config`."
            )
            raise


def _write_saved_file(
    path: Path,
    custom_objects: Config,
    settings: dict[str, Config],
    confidence_level: float | None,
    job: ExportJob,
) -> ExportResult:
    options = {"custom_objects": custom_objects, "safe_mode": False}  # The caller just wrote it.
    posterior = None if path.suffix == ".keras" else Posterior.load(path, **options)
    network = (
        posterior.model if posterior else keras.saving.load_model(path, compile=False, **options)
    )
    for name, layer in _find_custom_layers(network).items():
        apply_layer_settings(layer, settings.get(name, {}))
    model = posterior.as_model(confidence_level) if posterior else network
    return write_file(ServingModel(model, job.signature, network), job)


def _find_custom_layers(network: keras.Model) -> dict[str, keras.Layer]:
    """Return the layers of user-defined classes, by name, where the name is unique."""
    layers = [
        x for x in list_served_layers(network) if not type(x).__module__.startswith(_LIBRARIES)
    ]
    counts = collections.Counter(layer.name for layer in layers)
    return {layer.name: layer for layer in layers if counts[layer.name] == 1}


def _find_custom_objects(network: keras.Model) -> Config:
    """Return the classes and functions from outside Keras that a saved `network` refers to."""
    layers = list_served_layers(network)
    values = (v for layer in layers for v in keras_internals.get_attributes(layer).values())
    objects = [*layers, *filter(cloning.is_custom_object, values)]
    definitions = (x if inspect.isfunction(x) else type(x) for x in objects)
    return {
        keras.saving.get_registered_name(definition): definition
        for definition in definitions
        if not definition.__module__.startswith("keras.")
    }


@contextlib.contextmanager
def _compute_in_float32(network: keras.Model) -> Iterator[None]:
    """Suspend 16-bit dtype policies, for which the portable formats have few CPU kernels."""
    policies = [
        (layer, layer.dtype_policy)
        for layer in list_served_layers(network)
        if layer.compute_dtype in ("float16", "bfloat16") and layer.quantization_mode is None
    ]
    try:
        for layer, _ in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy
