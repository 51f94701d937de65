"""Choosing the inputs on which a file is verified, and running the original model on them."""

import dataclasses
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_bayesreg._export.comparison import Arrays, Reference, Runner
from keras_bayesreg._export.config import VERIFICATION
from keras_bayesreg._export.output_units import resolve_output_units
from keras_bayesreg._export.serving import ServingModel
from keras_bayesreg._export.signature import (
    Signature,
    encode_strings,
    get_batch_size,
    list_served_layers,
    resize_axes,
)


def compute_references(
    serving: ServingModel,
    batches: list[Arrays] | None,
    source: str,
    tolerance: float | None,
    is_quantized: bool,
) -> tuple[Reference, Reference]:
    """Run the original model on `batches`, or else on synthetic inputs.

    Returns:
        The reference for a float file, which covers two sizes of each unknown dimension; and the
        reference for a quantized file, which omits the second size, as that changes the ranges.
    """
    layers = list_served_layers(serving.network)
    dtypes = {"float32", *(layer.compute_dtype for layer in layers)}
    rounding_errors = dict(VERIFICATION.rounding_errors)
    dtype = next(name for name in rounding_errors if name in dtypes)
    if tolerance is None:
        is_reduced = is_quantized or dtype != "float32"
        tolerance = VERIFICATION.reduced_tolerance if is_reduced else VERIFICATION.float_tolerance

    with serving.open_runner() as run:
        inputs, outputs = _run_model(serving, run, batches, source)
        units = resolve_output_units(serving, inputs[-1], len(outputs[-1]))
        reference = Reference(inputs, outputs, units, source, tolerance, rounding_errors[dtype])
        if not any(getattr(layer, "stateful", False) is True for layer in layers):
            repeat_difference = reference.slice_batches(slice(-1, None)).measure_difference(run)
            reference = dataclasses.replace(
                reference, is_random=repeat_difference.value > tolerance
            )

    rounding_error = rounding_errors["int8" if dtype == "float32" else dtype]
    quantized = dataclasses.replace(
        reference.slice_batches(slice(-1)), rounding_error=rounding_error
    )
    return reference, quantized


def _run_model(
    serving: ServingModel, run: Runner, batches: list[Arrays] | None, source: str
) -> tuple[list[Arrays], list[Arrays]]:
    """Return input batches and the model's outputs. The last batch has other open sizes."""
    signature, name = serving.get_signature(), serving.model.name
    specs = keras.tree.flatten(signature)
    synthetic_shapes = _list_batch_shapes(signature, VERIFICATION.num_synthetic_examples)
    synthetic = (_make_synthetic_batch(serving.network, specs, s) for s in synthetic_shapes)
    alternatives: list[Iterable[Arrays]] = [[b] for b in batches] if batches else [synthetic]
    pairs, num_values = [], 0
    for candidates in alternatives:
        try:
            pairs.append(_run_first_valid(run, candidates))
        except ExceptionGroup as errors:
            remedy = "" if batches else " Pass a few real inputs as `validation_data`."
            raise ValueError(
                f"Model '{name}' fails on {source}, so its export cannot be verified.{remedy}"
                f"\n\n{errors.exceptions[0]}"
            ) from errors.exceptions[0]
        num_values += sum(y.size for y in pairs[-1][1])
        if num_values > VERIFICATION.max_values:
            break
    pairs.append(_run_first_valid(run, _resize_batch(pairs[0][0], signature)))
    inputs, outputs = map(list, zip(*pairs, strict=True))
    if not any(y.dtype.kind != "f" or np.isfinite(y).any() for y in keras.tree.flatten(outputs)):
        raise ValueError(
            f"Model '{name}' returns only NaN or infinite values on {source}. Check its weights, "
            "or pass a few real inputs as `validation_data`."
        )
    return inputs, outputs


def _run_first_valid(run: Runner, candidates: Iterable[Arrays]) -> tuple[Arrays, Arrays]:
    """Return the first batch that the model accepts and its outputs, or raise every error."""
    errors = []
    for batch in candidates:
        try:
            return batch, run(batch)
        except Exception as error:  # The user's layers may reject an input in any way.
            errors.append(error)
    raise ExceptionGroup("The model rejects every batch.", errors)


def _list_batch_shapes(signature: Signature, batch_size: int) -> list[list[tuple[int, ...]]]:
    """Return the shapes of all inputs, once for each candidate length of an unknown dimension."""
    specs, batch_size = keras.tree.flatten(signature), get_batch_size(signature) or batch_size
    has_open_size = any(None in spec.shape[1:] for spec in specs)
    return [
        [(batch_size, *(size or open_size for size in spec.shape[1:])) for spec in specs]
        for open_size in VERIFICATION.open_sizes[: None if has_open_size else 1]
    ]


def _resize_batch(batch: Arrays, signature: Signature) -> Iterator[Arrays]:
    """Yield one example of `batch` at other open sizes, then at its own, then all of `batch`."""
    own_shapes = [(get_batch_size(signature) or 1, *x.shape[1:]) for x in batch]
    other_shapes = (shapes for shapes in _list_batch_shapes(signature, 1) if shapes != own_shapes)
    for shapes in (*other_shapes, own_shapes):
        yield list(map(resize_axes, batch, shapes))
    yield batch


def _make_synthetic_batch(
    network: keras.Model, specs: list[keras.InputSpec], shapes: list[tuple[int, ...]]
) -> Arrays:
    """Return random inputs that are valid indices or tokens wherever `network` may need them."""
    rng, layers = np.random.default_rng(0), list_served_layers(network)
    table_sizes = [
        layer.input_dim if isinstance(layer, keras.layers.Embedding) else layer.num_tokens
        for layer in layers
        if isinstance(layer, keras.layers.Embedding | keras.layers.CategoryEncoding)
    ]
    max_index = min([VERIFICATION.max_synthetic_index, *(table_sizes or [2])])

    def make_array(spec: keras.InputSpec, shape: tuple[int, ...]) -> np.ndarray:
        if spec.dtype == "string":
            lookups = (layer for layer in layers if hasattr(layer, "get_vocabulary"))
            tokens = [str(t) for layer in lookups for t in list(layer.get_vocabulary())[-100:] if t]
            return encode_strings(rng.choice(tokens or ["a", "b c"], shape))
        if table_sizes or not keras.backend.is_float_dtype(spec.dtype):
            return rng.integers(0, 2 if spec.dtype == "bool" else max_index, shape).astype(
                spec.dtype
            )
        # Pooling would average independent noise to the same output for every example.
        offsets = rng.normal(size=(shape[0], *[1] * len(shape[2:]), *shape[1:][-1:]))
        values = rng.standard_normal(shape, "float32") + offsets
        values[::2] = np.abs(values[::2])  # Within the domain of a logarithm.
        return values.astype(spec.dtype)

    return list(map(make_array, specs, shapes))
