"""The conformance of the cells that run no solver, and that no exported cell is left out."""

import inspect

import pytest

import jaxcells as jc
from tests.conformance.suite import CASES, Suite, over_cases, trial  # noqa: F401

EXPORTED = [
    value
    for value in (getattr(jc, name) for name in jc.__all__)
    if inspect.isclass(value) and issubclass(value, jc.Cell) and value is not jc.Cell
]


@pytest.mark.parametrize("kind", [*EXPORTED, jc.Chain], ids=lambda kind: kind.__name__)
def test_every_exported_cell_has_a_case(kind):
    assert kind in {type(case.cell) for case in CASES}, "Add a Case in tests/conformance/cases/."


@over_cases(solving=False)
class TestCell(Suite):
    pass
