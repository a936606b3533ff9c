"""The cells that run a solver. They compile slowly, so another worker can take this file."""

import pytest

from jaxcells.testing.check import CHECKS
from tests.conformance.suite import Suite, over_cases, trial  # noqa: F401


@over_cases(solving=True)
class TestSolvingCell(Suite):
    @pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
    def test_without_oracle(self, trial, check):  # noqa: F811
        if check.__name__ == "check_placement":
            pytest.xfail("the solver does not run on an explicit mesh yet")
        check(trial)
