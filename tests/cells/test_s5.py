"""`S5Cell` against the real system in continuous time that it diagonalises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.linalg import expm

import jaxcells as jc
from jaxcells.testing.trial import quick_jit
from tests.cells.test_linear import MASK, RESETS, TIMES, XS, scans  # noqa: F401

KEY = jax.random.key(0)


def hippo_normal(size):
    """HiPPO-LegS, plus the term of rank one that makes it normal."""
    n = np.arange(size)
    legs = -np.tril(np.sqrt(np.outer(2 * n + 1, 2 * n + 1)), -1) - np.diag(n + 1)
    return legs + np.sqrt(np.outer(n + 0.5, n + 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_it_solves_the_real_hippo_system_at_irregular_times(parallel, scans):  # noqa: F811
    rng, a = np.random.default_rng(1), hippo_normal(6)
    b, c, d = rng.normal(size=(6, 2)), rng.normal(size=(2, 6)), rng.normal(size=2)
    expected = np.zeros(XS.shape)
    for sample in range(2):
        h, now = np.zeros(6), 0
        for t in np.flatnonzero(MASK[sample]):
            if RESETS[sample, t]:
                h, now = np.zeros(6), 0
            x, dt, now = XS[sample, t], TIMES[sample, t] - now, TIMES[sample, t]
            held = np.block([[a, b], [np.zeros((2, 8))]])
            h = (expm(0.3 * dt * held) @ np.append(h, x))[:6]
            expected[sample, t] = c @ h + d * x

    values, vectors = np.linalg.eig(a)
    v = vectors[:, np.argsort(values.imag)[:3]]
    maps = {"ih": v.conj().T @ b, "ho": c @ v}
    given = {f"weight_{n}_{p}": getattr(maps[n], p) for n in maps for p in ("real", "imag")}
    layer = jc.Recurrence(jc.S5Cell(2, 3, dt_min=0.3, dt_max=0.3), parallel=parallel)

    @quick_jit
    def run(xs):
        params = layer.init(KEY, jnp.float64) | given | {"weight_io": d}
        return layer(params, None, xs, mask=MASK, resets=RESETS, times=TIMES, t0=0.0)[0]

    with jax.enable_x64(True):
        assert_allclose(run(np.where(MASK[..., None], XS, np.nan)), expected, atol=1e-12)
    assert scans == [(6, 2, 3)] * parallel


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_hold_and_its_derivatives_from_zero_to_long_steps(dtype):
    rates = np.array([0, -1e-9, -1e-4 + 1e-4j, -0.3 + 0.39j, 0.3 - 0.41j, -2 + 3j], np.complex64)
    size, dts = len(rates), np.array([0, 1e-12, 1e-3, 1], dtype)
    ones, cell = np.ones((size, 1), dtype), jc.S5Cell(1, size)

    def gain(dt, shift):
        params = {"weight_ih_real": ones, "weight_ih_imag": 0 * ones, "log_step": 0 * ones[:, 0]}
        params |= {"lambda_real": rates.real + shift, "lambda_imag": rates.imag}
        return cell.coefficients(params, ones[0], dt=dt)[1]

    def with_slopes(dt):
        return gain(dt, 0 * dt), *jax.jacfwd(gain, (0, 1))(dt, 0 * dt)

    def moment(power, rate, dt):
        return quad(lambda s: s**power * np.exp(rate * s), 0, dt, complex_func=True)[0]

    with jax.enable_x64(dtype is np.float64):
        got = quick_jit(jax.vmap(with_slopes))(dts)
    grid = rates.astype(complex)[None], dts.astype(float)[:, None]
    moments = functools.partial(np.vectorize(moment, [complex]), rate=grid[0], dt=grid[1])
    expected = moments(0), np.exp(grid[0] * grid[1]), moments(1)
    assert_allclose(jax.device_get(got), expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_derivatives_in_parallel_with_padding_resets_and_repeated_stamps(scans):  # noqa: F811
    layer, rng = jc.Recurrence(jc.S5Cell(2, 3, dt_max=1.0), parallel=True), np.random.default_rng(2)
    padded = np.where(MASK[..., None], XS.astype(float), np.nan)
    stamps = TIMES[:, [0, 0, 2, 3, 3, 5]]

    def drawn(leaf):
        return 0.5 * rng.normal(size=leaf.shape)

    params, along = (jax.tree.map(drawn, jax.eval_shape(layer.init, KEY)) for _ in range(2))

    def loss(s):  # It moves the params, the inputs and the stamps together.
        moved = jax.tree.map(lambda p, v: p + s * v, params, along)
        breaks = {"mask": MASK, "resets": RESETS, "times": stamps * (1 + s), "t0": 0.0}
        return jnp.sin(layer(moved, None, padded + s, **breaks)[0]).sum()

    run = quick_jit(lambda s: jax.jvp(jax.value_and_grad(loss), (s,), (1.0,)))
    with jax.enable_x64(True):
        results = jax.device_get([run(s) for s in (-1e-6, 0.0, 1e-6)])
    (below, _), ((_, gradient), tangents), (above, _) = results
    differences = np.subtract(above, below) / 2e-6
    assert_allclose([gradient, *tangents], differences[[0, 0, 1]], rtol=1e-7, equal_nan=False)
    assert scans


@pytest.mark.parametrize(("clip_eigs", "rates"), [(False, [-1, 0.5]), (True, [-1, -1e-4])])
def test_clip_eigs_keeps_every_mode_from_growing(clip_eigs, rates):
    cell = jc.S5Cell(2, 2, clip_eigs=clip_eigs)
    params = jax.tree.map(lambda p: np.zeros(p.shape, p.dtype), jax.eval_shape(cell.init, KEY))
    params["lambda_real"] += [-1, 0.5]
    _, h = quick_jit(cell)(params, np.ones(2, np.complex64), XS[0, 0], dt=3.0)
    assert_allclose(h, np.exp(3 * np.array(rates)), rtol=1e-6)


@pytest.mark.slow
def test_the_initial_params():
    params = jax.device_get(quick_jit(jc.S5Cell(64, 64, blocks=4).init)(KEY))
    values = np.linalg.eigvals(hippo_normal(32))
    block = values[np.argsort(values.imag)[:16]]
    assert_allclose(params["lambda_real"] + 1j * params["lambda_imag"], np.tile(block, 4), 1e-6)
    steps = np.exp(params["log_step"])
    assert 0.001 <= steps.min() < 0.002 and 0.05 < steps.max() <= 0.1
    variances = [params[f"weight_{n}_{p}"].var() for n in ("ih", "ho") for p in ("real", "imag")]
    assert_allclose(variances, np.array([1, 1, 2, 2]) / 256, rtol=0.1)


def test_what_it_refuses():
    layer = jc.Recurrence(jc.S5Cell(2, 3))
    with pytest.raises(ValueError, match="times without t0 for S5Cell"):
        layer(jax.eval_shape(layer.init, KEY), None, XS, times=TIMES)
    with pytest.raises(ValueError, match="blocks to divide hidden_size=3, got 2"):
        jc.S5Cell(2, 3, blocks=2)
    with pytest.raises(ValueError, match=r"dt_min <= dt_max, got 1 and 0\.1"):
        jc.S5Cell(2, 3, dt_min=1)
    with pytest.raises(ValueError, match=r"blocks=1, .* overflows float16"):
        jc.S5Cell(2, 256).init(KEY, jnp.float16)
