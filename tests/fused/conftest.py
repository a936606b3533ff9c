"""These tests need a compiler."""

import pytest


@pytest.fixture(autouse=True)
def _needs_a_compiler(compiler):
    pass
