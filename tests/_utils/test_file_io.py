"""Staged output replaces its destination whole, or not at all."""

import errno
import os

import pytest

from keras_bayesreg._utils.file_io import stage_output

OLD = {"graph": "old", "variables/data": "old", "notes.txt": "unrelated"}
NEW = {"graph": "new", "variables/data": "new", "variables/index": "new"}


def write_tree(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def replace_tree(directory):
    with stage_output(directory, is_directory=True) as staged:
        write_tree(staged, NEW)


def test_stage_output_keeps_unrelated_files_in_a_directory(tmp_path):
    write_tree(tmp_path, OLD)
    replace_tree(tmp_path)
    assert read_tree(tmp_path) == OLD | NEW


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "Disk full")])
@pytest.mark.parametrize(
    ("function", "call_index"), [("fsync", 2), *(("replace", index) for index in range(5))]
)
def test_stage_output_rolls_back_after_a_failure_at_any_step(
    tmp_path, monkeypatch, error, function, call_index
):
    write_tree(tmp_path, OLD)
    original, calls = getattr(os, function), iter(range(100))

    def fail_once(*args):
        if next(calls) == call_index:
            raise error
        return original(*args)

    monkeypatch.setattr(os, function, fail_once)
    with pytest.raises(type(error)):
        replace_tree(tmp_path)
    assert read_tree(tmp_path) == OLD


def test_stage_output_keeps_permissions_and_follows_links(tmp_path):
    write_tree(tmp_path, {"target": "old"})
    (tmp_path / "target").chmod(0o640)
    (tmp_path / "link").symlink_to("target")
    with stage_output(tmp_path / "link") as staged:
        staged.write_text("new")
    assert read_tree(tmp_path) == {"target": "new", "link": "new"}
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o640


def test_stage_output_rejects_a_directory_in_place_of_a_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="which is a directory"), stage_output(tmp_path):
        pass


def test_stage_output_uploads_to_a_tensorflow_file_system():
    from tensorflow.io import gfile

    replace_tree("ram://bucket/model")
    assert gfile.GFile("ram://bucket/model/variables/index").read() == "new"
