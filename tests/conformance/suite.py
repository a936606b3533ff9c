"""The cases of every module in `cases/`, and the tests that each of them goes through."""

import importlib
import pkgutil

import jax
import numpy as np
import pytest

from jaxcells.continuous.solving import SolvingCell
from jaxcells.testing.check import CHECKS
from jaxcells.testing.compare import require_close
from jaxcells.testing.trial import BATCH, STEPS, Trial, result_of
from tests.conformance import cases

CASES = [
    case
    for module in pkgutil.iter_modules(cases.__path__)
    for case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES
]


def over_cases(*, solving):
    """Parametrise a subclass of `Suite` over the cells that run a solver, or over the others."""
    chosen = [case for case in CASES if isinstance(case.cell, SolvingCell) == solving]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: repr(case.cell), scope="class")


@pytest.fixture(scope="class")
def trial(case):
    with jax.enable_x64(True):
        yield Trial.of(case.cell, case.tolerance)


class Suite:
    def test_equations(self, case, trial):
        for index in np.ndindex(BATCH, STEPS):
            state, x, context = trial.inputs(index)
            expected = result_of(case.equations(trial.params, state, x, **context))
            got = trial.result(index)
            # The equations may return a plain tuple in place of a NamedTuple.
            expected = jax.tree.unflatten(jax.tree.structure(got), jax.tree.leaves(expected))
            require_close(got, expected, case.tolerance)

    @pytest.mark.slow
    @pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
    def test_without_oracle(self, trial, check):
        check(trial)

    def test_orbax_save_and_restore(self, trial, tmp_path):
        ocp = pytest.importorskip("orbax.checkpoint")
        state, x, context = trial.inputs((0, -1))
        saved = jax.device_put({"params": trial.params, "state": state})
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, saved)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "cell", saved)
            checkpointer.wait_until_finished()
            restored = jax.device_get(checkpointer.restore(tmp_path / "cell", shapes))
        require_close(restored, saved, 0)
        resumed = trial.cell(restored["params"], restored["state"], x, **context)
        require_close(result_of(resumed), trial.result((0, -1)), 0)
