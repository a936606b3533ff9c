"""Imports run one way, and each folder keeps to what is its own."""

import ast
import re
from pathlib import Path

import pytest

import jaxcells

ROOT = Path(jaxcells.__file__).parent
ORDER = [
    "_jax",
    "core",
    "linalg",
    "ode",
    "cells",
    "fused",
    "layers",
    "continuous",
    "analysis",
    "testing",
    "interop",
    "demo",
]
JAX_INSIDES = ("jax.core", "jax.extend", "jax.interpreters")


def nodes_of(folder):
    """Each node of each file's syntax tree, with the file's name."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.name, node


def names_in(folder):
    """The dotted names that the files import, or spell out."""
    for file, node in nodes_of(folder):
        if isinstance(node, ast.Import):
            yield from ((file, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import, which would pass unchecked."
            yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield file, ast.unparse(node)


def uses(folder, *modules):
    """Where the folder names one of the modules, or something in it."""
    prefixes = tuple(f"{module}." for module in modules)
    return {(file, name) for file, name in names_in(folder) if f"{name}.".startswith(prefixes)}


def test_every_folder_has_a_place():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER[:-1])
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = (f"jaxcells.{name}" for name in ORDER[: ORDER.index(folder) + 1])
    assert not uses(folder, "jaxcells") - uses(folder, *allowed)


@pytest.mark.parametrize("folder", ["cells", "fused", "layers"])
def test_cells_and_layers_know_nothing_of_the_solver(folder):
    assert not uses(folder, "jaxcells.ode")


@pytest.mark.slow
def test_nothing_uses_the_private_modules_of_jax():
    assert not uses(".", "jax._src")


@pytest.mark.slow
def test_one_folder_leans_on_the_insides_of_jax():
    assert {folder for folder in ORDER if uses(folder, *JAX_INSIDES)} == {"_jax"}


def test_layers_use_no_private_method_of_a_cell():
    """They may use the description that every `Layer` has, and what they define themselves."""
    nodes = list(nodes_of("layers"))
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    of_cells = {
        node.name
        for folder in ("core", "cells", "continuous")
        for _, parent in nodes_of(folder)
        if isinstance(parent, ast.ClassDef)
        for node in parent.body
        if isinstance(node, ast.FunctionDef)
    }
    allowed = {*dir(jaxcells.Layer), *(own - of_cells), "_replace"}
    assert not {
        (file, ast.unparse(node))
        for file, node in nodes
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and node.attr not in allowed
        and ast.unparse(node.value) not in ("self", "type(self)", "super()")
        and not node.attr.endswith("__")
    }


@pytest.mark.parametrize("folder", ORDER[: ORDER.index("layers")])
def test_nothing_before_layers_knows_the_keys_of_a_chain(folder):
    assert not {
        (file, node.value)
        for file, node in nodes_of(folder)
        if isinstance(node, ast.Constant) and re.match(r"layer_(?!norm$)", str(node.value))
    }
