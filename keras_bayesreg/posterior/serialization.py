"""The file that `Posterior.save` writes: a NumPy archive with a `.keras` model inside."""

import contextlib
import io
import json
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import keras
import numpy as np

from keras_bayesreg._data.dataframes import ColumnNames
from keras_bayesreg._model import cloning, traversal
from keras_bayesreg._types import Config
from keras_bayesreg._utils import validation
from keras_bayesreg._utils.file_io import open_atomically, validate_format_version
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg.posterior.conformal import ConformalScores
from keras_bayesreg.posterior.laplace import Laplace, Precisions, make_laplace
from keras_bayesreg.posterior.layer_io import EmbeddingCollector, LayerIOCollector, LinearCollector
from keras_bayesreg.posterior.predictive import Calibration

VERSION = 4
_MAX_COMPRESSION_RATIO = 100  # The archive is written uncompressed. Recompressing gains far less.
_SCORE_ARRAYS = ("scores", "cumulative", "num_examples")
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),  # From the archive.
    *(ArithmeticError, AttributeError, ImportError, LookupError, TypeError, ValueError),
)


class PosteriorState(NamedTuple):
    """Everything that a `Posterior` consists of.

    Attributes:
        weights: `"all"` or `"last_layer"`.
        scores: For each output, or None without validation data.
        scored_precisions: The flattened precisions that `scores` hold for.
    """

    laplace: Laplace
    weights: str
    column_names: ColumnNames
    calibrations: list[Calibration]
    scores: list[ConformalScores] | None
    scored_precisions: np.ndarray


def save_state(path: str | os.PathLike, state: PosteriorState) -> None:
    """Write `state` in the current version, which docs/format.md describes."""
    laplace, likelihood = state.laplace, state.laplace.likelihood
    model, arrays = _serialize_model(laplace)
    for index, block in enumerate(laplace.blocks):
        arrays |= {f"block{index}_{name}": values for name, values in block.sums.items()}
    inputs = list(map(_make_blank_example, keras.tree.flatten(likelihood.example)))
    arrays |= {f"input{index}": array for index, array in enumerate(inputs)}
    outputs = [
        {"totals": totals, "noise": beta, "fitted_noise": fitted, "by_logits": o.use_logits}
        | c._asdict()
        for o, totals, beta, fitted, c in zip(
            likelihood,
            laplace.statistics,
            laplace.precisions.noise,
            laplace.fitted_noise,
            state.calibrations,
            strict=True,
        )
    ]
    for index, scores in enumerate(state.scores or ()):
        outputs[index]["conformal"] = scores.calibration._asdict()
        arrays |= {f"conformal{index}_{name}": getattr(scores, name) for name in _SCORE_ARRAYS}
    if state.scores:
        arrays["conformal_precisions"] = state.scored_precisions
    weight_indices = _index_weights(laplace.linearization.model)
    groups = zip(laplace.groups, laplace.estimates.prior, strict=True)
    header = {
        "version": VERSION,
        "curvature": laplace.curvature,
        "weights": state.weights,
        "columns": state.column_names,
        "inputs": keras.tree.pack_sequence_as(likelihood.example, list(range(len(inputs)))),
        "loss": keras.saving.serialize_keras_object(likelihood.loss_config.loss),
        "trainable": [weight.trainable for weight in model.weights],
        "tapped": [weight_indices[id(c.weights[0])] for c in laplace.linearization.collectors],
        "outputs": outputs,
        "groups": [[np.mean(alpha), group.precision_divisor] for group, alpha in groups],
    }
    with open_atomically(path) as file:
        np.savez(file, header=json.dumps(header, default=lambda array: array.tolist()), **arrays)


def load_state(path: str | os.PathLike, **kwargs: Any) -> PosteriorState:
    """Read a file of any version. `kwargs` go to `load_model`."""
    with open(path, "rb") as file, _report_corruption(path):
        arrays = _read_arrays(file)
        header = json.loads(str(arrays["header"]))
        version = validation.validate_count("version", header["version"])
    validate_format_version(path, version, VERSION)
    with _report_corruption(path):
        model = _deserialize_model(arrays, header, **kwargs)
        weight_indices = _index_weights(model)

        def filter_collector(collector: LayerIOCollector, is_tied: bool) -> bool | None:
            if version > 2:
                return weight_indices[id(collector.weights[0])] in header["tapped"]
            if type(collector) in (LinearCollector, EmbeddingCollector):  # Version 1 ignored ties.
                return type(collector) is LinearCollector and not (is_tied and version == 2)
            return None

        x = keras.tree.map_structure(lambda index: arrays[f"input{index}"], header["inputs"])
        laplace, weights = make_laplace(
            model, x, header["curvature"], header["weights"], filter_collector
        )
        header = _migrate_version_2(header, laplace) if version < 3 else header
        header = _migrate_version_3(header, laplace) if version < 4 else header
        _restore_laplace(laplace, arrays, header)
        calibrations = list(map(_read_calibration, header["outputs"]))
        scores = [
            ConformalScores(
                _read_calibration(output["conformal"]),
                *(arrays[f"conformal{index}_{name}"] for name in _SCORE_ARRAYS),
            )
            for index, output in enumerate(header["outputs"])
            if "conformal" in output
        ]
        precisions = arrays.get("conformal_precisions", laplace.precisions.flatten())
        return PosteriorState(
            laplace, weights, header.get("columns", []), calibrations, scores or None, precisions
        )


def _migrate_version_2(header: Config, laplace: Laplace) -> Config:
    """Translate versions 1 and 2 to 3. They have one output and one β, with sums at β = 1."""
    (output,), error = laplace.likelihood, header["error"]
    totals = (
        [[2 * error], [header["targets"]], [0], [0], [0]] if output.has_noise_precision else error
    )
    stored = {"totals": totals, "noise": header["beta"], "by_logits": output.use_logits}
    stored["variance_scale"] = header["variance_scale"]
    groups = [[alpha, 0.0, header.get("loss_scale", 1.0)] for alpha in header["alphas"]]
    return header | {"fitted_noise": 1.0, "outputs": [stored], "groups": groups}


def _migrate_version_3(header: Config, laplace: Laplace) -> Config:
    """Translate version 3 to 4. It has a fitted β for each entry of z, and `L2` apart from α."""
    likelihood = laplace.likelihood
    fitted_noise = np.broadcast_to(header["fitted_noise"], likelihood.size)
    outputs = []
    for output, columns, stored in zip(
        likelihood, likelihood.get_columns(), header["outputs"], strict=True
    ):
        ones = np.ones_like(output.get_compiled_precision())
        noise = ones * stored["noise"] if output.has_noise_precision else ones
        fitted = fitted_noise[columns][: len(ones)]
        if output.has_noise_precision:  # Versions 1 and 2 summed over the channels.
            stored["totals"] = ones * stored["totals"] * len(stored["totals"][0]) / len(ones)
        outputs.append(Calibration()._asdict() | stored | {"noise": noise, "fitted_noise": fitted})
    groups = [
        [decay / scale if decay else alpha, scale] for alpha, decay, scale in header["groups"]
    ]
    return header | {"outputs": outputs, "groups": groups}


def _restore_laplace(laplace: Laplace, arrays: dict[str, np.ndarray], header: Config) -> None:
    outputs, validate_positive = header["outputs"], validation.validate_positive
    groups = [validate_positive("groups", values, max_ndim=1) for values in header["groups"]]
    laplace.reset_estimates(num_examples=1)
    betas = [validate_positive("noise", output["noise"], max_ndim=1) for output in outputs]
    laplace.estimates = Precisions([np.asarray(alpha) for alpha, _ in groups], betas)
    laplace.fitted_noise = [
        validate_positive("fitted_noise", o["fitted_noise"], 1) for o in outputs
    ]
    laplace.statistics = [validation.validate_finite("totals", o["totals"], 2) for o in outputs]
    for output, stored in zip(laplace.likelihood, outputs, strict=True):
        output.use_logits = stored["by_logits"]
    for group, (_, divisor) in zip(laplace.groups, groups, strict=True):
        group.precision_divisor = divisor
    for index, block in enumerate(laplace.blocks):
        block.reset_sums()
        block.sums = {name: arrays[f"block{index}_{name}"] for name in block.sums}
        if {name: sums.shape for name, sums in block.sums.items()} != block.get_sum_shapes():
            raise ValueError("its curvature does not have the shapes of its model")
    validation.validate_finite("log_evidence", laplace.compute_log_evidence())


def _read_calibration(stored: Config) -> Calibration:
    return Calibration(
        float(validation.validate_non_negative("variance_scale", stored["variance_scale"])),
        validation.validate_positive("noise_scale", stored["noise_scale"], max_ndim=1),
        float(validation.validate_positive("temperature", stored["temperature"])),
    )


def _serialize_model(laplace: Laplace) -> tuple[keras.Model, dict[str, Any]]:
    """Return a clone at the linearized weights, and the arrays that hold it."""
    linearization = laplace.linearization
    clone = cloning.clone_model(linearization.model, lambda prior: prior)
    pairs = zip(*map(traversal.get_network_weights, (linearization.model, clone)), strict=True)
    for weight, cloned_weight in pairs:
        cloned_weight.assign(linearization.get_value(weight))
    with tempfile.TemporaryDirectory() as directory:
        clone.save(Path(directory, "model.keras"))
        arrays = {"model": np.fromfile(Path(directory, "model.keras"), "uint8")}
    # Keras merges LoRA factors into the kernel, and the curvature is that of the factors.
    lora_layers = (c for c in traversal.list_layers(clone) if getattr(c, "lora_enabled", False))
    lora_ids = {id(weight) for layer in lora_layers for weight in layer.weights}
    lora = {f"weight{i}": to_numpy(w) for i, w in enumerate(clone.weights) if id(w) in lora_ids}
    return clone, arrays | lora


def _deserialize_model(arrays: dict[str, np.ndarray], header: Config, **kwargs: Any) -> keras.Model:
    with tempfile.TemporaryDirectory() as directory:
        arrays["model"].tofile(Path(directory, "model.keras"))
        model = keras.saving.load_model(Path(directory, "model.keras"), **kwargs)
    for i, (weight, trainable) in enumerate(zip(model.weights, header["trainable"], strict=True)):
        weight.trainable = trainable
        if f"weight{i}" in arrays:
            weight.assign(arrays[f"weight{i}"].astype(weight.dtype))
    model.compile(loss=keras.saving.deserialize_keras_object(header["loss"], **kwargs))
    return model


def _make_blank_example(tensor: Any) -> np.ndarray:
    """Return one example of zeros, or of empty text."""
    array = keras.ops.convert_to_numpy(tensor[:1])
    return np.zeros_like(array, str if array.dtype.kind in "OS" else None)


def _index_weights(model: keras.Model) -> dict[int, int]:
    return {id(weight): index for index, weight in enumerate(traversal.get_network_weights(model))}


@contextlib.contextmanager
def _report_corruption(path: str | os.PathLike) -> Iterator[None]:
    try:
        yield
    except _CORRUPTION_ERRORS as error:
        raise ValueError(
            f"'{path}' is damaged, was not written by `Posterior.save`, or holds a model that "
            f"this Keras cannot load. {type(error).__name__}: {error}"
        ) from error


def _read_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """Read an archive's arrays, and allocate no more than its own size accounts for."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        claimed_size = sum(entry.file_size for entry in archive.infolist())
        if claimed_size > _MAX_COMPRESSION_RATIO * os.fstat(file.fileno()).st_size:
            raise ValueError(f"it claims to hold {claimed_size:,} bytes")
        for name in archive.namelist():
            stream = io.BytesIO(data := archive.read(name))
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            if math.prod(shape) * max(dtype.itemsize, 1) > len(data):
                raise ValueError(f"its entry '{name}' claims the shape {shape}")
            arrays[name.removesuffix(".npy")] = np.load(io.BytesIO(data), allow_pickle=False)
    return arrays
