import pytest
from export_runtimes import SUFFIXES

import keras_bayesreg as kbr


@pytest.fixture
def export_file(tmp_path):
    """Return a function that exports a model quietly, and returns the file's path."""

    def export_model(model, format, name="model", **options):
        path = tmp_path / f"{name}{SUFFIXES[format]}"
        kbr.export(model, path, format, verbose=False, **options)
        return path

    return export_model
