"""The linear solves that a GPU gets, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxcells as jc
from jaxcells.linalg.factor import factor
from jaxcells.testing.compare import require_close
from tests.gpu.programs import of_solve


def test_a_batch_of_systems_matches_numpy(as_on_a_gpu, x64):
    rng = np.random.default_rng(0)
    matrices, bs = rng.normal(size=(5, 4, 4)), rng.normal(size=(5, 4))
    matrices[:, 0, 0] = 0
    got = jax.jit(jax.vmap(lambda matrix, b: factor(matrix)(b)))(matrices, bs)
    assert as_on_a_gpu == [jnp.linalg.inv]
    assert_allclose(got, np.linalg.solve(matrices, bs[..., None])[..., 0], rtol=1e-10)


@pytest.mark.slow
def test_a_batch_of_stiff_solves_and_its_gradient(request, monkeypatch):
    program = of_solve(jc.Rodas4(), batch=3, fastest=1e4, rtol=1e-7, atol=1e-7)
    device = jax.devices("cpu")[0]
    expected = jax.device_get(program.with_derivatives(forward_mode=False).run(device, np.float64))

    taken = request.getfixturevalue("as_on_a_gpu")
    # Nor does a GPU solve the members in turn, or as one kernel.
    monkeypatch.setattr("jaxcells._jax.kernel.on_one_cpu", lambda context: False)
    got = jax.device_get(program.with_derivatives(forward_mode=False).run(device, np.float64))
    assert jnp.linalg.inv in taken
    require_close(got, expected, 1e-8)

    def f(t, y):
        drive = program.inputs["weight"] @ y + program.inputs["drive"] @ np.sin([t, 2 * t])
        return np.array([1, 1e2, 1e4]) * (np.tanh(drive) - y)

    for y0, ys in zip(program.inputs["y0"].astype(float), got["value"], strict=True):
        exact = solve_ivp(f, (0, 1), y0, "LSODA", rtol=1e-10, atol=1e-10).y[:, -1]
        assert_allclose(ys[-1], exact, atol=1e-6)
