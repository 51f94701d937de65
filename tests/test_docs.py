"""The tutorials run in shortened form, and the manual keeps in step with the code."""

import os
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
from helpers import run_python

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = pytest.mark.backends("tensorflow")


@pytest.fixture
def _tiny_presets(monkeypatch):
    """Replace the pretrained presets with small random models, so that nothing is downloaded."""
    from keras_hub import models

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "a", "of", "the"]

    def make_backbone(preset):
        if "resnet" in preset:
            return models.ResNetBackbone([64], [3], [64], [1], [1], block_type="basic_block")
        return models.BertBackbone(len(vocabulary), 1, 1, 8, 8, max_sequence_length=16)

    def make_preprocessor(preset, **kwargs):
        return models.BertTextClassifierPreprocessor(models.BertTokenizer(vocabulary), **kwargs)

    monkeypatch.setattr(models.Backbone, "from_preset", make_backbone)
    monkeypatch.setattr(models.TextClassifierPreprocessor, "from_preset", make_preprocessor)


@pytest.mark.usefixtures("_tiny_presets")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_tutorial_runs_and_matches_stored_outputs(path, tfds_directory, monkeypatch, capsys):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tfds_directory))
    assert path.stat().st_size < 1_000_000
    names = {"__name__": "__main__"}
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            exec(
                "EFFORT = 0.01" if cell.metadata.get("tags") == ["parameters"] else cell.source,
                names,
            )
            figures = sum("image/png" in output.get("data", {}) for output in cell.outputs)
            assert len(plt.get_fignums()) == figures
            assert bool(capsys.readouterr().out) == any("text" in output for output in cell.outputs)
            plt.close("all")


def read_first_example(page):
    return re.search(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1]


def test_readme_example_runs_unchanged():
    exec(read_first_example(ROOT / "README.md"), names := {})
    assert names["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("page", "condition"),
    [
        ("evidence", "(low < high).all()"),
        ("invariance", "model.optimizer.iterations == 8"),
        ("unlabeled", "model.optimizer.iterations == 2"),
        ("priors", "not prior.has_default_start()"),
        ("compression", "report.speedup >= 20"),
        ("export", "os.path.getsize('model.tflite') < 250_000"),
    ],
)
def test_manual_example_runs(page, condition, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"epochs=\d+", "epochs=2", read_first_example(ROOT / "docs" / f"{page}.md"))
    exec(code.replace("images, epochs=2", "images, steps_per_epoch=2"), names := {"os": os})
    plt.close("all")
    assert eval(condition, names)


def test_reference_matches_docstrings():
    assert run_python("-X", "utf8", ROOT / "docs" / "make_reference.py", encoding="utf-8") == (
        ROOT / "docs" / "reference.md"
    ).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_tests_exist(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests
