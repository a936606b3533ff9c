"""The conformance of `RTRL`. Its derivatives reach back in time, so `tests/layers` checks those."""

import numpy as np
import pytest

import jaxcells as jc
from jaxcells.testing.check import CHECKS
from jaxcells.testing.compare import require_close
from jaxcells.testing.derivatives import check_derivatives
from jaxcells.testing.trial import BATCH, STEPS
from tests.conformance.case import Case
from tests.conformance.suite import Suite, trial  # noqa: F401


def elman(p, state, x):
    """The new h, and S′ = diag(1 − h′²) (W S + ∂(W h + U x + b)/∂params)."""
    h, eye = state.inner, np.eye(3)
    new = np.tanh(p["weight_ih"] @ x + p["weight_hh"] @ h + p["bias_ih"] + p["bias_hh"])
    factors = {"weight_ih": x, "weight_hh": h, "bias_ih": 1, "bias_hh": 1}
    sensitivity = {}
    for name, factor in factors.items():
        drive = np.tensordot(p["weight_hh"], state.sensitivity[name], 1)
        drive += np.multiply.outer(eye, factor)
        sensitivity[name] = np.einsum("n,n...->n...", 1 - new**2, drive)
    return new, sensitivity


@pytest.mark.slow
@pytest.mark.parametrize("case", [Case(jc.RTRL(jc.RNNCell(2, 3)), elman)], ids=[""], scope="class")
class TestRTRL(Suite):
    def test_equations(self, case, trial):  # noqa: F811
        for index in np.ndindex(BATCH, STEPS):
            y, state = trial.result(index).values()
            h, sensitivity = case.equations(trial.params, *trial.inputs(index)[:2])
            require_close((y, state.inner, state.sensitivity), (h, h, sensitivity), case.tolerance)

    @pytest.mark.parametrize("check", [check for check in CHECKS if check is not check_derivatives])
    def test_without_oracle(self, trial, check):  # noqa: F811
        check(trial)
