"""The conformance of the cells that run no solver, and that no exported class is left out."""

import inspect

import numpy as np
import pytest

import jaxcells as jc
from jaxcells.layers.parallel import newton
from jaxcells.layers.parallel.run import _needs_no_iteration
from jaxcells.testing.compare import require_close
from jaxcells.testing.trial import pick, quick_jit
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


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if _needs_no_iteration(case.cell)],
    ids=lambda case: repr(case.cell),
    scope="class",
)
class TestParallelForm:
    @pytest.mark.slow
    def test_padding_and_resets_without_iteration(self, trial, monkeypatch):  # noqa: F811
        monkeypatch.delattr(newton, "states_before")
        # The trial's first two steps, and after a reset its first three, with NaN among them.
        steps, keep = np.array([0, 0, 1, 0, 1, 2, 2]), np.array([1, 0, 1, 1, 1, 1, 0], bool)
        xs = np.where(keep[:, None], trial.xs[:, steps], np.nan)
        keywords = {"mask": keep, "resets": np.arange(7) == 3}
        keywords = {name: np.tile(flags, (len(xs), 1)) for name, flags in keywords.items()}
        if "dt" in trial.context:
            keywords |= {"times": trial.context["dt"].cumsum(1)[:, steps], "t0": 0.0}
        layers = [jc.Recurrence(trial.cell, parallel=flag) for flag in (False, True)]
        run = quick_jit(lambda params: [layer(params, None, xs, **keywords) for layer in layers])
        expected = keep[:, None] * trial.ys[:, steps], pick(trial.after, np.s_[:, 2])
        require_close(run(trial.params), [expected, expected], trial.tolerance)
