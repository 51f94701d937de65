"""Saving the state of each training stage of `compress`, so that a run can resume."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_bayesreg._utils.file_io import open_atomically

_FILE_PATTERN = "compress_stage_{}.npz"

type State = dict[str, list[np.ndarray]]


class CheckpointStore:
    """One file for each stage of a run, in `directory`.

    Args:
        directory: It is created if necessary.
        weights: The weights of the original model.
        settings: All else that determines the run. A checkpoint of another run raises ValueError.
    """

    def __init__(
        self, directory: str | os.PathLike, weights: Sequence[np.ndarray], settings: Any
    ) -> None:
        self._directory = Path(directory)
        digest = hashlib.blake2b(repr(settings).encode())
        for array in weights:
            digest.update(array.tobytes())
        self._fingerprint = np.frombuffer(digest.digest(), "uint8")
        self._directory.mkdir(parents=True, exist_ok=True)
        if not os.access(self._directory, os.W_OK):
            raise PermissionError(f"`checkpoint_directory` is not writable: '{directory}'.")
        for path in self._list_files():
            self._validate_file(path)

    def save_state(self, stage_index: int, state: State) -> None:
        arrays = {
            f"{name}/{i}": array for name, group in state.items() for i, array in enumerate(group)
        }
        with open_atomically(self._directory / _FILE_PATTERN.format(stage_index)) as file:
            np.savez(file, allow_pickle=False, fingerprint=self._fingerprint, **arrays)

    def load_state(self, stage_index: int) -> State:
        """Return the saved state of a stage, which is empty if the stage has not started."""
        state: State = {}
        if (path := self._directory / _FILE_PATTERN.format(stage_index)).exists():
            with np.load(path) as file:
                for key in file:
                    state.setdefault(key.split("/")[0], []).append(file[key])
        return state

    def delete_files(self) -> None:
        for path in self._list_files():
            path.unlink()

    def _list_files(self) -> list[Path]:
        return list(self._directory.glob(_FILE_PATTERN.format("*")))

    def _validate_file(self, path: Path) -> None:
        try:
            with path.open("rb") as stream, np.load(stream) as file:
                is_same_run = np.array_equal(file["fingerprint"], self._fingerprint)
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(
                f"The checkpoint '{path}' is corrupt. Delete it to repeat its stage."
            ) from error
        if not is_same_run:
            raise ValueError(
                f"`checkpoint_directory` holds '{path}', from a run with another model, data "
                "size or arguments. Repeat that call to resume it, or use another directory."
            )
