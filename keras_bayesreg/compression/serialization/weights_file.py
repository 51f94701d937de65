"""The `.kbr` file: a version, a fingerprint of the model, the weights and a checksum."""

import functools
import math
import os
import zlib
from collections.abc import Sequence

import keras
import numpy as np

from keras_bayesreg._model import cloning, traversal
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.file_io import open_atomically, validate_format_version
from keras_bayesreg._utils.validation import validate_built_model
from keras_bayesreg.compression.serialization.coding import CorruptDataError, Decoder, Encoder

MAGIC = b"KBR"
VERSION = 1
MAX_OVERHEAD_BYTES = 24  # Beyond `Encoder.count_bits`, for a small file.


def save_weights(model: keras.Model, path: str | os.PathLike) -> int:
    """Write every weight of a model, exactly, and return the size of the file in bytes.

    Weights that take few distinct values, as those from `compress` do, are entropy-coded. Others
    are stored uncoded. An existing file is replaced only once the new one is complete.

    Example:
        >>> net = keras.Sequential([keras.Input((100,)), keras.layers.Dense(100)])
        >>> net.layers[0].kernel.assign(np.eye(100)) is not None
        True
        >>> kbr.compression.save_weights(net, tmp_path / "net.kbr") < 200
        True
    """
    validate_built_model(model)
    data = serialize_weights([weight.numpy() for weight in model.weights])
    with open_atomically(path) as file:
        file.write(data)
    return len(data)


def load_weights(model: keras.Model, path: str | os.PathLike) -> None:
    """Restore the weights that `save_weights` wrote, into a built model of the same architecture.

    A file from a model without priors, such as the result of `compress`, leaves priors unchanged.

    Raises:
        ValueError: If the file is damaged, newer than this package, or made for another model. The
            model is then unchanged.
    """
    validate_built_model(model)
    with open(path, "rb") as file:
        data = file.read(8)
        weights = traversal.get_network_weights(model)
        if data[4:] != _compute_fingerprint(_get_layout(weights)):
            weights = model.weights
        layout = _get_layout(weights)
        max_bytes = (
            64 + sum(1 + math.prod(shape) * dtype.itemsize for shape, dtype in layout) * 101 // 100
        )
        data += file.read(max_bytes + 1 - len(data))

    mismatch_error = ValueError(
        f"'{path}' holds the weights of another model: their number, shapes or dtypes differ from "
        f"those of the {len(layout)} weights of '{model.name}'."
    )
    if not data.startswith(MAGIC):
        raise ValueError(f"'{path}' is not a weights file from `kbr.compression.save_weights`.")
    validate_format_version(path, int.from_bytes(data[3:4]), VERSION)
    if len(data) > max_bytes and data[4:8] != _compute_fingerprint(layout):
        raise mismatch_error
    try:
        if len(data) < 12 or data[3] != VERSION or data[-4:] != _compute_checksum(data[:-4]):
            raise CorruptDataError("its checksum is wrong")
        if data[4:8] != _compute_fingerprint(layout):
            raise mismatch_error
        decoder = Decoder(data[8:-4])
        arrays = [decoder.read_array(shape, dtype) for shape, dtype in layout]
        decoder.validate_end()
    except CorruptDataError as error:
        raise ValueError(f"'{path}' is truncated or damaged: {error}.") from None
    for weight, array in zip(weights, arrays, strict=True):
        weight.assign(array)
    cloning.finalize_layer_states(model)


def serialize_weights(arrays: Sequence[np.ndarray]) -> bytes:
    sections = (
        MAGIC,
        bytes([VERSION]),
        _compute_fingerprint(_get_layout(arrays)),
        Encoder(arrays).to_bytes(),
    )
    return b"".join([*sections, _compute_checksum(*sections)])


def _get_layout(weights: Sequence[Tensor]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(tuple(weight.shape), np.dtype(weight.dtype)) for weight in weights]


def _compute_fingerprint(layout: Sequence[tuple[tuple[int, ...], np.dtype]]) -> bytes:
    text = "".join(f"{dtype.name}[{','.join(map(str, shape))}]" for shape, dtype in layout)
    return _compute_checksum(text.encode())


def _compute_checksum(*sections: bytes) -> bytes:
    return functools.reduce(lambda crc, part: zlib.crc32(part, crc), sections, 0).to_bytes(
        4, "little"
    )
