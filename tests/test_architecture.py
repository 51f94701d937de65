"""Imports point from higher packages to lower ones, and form no cycle."""

import ast
import graphlib
from pathlib import Path

import keras_bayesreg

ROOT = Path(keras_bayesreg.__file__).parent
PACKAGES = [  # Lowest first.
    "_types",
    "_backend",
    "_utils",
    "_data",
    "_model",
    "losses",
    "layers",
    "regularizers",
    "penalties",
    "tuning",
    "posterior",
    "callbacks",
    "models",
    "compression",
    "_export",
    "plot",
    "datasets",
    "__init__",
    "__main__",
]
# `model.export` overrides a Keras method, and imports the exporter when it is called.
DEFERRED_IMPORTS = {("models", "_export")}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {get_module_name(path): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def list_imported_names(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def find_dependencies(nodes):
    """Return the modules of this package that the import statements among `nodes` name."""
    names = (n.partition(".") for n in list_imported_names(nodes))
    paths = (path for package, _, path in names if package == "keras_bayesreg")
    return {path if path in MODULES else path.rpartition(".")[0] or "__init__" for path in paths}


def test_packages_import_only_lower_packages():
    edges = {
        (module.partition(".")[0], dependency.partition(".")[0])
        for module, tree in MODULES.items()
        for dependency in find_dependencies(ast.walk(tree))
    }
    assert {(a, b) for a, b in edges if PACKAGES.index(a) < PACKAGES.index(b)} <= DEFERRED_IMPORTS


def test_modules_form_no_import_cycle():
    graph = {module: find_dependencies(ast.walk(tree)) for module, tree in MODULES.items()}
    graph = {
        module: {
            d
            for d in dependencies
            if (module.split(".")[0], d.split(".")[0]) not in DEFERRED_IMPORTS
        }
        for module, dependencies in graph.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_keras_internals_imports_private_modules():
    importers = {
        module
        for module, tree in MODULES.items()
        for name in list_imported_names(ast.walk(tree))
        if name.startswith(("keras.src", "tensorflow.python"))
    }
    assert importers <= {"_model.keras_internals"}
