import io
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    assert_close,
    mlp,
    normal,
)
from keras import layers
from posterior.references import (
    CURVE,
    NEW,
    TABLE,
    T,
    X,
    compute_log_evidence,
)

import keras_bayesreg as kbr
from keras_bayesreg.losses import GaussianLikelihood
from keras_bayesreg.regularizers import GaussianPrior


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow has tensors of text.")
def test_save_supports_string_inputs(tmp_path):
    words = keras.Input((1,), dtype="string")
    codes = layers.StringLookup(vocabulary=["u", "v"], output_mode="multi_hot")(words)
    net = keras.Model(words, layers.Dense(2)(codes))
    net.compile(loss="mse")
    data = tf.data.Dataset.from_tensor_slices(([["u"], ["v"]] * 10, T)).batch(20)
    posterior = kbr.Posterior(net, data)
    posterior.save(tmp_path / "posterior.npz")
    loaded = kbr.Posterior.load(tmp_path / "posterior.npz")
    column = pd.DataFrame({"word": ["u", "v"] * 10})
    assert_close(loaded.predict(column).variance, posterior.predict(data).variance)


@pytest.mark.parametrize("curvature", ["full", "kron"])
def test_load_restores_predictions_and_rejects_truncated_file(curvature, tmp_path):
    net = mlp(kernel_regularizer=GaussianPrior(2.0, num_examples=20))
    net.compile(loss="mse")
    posterior = kbr.Posterior(net, X, T, curvature=curvature)
    posterior.save(tmp_path / "posterior.npz")
    loaded = kbr.Posterior.load(tmp_path / "posterior.npz")
    assert loaded.log_evidence == pytest.approx(posterior.log_evidence)
    assert_close(loaded.predict(NEW).variance, posterior.predict(NEW).variance)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "posterior.npz").read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        kbr.Posterior.load(tmp_path / "cut.npz")


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_load_reads_each_version(version):
    loaded = kbr.Posterior.load(
        Path(__file__).parents[1] / "data" / f"version{version}_posterior.npz"
    )
    assert loaded.log_evidence == pytest.approx(
        compute_log_evidence(np.array([0.5, 2, 30, 4]), 3), 1e-5
    )


def test_save_keeps_lora_factors(tmp_path):
    net, x = mlp(), normal(20, 3)
    net.layers[0].enable_lora(1)
    net.layers[0].lora_kernel_b.assign(normal(1, 5))
    net.compile(loss=GaussianLikelihood(1.0))
    posterior = kbr.Posterior(net, x, normal(20, 2))
    posterior.save(tmp_path / "posterior.npz")
    loaded = kbr.Posterior.load(tmp_path / "posterior.npz")
    assert_close(loaded.predict(x).variance, posterior.predict(x).variance)


@pytest.fixture
def saved_path(tmp_path):
    net = mlp(4, 1)
    net.compile(loss="mse")
    kbr.Posterior(net, pd.DataFrame(TABLE[:9], columns=list("abcd")), CURVE[:9]).save(
        tmp_path / "p.npz"
    )
    return tmp_path / "p.npz"


def test_loaded_posterior_matches_columns_by_name(saved_path):
    posterior, frame = kbr.Posterior.load(saved_path), pd.DataFrame(TABLE[:3], columns=list("abcd"))
    assert_close(posterior.predict(frame[list("dbca")]).mean, posterior.predict(TABLE[:3]).mean)
    with pytest.raises(ValueError, match=r"Missing: \['a'\]. Unexpected: \['e'\]"):
        posterior.predict(frame.rename(columns={"a": "e"}))


def test_load_detects_or_tolerates_bit_flips(saved_path):
    data, expected, outcomes = (
        saved_path.read_bytes(),
        kbr.Posterior.load(saved_path).log_evidence,
        [],
    )
    for i in (*range(0, len(data), len(data) // 20), *range(len(data) - 270, len(data), 7)):
        saved_path.write_bytes(data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :])
        try:
            outcomes.append(kbr.Posterior.load(saved_path).log_evidence == expected)
        except ValueError as error:
            outcomes.append("damaged" in str(error))
    assert all(outcomes)


@pytest.mark.parametrize(
    "corruption", ["claims a terabyte", "unpacks to 200 MB", "wrong shape", "NaN"]
)
def test_load_rejects_inconsistent_archive(saved_path, corruption):
    with zipfile.ZipFile(saved_path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    stream, h = io.BytesIO(), np.load(io.BytesIO(entries["block0_h.npy"]))
    if corruption == "claims a terabyte":
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "<f8", "fortran_order": False, "shape": (2**37,)}
        )
    else:
        np.save(
            stream, {"wrong shape": h[1:], "NaN": h * np.nan}.get(corruption, np.zeros(25_000_000))
        )
    with zipfile.ZipFile(saved_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in {**entries, "block0_h.npy": stream.getvalue()}.items():
            archive.writestr(name, data)
    with pytest.raises(ValueError, match="damaged"):
        kbr.Posterior.load(saved_path)
