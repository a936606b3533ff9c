"""The likelihood of a published signalling model, and its gradient in the log10 parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import odeint

import jaxcells as jc
from benchmarks import boehm

OPTIMUM = np.log10(list(boehm.NOMINAL.values()))
AWAY = OPTIMUM + np.array([0.3, 2, -0.4, 0.5, -5, -0.3, 0.2, -0.2, 0.1])


def by_jaxcells(logs):
    f, p = functools.partial(boehm.rhs, xp=jnp), 10**logs
    sol = jc.solve(f, boehm.Y0, boehm.TIMES, p[:6], rtol=1e-9, atol=1e-9)
    return boehm.log_likelihood(sol.ys, p[6:], jnp)


WITH_GRADIENT = jax.jit(jax.value_and_grad(by_jaxcells))


def by_scipy(logs):
    p = 10**logs
    ys = odeint(
        boehm.rhs,
        boehm.Y0,
        boehm.TIMES,
        (p[:6],),
        rtol=1e-12,
        atol=1e-13,
        mxstep=10**4,
        tfirst=True,
    )
    return boehm.log_likelihood(ys, p[6:])


@pytest.mark.slow
def test_the_published_log_likelihood(x64):
    assert boehm.MEASURED.size == 48
    assert_allclose(WITH_GRADIENT(OPTIMUM)[0], boehm.LOG_LIKELIHOOD, rtol=0, atol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("logs", [OPTIMUM, AWAY], ids=["at the optimum", "away from it"])
def test_the_gradient_matches_central_differences(x64, logs):
    def central(step):
        changes = step * np.eye(len(logs))
        return np.array([by_scipy(logs + d) - by_scipy(logs - d) for d in changes]) / (2 * step)

    value, gradient = WITH_GRADIENT(logs)
    assert_allclose(value, by_scipy(logs), rtol=1e-8)
    assert_allclose(gradient, (4 * central(1e-3) - central(2e-3)) / 3, rtol=1e-6, atol=1e-6)
