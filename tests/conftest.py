"""Settings for all tests: four CPU devices, strict rank promotion, and float32 unless asked."""

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Make `lax.platform_dependent` take the branch that CUDA gets, on any device.

    The value is a list of the branches taken so far, by which a test can tell that it reached one.
    To compute something without it first, start it with `request.getfixturevalue`.
    """
    taken = []

    def choose(*args, default=None, **branches):
        taken.append(branches.get("cuda", default))
        return taken[-1](*args)

    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    yield taken
    jax.clear_caches()


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    yield
    jax.clear_caches()
