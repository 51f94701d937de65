import itertools
import os
import tracemalloc
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, mlp, sequential
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from keras import layers
from scipy import stats

from keras_bayesreg.compression import load_weights, save_weights
from keras_bayesreg.compression.serialization.coding import Decoder, Encoder
from keras_bayesreg.regularizers import GaussianPrior

VERSION_1 = Path(__file__).parents[2] / "data" / "version1.kbr"


def make_network():
    return sequential(
        (6, 6, 2),
        layers.Conv2D(5, 3),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dense(7),
    )


def make_expected_weights():
    """Return the weights in the version 1 file: sparse, constant, zero and raw tensors."""

    def make_ramp(*shape):
        return np.arange(np.prod(shape), dtype="float32").reshape(shape)

    kernel = np.float32([0, 0, 0.25, 0, -1.5, 0, 0.25])[make_ramp(3, 3, 2, 5).astype(int) ** 2 % 7]
    kernel[..., 3] = 0
    dense = np.float32([0, 3, 0, 0, -0.125, 0, 0, 0, 3, 1, 0])[
        make_ramp(80, 7).astype(int) ** 3 % 11
    ]
    dense[20:60] = 0
    return [
        kernel,
        0 * make_ramp(5),
        1 + 0 * make_ramp(5),
        make_ramp(5) - 2,
        make_ramp(5) / np.float32(7),
        make_ramp(5) + 1,
        dense,
        make_ramp(7) / np.float32(3),
    ]


def have_same_bits(actual, expected):
    return [(a.shape, a.tobytes()) for a in actual] == [(a.shape, a.tobytes()) for a in expected]


def test_load_weights_reads_version_1():
    model = make_network()
    load_weights(model, VERSION_1)
    assert have_same_bits(model.get_weights(), make_expected_weights())


def test_version_1_file_matches_documented_format():
    data = VERSION_1.read_bytes()[8:-4]
    bits = iter("".join(f"{byte:08b}" for byte in data))

    def read_integer():
        zeros = len(list(itertools.takewhile("0".__eq__, bits)))
        return int("1" + "".join(itertools.islice(bits, zeros)), 2) - 1

    size, raw = read_integer(), read_integer()
    words = np.frombuffer(data[: len(data) - raw][-4 * size :], "<u4").tolist()
    state = words.pop() << 32 | words.pop()

    def read_symbols(counts):
        nonlocal state
        table = [1 + c * (2**24 - len(counts)) // sum(counts) for c in counts]
        table[counts.index(max(counts))] += 2**24 - sum(table)
        for _ in range(sum(counts)):
            symbol = sum(end <= state % 2**24 for end in itertools.accumulate(table))
            state = (state >> 24) * table[symbol] + state % 2**24 - sum(table[:symbol])
            if state < 2**32 and words:
                state = state << 32 | words.pop()
            yield symbol

    def read_flags(n):
        return np.array(
            list(read_symbols([n - ones, ones])) if (ones := read_integer()) else [1] * n, bool
        )

    entries, shift = read_integer() - 1, read_integer()
    codebook = np.cumsum([(read_integer() + 1) << shift for _ in range(entries)]).astype("uint32")
    slice_flags = [read_flags(n) for n in (3, 3, 2, 5)]
    nonzero = read_flags(int(np.prod([axis.sum() for axis in slice_flags])))
    counts = [read_integer() + 1 for _ in range(entries - 1)]
    values = codebook.view("float32")[
        list(read_symbols([*counts, int(nonzero.sum()) - sum(counts)]))
    ]
    block = make_expected_weights()[0][np.ix_(*slice_flags)].ravel()
    assert (nonzero == (block != 0)).all()
    assert (values == block[nonzero]).all()


@given(st.data())
def test_coding_round_trips_any_arrays(data):
    dtypes = st.sampled_from(["float16", "float32", "float64", "int8", "int64", "bool"]).map(
        np.dtype
    )
    shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7)
    originals = data.draw(st.lists(arrays.arrays(dtypes, shapes), max_size=8))
    decoder = Decoder(Encoder(originals).to_bytes())
    assert have_same_bits([decoder.read_array(a.shape, a.dtype) for a in originals], originals)
    decoder.validate_end()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_save_weights_round_trips_special_values(dtype, tmp_path):
    model, other = mlp(dtype=dtype), mlp(seed=1, dtype=dtype)
    model.layers[0].bias.assign([np.nan if dtype == "float32" else 1.0, -0.0, np.inf, 1e-30, 0.0])
    size = save_weights(model, tmp_path / "w.kbr")
    load_weights(other, tmp_path / "w.kbr")
    assert have_same_bits(other.get_weights(), model.get_weights())
    assert size == (tmp_path / "w.kbr").stat().st_size <= 4 * model.count_params() + 20


def test_save_weights_size_matches_entropy(tmp_path):
    p = [0.9, 0.06, 0.03, 0.01]
    kernel = np.random.default_rng(0).choice([0, 0.1, -0.2, 0.7], (300, 300), p=p)
    model = sequential((300,), layers.Dense(300))
    model.layers[0].kernel.assign(kernel)
    entropy = kernel.size * stats.entropy(np.unique(kernel, return_counts=True)[1], base=2) / 8
    assert entropy < save_weights(model, tmp_path / "w.kbr") < entropy + 60


def append_checksum(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def assert_rejected(model, path, data, message):
    before = model.get_weights()
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load_weights(model, path)
    assert have_same_bits(model.get_weights(), before)


def test_load_weights_rejects_every_truncation_and_bit_flip(tmp_path):
    valid_bytes, model = VERSION_1.read_bytes(), make_network()
    for i in range(len(valid_bytes)):
        for data in (
            valid_bytes[:i],
            valid_bytes[:i] + bytes([valid_bytes[i] ^ 0x10]) + valid_bytes[i + 1 :],
        ):
            assert_rejected(model, tmp_path / "w.kbr", data, "damaged|not a weights file|version")


def test_load_weights_error_names_the_cause(tmp_path):
    valid_bytes, path = VERSION_1.read_bytes(), tmp_path / "w.kbr"
    assert_rejected(
        make_network(), path, append_checksum(b"KBR\x02" + valid_bytes[4:-4]), "version 2.*Upgrade"
    )
    assert_rejected(mlp(), path, valid_bytes, "another model")
    assert_rejected(
        make_network(),
        path,
        append_checksum(valid_bytes[:8] + bytes(7) + b"\xff" * 20),
        "claims more data",
    )
    assert_rejected(make_network(), path, valid_bytes + bytes(10**6), "damaged")


def test_load_weights_handles_fuzzed_files_in_bounded_memory(tmp_path):
    rng, model, path = np.random.default_rng(0), make_network(), tmp_path / "w.kbr"
    valid_bytes, errors = np.frombuffer(VERSION_1.read_bytes()[:-4], "uint8"), []
    for _ in range(300):
        body = valid_bytes.copy()
        body[rng.integers(8, len(body), 2)] = rng.choice([0, 255, rng.integers(256)], 2)
        path.write_bytes(
            append_checksum(
                body[: rng.choice([len(body), rng.integers(8, len(body))], p=[0.9, 0.1])].tobytes()
            )
        )
        before = [weight.tobytes() for weight in model.get_weights()]
        tracemalloc.start()
        try:
            load_weights(model, path)
        except ValueError as error:
            errors.append(str(error))
            assert [weight.tobytes() for weight in model.get_weights()] == before
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 2**22
    assert len(errors) > 240
    assert all("truncated or damaged" in message for message in errors)


def test_save_weights_keeps_old_file_on_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "w.kbr").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_weights(mlp(), tmp_path / "w.kbr")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_load_weights_rejects_unbuilt_model():
    with pytest.raises(ValueError, match="no weights yet"):
        load_weights(keras.Sequential([layers.Dense(1)]), VERSION_1)


def test_save_weights_keeps_file_permissions(tmp_path):
    path = tmp_path / "private.kbr"
    path.touch(0o600)
    before = path.stat().st_mode
    save_weights(mlp(), path)
    assert path.stat().st_mode == before


def test_load_weights_leaves_priors_absent_from_file(tmp_path):
    plain, prior = mlp(seed=1), GaussianPrior(7.0, num_examples=10)
    save_weights(plain, tmp_path / "plain.kbr")
    net = mlp(kernel_regularizer=prior)
    load_weights(net, tmp_path / "plain.kbr")
    assert_same_weights(net, plain, 0)
    assert prior.precision == 7
