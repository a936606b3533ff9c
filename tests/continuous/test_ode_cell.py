import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc


class Leak(jc.Field):
    """ds/dt = rate (x − s), which has a closed-form solution."""

    input_size = 2

    def init(self, key, dtype):
        return {"rate": jnp.array([0.5, 30.0], dtype)}

    def init_state(self, params):
        return jnp.zeros(2)

    def derivative(self, params, state, x):
        return params["rate"] * (x - state)


def exact(params, state, x, dt):
    return x + (state - x) * jnp.exp(-params["rate"][None] * dt[:, None])


CELL = jc.ODECell(Leak(), rtol=1e-5)
PARAMS = {"rate": np.array([0.5, 30.0], np.float32)}
XS = np.random.default_rng(0).normal(size=(2, 3, 2)).astype(np.float32)
TIMES = np.array([[0.1, 0.1, 0.9], [0.5, 0.7, 2.0]], np.float32)


@pytest.mark.slow
def test_each_sample_has_its_own_dt():
    dt = np.array([0.1, 2.0], np.float32)  # as many samples as units
    y, state = CELL(PARAMS, None, XS[:, 0], dt=dt)
    assert_allclose(y, exact(PARAMS, 0, XS[:, 0], dt), rtol=1e-4)
    assert_allclose(y, state)


@pytest.mark.slow
def test_a_sequence_holds_each_input_up_to_its_stamp():
    def ours(params, times):
        return jc.Recurrence(CELL)(params, None, XS, times=times, t0=0.0)[0].sum()

    def by_hand(params, times):
        state, total = 0, 0
        for x, dt in zip(XS.swapaxes(0, 1), jnp.diff(times, prepend=0).T, strict=True):
            state = exact(params, state, x, dt)
            total += state.sum()
        return total

    got, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(PARAMS, TIMES) for f in (ours, by_hand))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-4), got, expected)


def test_times_need_t0():
    with pytest.raises(ValueError, match="times without t0"):
        jc.Recurrence(CELL)(PARAMS, None, XS, times=TIMES)


@pytest.mark.slow
def test_a_failed_sample_raises_or_is_nan():
    x, dt = np.array([[1, 2], [np.nan, 0]], np.float32), np.ones(2, np.float32)
    with pytest.raises(jc.SolveError, match="NOT_FINITE"):
        CELL(PARAMS, None, x, dt=dt)
    y, _ = jax.jit(CELL)(PARAMS, None, x, dt=dt)
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="dt to be 0 or more"):
        CELL(PARAMS, None, XS[:, 0], dt=-1.0)
    with pytest.raises(TypeError, match=r"got \['tol'\]"):
        jc.ODECell(Leak(), tol=1e-3)


def test_the_program_does_not_grow_with_the_sequence():
    rnn = jc.Recurrence(CELL)
    short, long = (
        jax.jit(rnn).lower(PARAMS, None, jnp.zeros((2, steps, 2))).as_text() for steps in (5, 500)
    )
    assert short.count("\n") == long.count("\n")
