"""`LinearCell` with states of any shape, and with keywords."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.layers.parallel import newton, run
from jaxcells.testing.compare import require_close
from jaxcells.testing.trial import quick_jit

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
XS = RNG.normal(size=(2, 6, 2)).astype(np.float32)
TIMES = RNG.uniform(0.1, 1, (2, 6)).cumsum(1)
MASK = np.array([[1, 1, 0, 1, 1, 0], [0, 1, 1, 1, 1, 1]], bool)
RESETS = np.array([[0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 0]], bool)


class Memory(jc.LinearCell):
    """A matrix whose rows decay at rates of their own, beside a complex scalar that turns."""

    def init_state(self, params):
        return {"h": jnp.ones((2, 2)), "z": jnp.ones((), jnp.complex64)}

    def coefficients(self, params, x, dt):
        a = {"h": jnp.exp(-dt * x**2)[:, None], "z": jnp.exp(1j * dt)}
        return a, {"h": jnp.outer(x, params["bias_ih"]), "z": x[0]}

    def output(self, params, h, x, *, gain=1.0):
        return gain * (h["h"] @ x + h["z"].imag)


def memory(bias, sample, gain):
    h, z, now, ys = np.ones((2, 2)), 1, 0, np.zeros((6, 2))
    for t in np.flatnonzero(MASK[sample]):
        x, dt, now = XS[sample, t].astype(float), TIMES[sample, t] - now, TIMES[sample, t]
        if RESETS[sample, t]:
            h, z, dt = np.ones((2, 2)), 1, 0
        h, z = np.diag(np.exp(-dt * x**2)) @ h + np.outer(x, bias), np.exp(1j * dt) * z + x[0]
        ys[t] = gain * (h @ x + z.imag)
    return ys, h, z


@pytest.fixture
def scans(monkeypatch):
    """The shape of each associative scan that is traced. Newton's method and the loop raise."""
    shapes, scan = [], run.affine_scan
    monkeypatch.delattr(newton, "states_before")
    monkeypatch.delattr(run, "scan")
    monkeypatch.setattr(
        run, "affine_scan", lambda a, *rest: shapes.append(a.shape) or scan(a, *rest)
    )
    return shapes


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_a_timed_pytree_state_with_padding_and_resets(parallel, scans):
    layer, gains = jc.Recurrence(Memory(2, 2), parallel=parallel), np.float32([2, -1])
    params, _ = jc.setup(KEY, layer)
    call = functools.partial(layer, mask=MASK, resets=RESETS, times=TIMES, t0=0.0)
    padded = np.where(MASK[..., None], XS, np.nan)
    ys, last = quick_jit(call)(params, None, padded, gain=jc.PerSample(gains))
    assert scans == [(6, 2, 2, 2), (6, 2)] * parallel
    expected = [memory(np.asarray(params["bias_ih"]), i, gains[i]) for i in range(2)]
    for got, wanted in zip((ys, last["h"], last["z"]), zip(*expected, strict=True), strict=True):
        assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "wrap",
    [jc.Residual, lambda cell: jc.MixedPrecision(jc.Residual(jc.Chain(jnp.tanh, cell)))],
    ids=["residual", "all three"],
)
def test_wrappers_keep_the_associative_scan(wrap, scans):
    layer = jc.Recurrence(wrap(jc.Chain(Memory(2, 2), jc.S5Cell(2, 3))), parallel=True)
    params = jax.eval_shape(layer.init, KEY)
    jax.eval_shape(functools.partial(layer, times=TIMES, t0=0.0), params, None, XS)
    assert scans == [(6, 2, 2, 2), (6, 2), (6, 2, 3)]


class Fading(jc.LinearCell):
    def coefficients(self, params, x, *, dt):
        return jnp.exp(-dt * params["bias_ih"] ** 2), dt * x


@pytest.mark.slow
def test_a_negative_dt_raises_or_spoils_only_its_own_sample_in_parallel(scans):
    layer, dt = jc.Recurrence(Fading(2, 2), parallel=True), np.float32([-0.5, 0.5])
    params, _ = jc.setup(KEY, layer)
    with pytest.raises(ValueError, match="dt to be 0 or more"):
        layer(params, None, XS, dt=dt)

    @quick_jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def last(params, dt, sample):
        return layer(params, None, XS[:, :3], mask=MASK[:, :3], dt=dt)[1][sample].sum()

    good, alone, (bad, (of_params, of_dt)) = (
        last(params, *rest) for rest in [(dt, 1), (abs(dt), 1), (dt, 0)]
    )
    jax.tree.map(functools.partial(assert_allclose, equal_nan=False), good, alone)
    assert np.isnan(bad) and np.isnan(of_params["bias_ih"]).all()
    assert np.isnan(of_dt).tolist() == [True, False]
    assert scans


def constant(state, a, b=0.0):
    class Constant(jc.LinearCell):
        def init_state(self, params):
            return state

        def coefficients(self, params, x):
            return a, b

    return Constant(2, 2)


@pytest.mark.parametrize(("state", "a"), [((2, 3), (3,)), ((2, 2), (2, 1)), ((3,), (3,)), ((), ())])
def test_the_jacobian_of_any_shape(state, a):
    a = RNG.normal(size=a).astype(np.float32)
    cell = constant(np.zeros(state, np.float32), a)
    params = {"weight_ih": XS[0, :2], "bias_ih": XS[0, 0]}
    got = jc.state_jacobian(cell, params, None, XS[0, 0])
    assert_allclose(got, np.diag(np.broadcast_to(a, state).ravel()))


def test_the_jacobian_follows_dt():
    params = {"weight_ih": XS[0, :2], "bias_ih": XS[0, 1]}
    got = jc.state_jacobian(Fading(2, 2), params, None, XS[0, 0], dt=0.3)
    assert_allclose(got, np.diag(np.exp(-0.3 * XS[0, 1] ** 2)), rtol=1e-6)


@pytest.mark.parametrize(
    ("state", "a", "error", "message"),
    [
        (np.ones((3, 3)), np.ones(3), ValueError, r"\(1, 3\) or \(3, 1\), got \(3,\).* ambiguous"),
        (np.ones((2, 3)), np.ones(2), ValueError, r"a of .* broadcasts to \(2, 3\), got \(2,\)"),
        (np.ones(3), np.ones((1, 3)), ValueError, r"broadcasts to \(3,\), got \(1, 3\)"),
        ({"h": np.ones(3)}, 0.5, TypeError, r"structure of the state, {'h': \(3,\)}, got \(\)"),
        (np.ones(3, int), 1, TypeError, "real or complex state, got int32"),
    ],
)
def test_coefficients_that_do_not_fit_the_state(state, a, error, message):
    cell = constant(state, a)
    with pytest.raises(error, match=message):
        jax.eval_shape(cell, jax.eval_shape(cell.init, KEY), None, XS[0, 0])


def test_one_array_is_not_taken_for_both_coefficients():
    class Single(jc.LinearCell):
        def coefficients(self, params, x):
            return x

    cell = Single(2, 2)
    with pytest.raises(TypeError, match=r"return \(a, b\), got .* shaped \(2,\)"):
        jax.eval_shape(cell, jax.eval_shape(cell.init, KEY), None, XS[0, 0])


def test_keywords_reach_only_the_methods_that_name_them():
    class Passing(Fading):
        def coefficients(self, params, x, **context):
            return super().coefficients(params, 2 * x, **context)

    class Blocking(Fading):
        def step(self, params, h, x):
            return super().step(params, h, x, dt=1.0)

    class Reading(jc.MinGRUCell):
        gates = 1

        def step(self, params, h, x, *, dt, **context):
            return context["gain"] * dt * x, h

    x = XS[0, 0]
    params = {"weight_ih": XS[0, :2], "bias_ih": x}
    assert_allclose(Passing(2, 2)(params, None, x)[0], 2 * x)
    assert_allclose(Reading(2, 2)(params, None, x, gain=2.0, dt=-1.0)[0], -2 * x)
    with pytest.raises(TypeError, match="'gain', but takes only dt"):
        Fading(2, 2)(params, None, x, gain=2.0)
    with pytest.raises(TypeError, match="'dt', but takes no keywords"):
        jc.MinGRUCell(2, 1)(params, None, x, dt=2.0)
    with pytest.raises(TypeError, match=r"'dt', which .* would not receive"):
        jc.Recurrence(Blocking(2, 2))(params, None, XS, dt=2.0)


@pytest.mark.slow
@pytest.mark.parametrize("flagged", [False, True])
def test_the_recipe_for_an_rg_lru_matches_transformers(flagged, scans):
    torch = pytest.importorskip("torch")
    gemma = pytest.importorskip("transformers.models.recurrent_gemma.modeling_recurrent_gemma")
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
    names = {"jax": jax, "jnp": jnp, "jc": jc}
    exec(re.search(r"^class RGLRU.*?\n\n\n", page, re.DOTALL | re.MULTILINE)[0], names)
    layer = jc.Recurrence(names["RGLRU"](6 + flagged, 6), parallel=True)

    rng, config = np.random.default_rng(1), {"lru_width": 6, "num_attention_heads": 2}
    module = gemma.RecurrentGemmaRglru(gemma.RecurrentGemmaConfig(**config))
    for param in module.parameters():
        param.data = torch.tensor(rng.normal(size=param.shape) - 1, dtype=torch.float32)
    xs = torch.tensor(rng.normal(size=(2, 5, 6)), dtype=torch.float32, requires_grad=True)
    positions = np.array([[0, 1, 2, 0, 1], [3, 4, 0, 1, 2]]) + (not flagged)
    ys = module(xs, torch.tensor(positions))
    ys.sin().sum().backward()
    params = {name: p.detach().numpy() for name, p in module.named_parameters()}
    gradients = {name: p.grad.numpy() for name, p in module.named_parameters()}

    def run(params, xs):
        return layer(params, None, jnp.dstack([xs, positions == 0]) if flagged else xs)[0]

    @quick_jit
    def ours(params, xs):
        ys, pullback = jax.vjp(run, params, xs)
        return ys, *pullback(jnp.cos(ys))

    expected = ys.detach().numpy(), gradients, xs.grad.numpy()
    require_close(ours(params, xs.detach().numpy()), expected, 1e-5)
    assert scans == [(5, 2, 6)]
