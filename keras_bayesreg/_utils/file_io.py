"""Format versions and atomic writes, which all of this package's file formats share."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def validate_format_version(path: str | os.PathLike, version: int, max_version: int) -> None:
    if version > max_version:
        raise ValueError(
            f"'{path}' has format version {version}, and this package reads up to {max_version}. "
            "Upgrade keras-bayesreg."
        )


@contextlib.contextmanager
def open_atomically(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and flushed to disk."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write '{path}': its directory does not exist.")
    with stage_output(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextlib.contextmanager
def stage_output(path: str | os.PathLike, is_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, what it wrote replaces `path`.

    Files beside the temporary file go beside `path`. A directory is merged into `path` file by
    file, so unrelated files there survive. If any move fails, the earlier ones are undone.
    """
    if "://" in os.fspath(path):
        yield from _stage_remote_output(os.fspath(path), is_directory)
        return
    path = Path(path).resolve()
    if path.exists() and path.is_dir() != is_directory:
        error_type = NotADirectoryError if is_directory else IsADirectoryError
        kinds = ("directory", "file") if is_directory else ("file", "directory")
        raise error_type(f"Cannot write a {kinds[0]} to '{path}', which is a {kinds[1]}.")
    destination = path if is_directory else path.parent
    # A rename is atomic only within one file system.
    ancestor = next(p for p in (destination, *destination.parents) if p.exists())
    with tempfile.TemporaryDirectory(dir=ancestor, prefix=".tmp") as root:
        (staged := Path(root, "staged")).mkdir()
        yield staged if is_directory else staged / path.name
        _move_files(staged, destination, backup_directory=Path(root))


def _move_files(source: Path, destination: Path, backup_directory: Path) -> None:
    """Move the tree `source` into `destination`, deepest files first, or else none of it."""
    paths = sorted(source.rglob("*"), key=lambda path: -len(path.parts))
    moves = [(path, destination / path.relative_to(source)) for path in paths if path.is_file()]
    for path, target in moves:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, path)
    with contextlib.ExitStack() as rollback:
        for index, (path, target) in enumerate(moves):
            target.parent.mkdir(parents=True, exist_ok=True)
            if len(moves) > 1:  # A single rename needs no rollback.
                backup = backup_directory / str(index)
                rollback.callback(_restore_file, target, backup, target.exists())
                if target.exists():
                    target.replace(backup)
            path.replace(target)
        rollback.pop_all()


def _restore_file(target: Path, backup: Path, existed: bool) -> None:
    if backup.exists():
        backup.replace(target)
    elif not existed:
        target.unlink(missing_ok=True)


def _stage_remote_output(url: str, is_directory: bool) -> Iterator[Path]:
    """Stage locally, then upload with TensorFlow's file systems, such as `gs://`."""
    from tensorflow.io import gfile

    destination, _, name = (url, "", "") if is_directory else url.rpartition("/")
    with tempfile.TemporaryDirectory() as root:
        yield Path(root, name)
        for path in filter(Path.is_file, Path(root).rglob("*")):
            target = gfile.join(destination, path.relative_to(root).as_posix())
            gfile.makedirs(target.rpartition("/")[0])
            gfile.copy(os.fspath(path), target, overwrite=True)
