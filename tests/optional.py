"""Skipping what needs a package that is missing, or that cannot be imported beside this jax."""

import pytest


def require(package):
    """Import `package`, or skip with the reason."""
    if package == "flax":
        # NNX uses private parts of JAX, so a new jax can break it until Flax's next release.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    return pytest.importorskip(package)
