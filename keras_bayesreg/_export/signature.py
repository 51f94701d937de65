"""The input signature of an export, and the user's data in the form of that signature."""

import itertools
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data.adapters import BatchReader
from keras_bayesreg._export.comparison import Arrays
from keras_bayesreg._export.config import VERIFICATION
from keras_bayesreg._model import traversal
from keras_bayesreg._model.input_specs import align_inputs, get_input_specs
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.tensor_ops import deduplicate_by_id, get_dtype

type Signature = list[Nest]  # A nest of named `keras.InputSpec`s for each positional argument.


def sample_inputs(data: Any, argument: str, num_inputs: int, num_examples: int) -> BatchReader:
    """Sample about `num_examples` from inputs, `(inputs, targets)` or a batched data set."""
    if isinstance(data, tuple) and len(keras.tree.flatten(data)) > num_inputs:
        data = data[0]
    try:
        reader = BatchReader(
            data,
            None,
            num_examples,
            require_targets=False,
            allow_nan_inputs=argument != "int8_data",
        )
        return reader.sample_examples(num_examples)
    except ValueError as error:
        raise ValueError(f"`{argument}` must hold inputs of the model. {error}") from error


def list_served_layers(model: keras.Model) -> list[keras.Layer]:
    """Return `model` and its descendants, including those of a KerasHub task's preprocessor."""
    roots = (model, getattr(model, "preprocessor", None))
    layers = (traversal.list_layers(root) for root in roots if isinstance(root, keras.Layer))
    return deduplicate_by_id(itertools.chain.from_iterable(layers))


def find_tokenizers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in list_served_layers(model) if hasattr(layer, "tokenize")]


def resolve_signature(model: keras.Model, input_signature: Any, example: Nest = None) -> Signature:
    """Return `input_signature` with a name for each input, or else infer it from `model`.

    A KerasHub task declares the inputs of its backbone, but `predict` takes those of its
    preprocessor. The batch `example`, if any, then decides.
    """
    if input_signature is not None:
        is_list = isinstance(input_signature, list | tuple)
        return _make_signature(list(input_signature) if is_list else [input_signature])
    inputs = get_input_specs(model)
    has_preprocessor = getattr(model, "preprocessor", None) is not None
    if example is not None and (inputs is None or has_preprocessor):
        inputs = _infer_inputs(example, inputs)
    elif has_preprocessor and find_tokenizers(model):
        inputs = keras.InputSpec(dtype="string", shape=(None,), name="text")
    if inputs is None:
        raise ValueError(
            f"Model '{model.name}' records no input shapes. Pass `input_signature` or "
            "`validation_data`."
        )
    return _make_signature([inputs])


def get_batch_size(signature: Signature) -> int | None:
    """Return the batch size that `signature` fixes, or None."""
    return next((s.shape[0] for s in keras.tree.flatten(signature) if s.shape), None)


def read_batches(reader: BatchReader, argument: str, signature: Signature) -> list[Arrays]:
    """Return the inputs in `reader` with the order, ranks, dtypes and batch size of `signature`."""
    fixed_size, batches = get_batch_size(signature), []
    structure = signature[0] if len(signature) == 1 else signature
    for x, _, _ in reader.read_batches(fixed_size or VERIFICATION.batch_size):
        try:
            specs, arrays = align_inputs(structure, x)
            if len(specs) != len(arrays):
                raise ValueError(f"Expected {len(specs)} arrays. Received: {len(arrays)}")
            arrays = list(map(_conform_array, arrays, specs))
        except (KeyError, ValueError) as error:
            reason = f"Missing input: {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"`{argument}` must hold inputs of the model. {reason}") from error
        batches.append([resize_axes(a, (fixed_size or len(a), *a.shape[1:])) for a in arrays])
    return batches


def resize_axes(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crop or repeat `array` along each axis, to `shape`."""
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = np.take(array, np.arange(size), axis, mode="wrap")
    return array


def encode_strings(array: np.ndarray) -> np.ndarray:
    """Return an object array of UTF-8 bytes, which is how TensorFlow holds strings."""
    encode = np.frompyfunc(lambda s: s if isinstance(s, bytes) else str(s).encode(), 1, 1)
    return np.asarray(encode(array.astype(object)), object)


def _conform_array(array: np.ndarray, spec: keras.InputSpec) -> np.ndarray:
    """Add or drop a last axis of length 1, as `predict` does, and cast to the dtype of `spec`."""
    shape = array.shape
    if array.ndim == len(spec.shape) - 1 and spec.shape[-1] == 1:
        array = array[..., None]
    elif array.ndim == len(spec.shape) + 1 and array.shape[-1] == 1:
        array = array[..., 0]
    sizes = zip(spec.shape[1:], array.shape[1:], strict=False)
    if array.ndim != len(spec.shape) or any(a not in (None, b) for a, b in sizes):
        raise ValueError(f"Input '{spec.name}' has shape {spec.shape}. Received: shape={shape}")
    return encode_strings(array) if spec.dtype == "string" else array.astype(spec.dtype)


def _infer_inputs(example: Nest, declared: Nest) -> Nest:
    """Return specs for the batch `example`. They keep what fits of a single `declared` input."""

    def make_spec(array: np.ndarray) -> keras.InputSpec:
        if array.dtype.kind in "OSU":
            name = None if keras.tree.is_nested(example) else "text"
            return keras.InputSpec(dtype="string", shape=(None, *array.shape[1:]), name=name)
        if not isinstance(declared, keras.KerasTensor) or len(declared.shape) != array.ndim:
            dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
            return keras.InputSpec(dtype=dtype, shape=(None, *array.shape[1:]))
        sizes = (a and b for a, b in zip(declared.shape[1:], array.shape[1:], strict=True))
        return keras.InputSpec(declared.dtype, (declared.shape[0], *sizes), name=declared.name)

    return keras.tree.map_structure(make_spec, example)


def _make_signature(arguments: list[Nest]) -> Signature:
    """Convert each leaf to an `InputSpec`, named by default as TensorFlow would name it."""
    specs = []
    for index, (path, leaf) in enumerate(keras.tree.flatten_with_path(arguments)):
        if getattr(leaf, "shape", None) is None or getattr(leaf, "dtype", None) is None:
            raise ValueError(
                "Each entry of `input_signature` must have a shape and a dtype, as "
                f"`keras.InputSpec(shape=(None, 3), dtype='float32')` does. Received: {leaf!r}"
            )
        default_name = f"args_{path[0]}" + f"_{index}" * (len(path) > 1 and index > 0)
        key = path[-1] if isinstance(path[-1], str) else None
        name = getattr(leaf, "name", None) or key or default_name
        specs.append(keras.InputSpec(dtype=get_dtype(leaf), shape=tuple(leaf.shape), name=name))
    return keras.tree.pack_sequence_as(arguments, specs)
