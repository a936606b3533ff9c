"""The conformance of the cells that run no solver, and that no exported class is left out."""

import inspect

import pytest

import jaxcells as jc
from tests.conformance.suite import CASES, Suite, over_cases, trial  # noqa: F401


def exported(base):
    return [
        value
        for value in (getattr(jc, name) for name in jc.__all__)
        if inspect.isclass(value) and issubclass(value, base) and not inspect.isabstract(value)
    ]


@pytest.mark.parametrize("kind", [*exported(jc.Cell), jc.Chain], ids=lambda kind: kind.__name__)
def test_every_exported_cell_has_a_case(kind):
    assert kind in {type(case.cell) for case in CASES}, "Add a Case in tests/conformance/cases/."


@pytest.mark.parametrize("kind", exported(jc.Field), ids=lambda kind: kind.__name__)
def test_every_exported_field_has_a_case(kind):
    fields = {type(case.cell.field) for case in CASES if isinstance(case.cell, jc.ODECell)}
    assert kind in fields, "Add a Case of ODECell(field) in tests/conformance/cases/."


@over_cases(solving=False)
class TestCell(Suite):
    pass
