import os
import re
import subprocess
import sys

import pytest

from keras_bayesreg.__main__ import main


@pytest.mark.backends("tensorflow")
def test_demo_improves_each_job_and_keeps_earlier_output(tmp_path):
    (tmp_path / "bayesreg_demo").mkdir()
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-m", "keras_bayesreg", "--steps", "200"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert (run.returncode, "CUDA" in run.stderr) == (0, False), run.stderr
    plain, transformed, semi_supervised, coverage, compressed = map(
        float, re.findall(r"(\d+\.\d)%", run.stdout)
    )
    assert semi_supervised < transformed < 0.7 * plain
    assert 88 < coverage < 99
    assert compressed < 0.7 * plain
    assert not any((tmp_path / "bayesreg_demo").iterdir())
    assert (tmp_path / "bayesreg_demo_2" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "bayesreg_demo_2" / "saved_model" / "saved_model.pb").exists()


@pytest.mark.backends("jax", "torch")
def test_demo_accepts_tfds_dataset(tfds_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tfds_directory))
    main(
        [
            "--dataset",
            "mnist",
            "--steps",
            "1",
            "--train-size",
            "20",
            "--output",
            str(tmp_path / "out"),
        ]
    )
    assert "20 labeled images, and 800 unlabeled" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "."], "new or empty"),
        (["--steps", "0"], "--steps"),
        (["--seed", "-1"], "--seed"),
        (["--seed", "4294967296"], "--seed"),
    ],
)
def test_demo_rejects_invalid_arguments_before_writing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
