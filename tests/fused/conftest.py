"""These tests need a compiler."""

import jax
import pytest

from jaxcells.fused import build


@pytest.fixture(autouse=True)
def _needs_a_compiler(compiler):
    pass


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """An empty cache folder. Calling this forgets what is loaded, and gives the builds so far."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds, compile_in = [], build.compile_in
    monkeypatch.setattr(build, "compile_in", lambda *a: builds.append(1) or compile_in(*a))

    def restart():
        monkeypatch.setattr(build, "_LOADED", {})
        monkeypatch.setattr(build, "_FAILED", {})
        jax.clear_caches()
        return len(builds)

    restart()
    yield restart
    jax.clear_caches()
