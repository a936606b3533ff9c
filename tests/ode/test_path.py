"""`Path` on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicHermiteSpline, interp1d

import jaxcells as jc

KINDS = ["hold", "linear", "cubic"]


def samples(size):
    """Channels that are whole, have holes, and miss both ends."""
    rng = np.random.default_rng(size)
    times, values = rng.uniform(0.2, 1, size).cumsum(), rng.normal(size=(size, 3))
    values[[2, 3, 5], 1] = values[[0, 1, -1], 2] = np.nan
    return times, values


def by_scipy(times, values, kind, t, order):
    times, values = times[~np.isnan(values)], values[~np.isnan(values)]
    held, slopes = np.clip(t, times[0], times[-1]), np.diff(values) / np.diff(times)
    if kind == "hold":
        return interp1d(times, values, "previous")(held) * (1 - order)
    if kind == "linear":
        slope = interp1d(times, np.append(slopes, slopes[-1]), "previous")(held)
        return slope * (held == t) if order else np.interp(t, times, values)
    spline = CubicHermiteSpline(times, values, np.append(slopes[0], slopes))
    return spline(held, order) * ((held == t) | (order == 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size", "padding"),
    [("hold", 8, 0), ("hold", 64, 0), ("linear", 8, 0), ("cubic", 8, 0), ("cubic", 40, 2)],
)
def test_against_scipy(kind, size, padding, x64):
    times, values = samples(size)
    t = np.linspace(-1, times[-1] + 1, 200 + size)
    t[:size], t[-2:] = times, (-np.inf, np.inf)
    path = jc.Path(
        np.append(times, [np.nan, -np.inf][:padding]),
        np.vstack([values, np.full((padding, 3), np.inf)]),
        kind=kind,
    )
    for order, got in enumerate((path(t), path.derivative(t))):
        expected = np.stack([by_scipy(times, v, kind, t, order) for v in values.T], 1)
        if order:
            expected[size - 2, 2] = 0  # That channel holds from here on.
        assert_allclose(got, expected, atol=1e-12)
    assert_array_equal(path.times, np.append(times, [np.inf] * padding))


@pytest.mark.slow
def test_against_diffrax(x64):
    diffrax = pytest.importorskip("diffrax")
    times, values = samples(8)
    t = np.linspace(times[0], times[-1], 208)
    linear = diffrax.LinearInterpolation(times, diffrax.linear_interpolation(times, values))
    cubic = diffrax.CubicInterpolation(times, diffrax.backward_hermite_coefficients(times, values))
    # Diffrax has its own rules for missing ends and, in a cubic, for holes.
    for kind, peer, channels in (("linear", linear, 2), ("cubic", cubic, 1)):
        path, peer = jc.Path(times, values, kind=kind), jax.tree.map(jnp.asarray, peer)
        for ours, theirs in ((path, peer.evaluate), (path.derivative, peer.derivative)):
            assert_allclose(ours(t)[:, :channels], jax.vmap(theirs)(t)[:, :channels], atol=1e-12)


@pytest.mark.slow
def test_derivatives_with_holes_and_padding(x64):
    times, values = samples(8)
    t = np.array([-1, *(times[1:] - 0.1), 99])

    @jax.jit
    def at(t, times, values):
        values = jnp.pad(values, ((0, 1), (0, 1)), constant_values=np.nan)
        return jc.Path(jnp.append(times, np.nan), values, kind="cubic")(t)[:, :3]

    check_grads(at, (t, times, values), order=1, modes=["rev"], eps=1e-6)
    slope = jax.jvp(lambda t: at(t, times, values), (t,), (np.ones_like(t),))[1]
    assert_allclose(slope, jc.Path(times, values, kind="cubic").derivative(t), atol=1e-12)


@pytest.mark.slow
def test_built_inside_or_outside_of_jit_and_vmap():
    times = jnp.array([[0, 1, 3], [0, 2, np.inf], [1, 0, 2], [0, np.nan, 1]])
    values, expected = jnp.tile(jnp.array([0.0, 2, 0]), (4, 1)), [1.5, 1.5, np.nan, np.nan]
    paths = jax.vmap(jc.Path)(times, values)
    assert_allclose(jax.jit(jax.vmap(lambda path: path(1.5)))(paths), expected)
    assert_allclose(jax.jit(jax.vmap(lambda *a: jc.Path(*a)(1.5)))(times, values), expected)
    with pytest.raises(ValueError, match=r"got a batch with times of shape \(4, 3\)"):
        paths(1.5)


@pytest.mark.slow
def test_a_repeated_time_is_a_jump():
    times, values, t = [0, 1, 1, 2], [0, 1, 5, 6], np.array([0.5, 1, 1.5, 2])
    assert_allclose(jc.Path(times, values, kind="hold")(t), [0, 5, 5, 6])
    for kind in ("linear", "cubic"):
        assert_allclose(jc.Path(times, values, kind=kind)(t), [0.5, 5, 5.5, 6])


@pytest.mark.parametrize("kind", KINDS)
def test_one_sample_an_empty_channel_and_a_nan_time(kind):
    path, t = jc.Path([2], [[3, np.nan]], kind=kind), np.array([0, 2, 5, np.nan])
    assert_array_equal(path(t), [[3, np.nan]] * 3 + [[np.nan] * 2])
    assert_array_equal(path.derivative(t), [[0, np.nan]] * 3 + [[np.nan] * 2])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.complex64])
def test_shapes_and_dtypes(dtype):
    def results(values):
        path = jc.Path(np.arange(4), values, kind="cubic")
        return path(1), path.derivative(np.zeros((5, 6), dtype=jnp.finfo(dtype).dtype))

    one, many = jax.eval_shape(results, jnp.zeros((4, 2, 3), dtype))
    assert (one.shape, many.shape) == ((2, 3), (5, 6, 2, 3)) and one.dtype == many.dtype == dtype


@pytest.mark.parametrize(
    ("times", "values", "kind", "error", "message"),
    [
        ([0, 1], [0, 1], "spline", ValueError, "kind must be one of"),
        ([0, 1], [0, 1, 2], "hold", ValueError, r"got \(2,\) and \(3,\)"),
        ([[0, 1]], [[0, 1]], "hold", ValueError, "use jax.vmap"),
        ([], [], "hold", ValueError, "T ≥ 1"),
        ([0, 2, 1], [0, 1, 2], "hold", ValueError, "got 2 and then 1 at index 2"),
        ([0, np.nan, 1], [0, 1, 2], "hold", ValueError, "any padding at the end"),
        ([np.nan], [0], "hold", ValueError, "at least one finite time"),
        ([1j], [0], "hold", TypeError, "times to be real numbers"),
        ([0], ["a"], "hold", TypeError, "values to be numbers"),
        (1.7e9 + np.arange(3.0), [0, 1, 2], "hold", ValueError, "Subtract an origin"),
        (2**30 + 1024 * np.arange(3), [0, 1, 2], "hold", ValueError, "float32 resolves"),
    ],
)
def test_errors(times, values, kind, error, message):
    with pytest.raises(error, match=message):
        jc.Path(times, values, kind=kind)


@pytest.mark.slow
def test_large_stamps():
    stamps = 1_700_000_000 + np.arange(3)
    assert np.isnan(jax.jit(lambda times: jc.Path(times, [0, 1, 2])(0.0))(stamps))
    assert jc.Path(10**12 * np.arange(3), [0, 1, 2])(10**12) == 1
    with jax.enable_x64(True):
        assert jc.Path(stamps, [0, 1, 2])(1.7e9 + 1.25) == 1.25
