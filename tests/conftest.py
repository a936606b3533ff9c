"""Settings for all tests: four CPU devices, strict rank promotion, and float32 unless asked."""

import gc
import os
import shlex
import shutil

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.

STAND_IN = "JAXCELLS_GPU_STAND_IN"


def pytest_configure(config):
    """Only `-m gpu` sees a GPU. The other tests, and their subprocesses, count on CPU devices."""
    if wants_gpu(config):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")


def wants_gpu(config):
    return config.getoption("markexpr").split()[:1] == ["gpu"]


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    """A GPU or, with JAXCELLS_GPU_STAND_IN=1, a CPU device that is not the default one."""
    if os.environ.get(STAND_IN) == "1":
        return jax.devices("cpu")[-1]
    if not wants_gpu(pytestconfig):
        pytest.skip("needs a GPU, which only `pytest -m gpu` uses")
    try:
        return jax.devices("gpu")[-1]
    except RuntimeError:
        pytest.skip(f"JAX finds no GPU on this machine; {STAND_IN}=1 uses a CPU device instead")


@pytest.fixture(scope="session", autouse=True)
def _kernels_of_this_run(tmp_path_factory):
    """Kernels go to a cache folder that the workers of this run share, and nobody else."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield


@pytest.fixture(scope="session")
def compiler():
    """The command of the C++ compiler."""
    command = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(command[0]):
        pytest.skip(f"needs a C++ compiler, and {command[0]} is not on PATH")
    return command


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
