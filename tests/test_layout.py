"""Imports run one way, and use only JAX's public modules."""

import ast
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
    "layers",
    "continuous",
    "analysis",
    "interop",
    "testing",
    "demo",
]


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.module


def test_every_folder_has_a_place():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = ORDER[: ORDER.index(folder) + 1]
    for file, module in imports_of(folder):
        package, _, rest = module.partition(".")
        assert not rest.startswith("_src"), (file, module)
        if package == "jaxcells" and folder != "demo":
            assert rest.partition(".")[0] in allowed, (file, module)
