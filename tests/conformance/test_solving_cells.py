"""The cells that run a solver. They compile slowly, so another worker can take this file."""

import pytest

from tests.conformance.suite import Suite, over_cases, trial  # noqa: F401


@pytest.mark.slow
@over_cases(solving=True)
class TestSolvingCell(Suite):
    pass
