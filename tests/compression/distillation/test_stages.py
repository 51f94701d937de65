import csv

import keras
import pytest
from helpers import array, assert_close, normal, sequential
from keras import layers

import keras_bayesreg as kbr

X = normal(96, 4)


@pytest.fixture
def model():
    model = sequential((4,), layers.Dense(200, "relu"), layers.Dense(1))
    model.compile("adam", "mse", metrics=["mae"])
    return model


def compress(model, **options):
    validation_data = X, keras.ops.convert_to_numpy(model(X))
    options = {"epochs": 6, "batch_size": 16, "validation_data": validation_data, **options}
    return kbr.compress(model, X, verbose=0, **options)


def make_recorder(epochs, interrupt_at=None):
    def record_epoch(epoch, logs):
        epochs.append(epoch)
        if epoch == interrupt_at:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_end=record_epoch)


def test_compress_presents_stages_to_callbacks_as_one_fit(model, tmp_path):
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
    ]
    result, report = compress(model, speedup=4, callbacks=callbacks)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == list(range(6))
    assert float(rows[-1]["val_mae"]) == pytest.approx(report.after["mae"], 1e-4)
    assert 0 < float(rows[-1]["loss"]) < max(float(row["loss"]) for row in rows)
    saved = keras.saving.load_model(tmp_path / "last.keras")
    assert (saved.get_weights()[0] == result.get_weights()[0]).all()


def test_compress_meets_budget_when_callback_stops_training(model, tmp_path):
    epochs = []
    stopping = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(stopping.model, "stop_training", True)
    )
    callbacks = [make_recorder(epochs), stopping]
    with pytest.warns(UserWarning, match="after 6 of 36 steps"):
        _, report = compress(model, speedup=4, callbacks=callbacks, checkpoint_directory=tmp_path)
    assert (epochs, report.speedup >= 4) == ([0], True)
    with pytest.raises(ValueError, match="from a run with another model"):
        compress(model, speedup=5, checkpoint_directory=tmp_path)


@pytest.mark.parametrize("budget", [{"speedup": 4}, {"ratio": 8}])
def test_compress_resumes_from_checkpoint(model, tmp_path, budget):
    epochs, options = [], {"checkpoint_directory": tmp_path / "run", **budget}
    for interrupt_at in (3, 5):
        recorder = make_recorder(epochs, interrupt_at)
        with pytest.raises(KeyboardInterrupt):
            compress(model, callbacks=[recorder], **options)
    result, _ = compress(model, callbacks=[make_recorder(epochs)], **options)
    assert epochs == list(range(6))
    assert_close(result(X), array(recorder.model(X)), 0.1 if "ratio" in budget else 0)
    assert not list((tmp_path / "run").iterdir())


def test_compress_names_corrupt_checkpoint(model, tmp_path):
    (tmp_path / "compress_stage_0.npz").write_bytes(b"PK\x03\x04 truncated")
    with pytest.raises(ValueError, match=r"compress_stage_0.npz' is corrupt"):
        compress(model, speedup=4, checkpoint_directory=tmp_path)
