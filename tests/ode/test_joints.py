"""Where features meet: seeded combinations, on a problem with a closed form.

In the elapsed time s, y′ = −k y + 1 + u(s) + ½[s > τ] + [y < θ], with u a path that holds. A dose
adds to y, and where y rises through a level it drops. Between those, y is an exponential.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

#                  k    θ     τ     knot  dose  level
POINT = np.array([0.4, 0.55, 0.83, 1.21, 0.47, 0.95])
SAVES = np.array([0.2, 1.0, 2.0])
DOSE, DROP, INPUT = 0.07, 0.7, 0.6
FEATURES = "dae", "event", "jump", "path", "switch", "timer", "sparse", "backwards", "vmap"
SEEDS = range(0, 10)  # They draw every pair of features
METHODS = jc.Tsit5(), jc.Rodas4(), jc.Rodas5P()


def drawn(seed):
    rng = np.random.default_rng(seed)
    on = [name for name in FEATURES if rng.random() < 0.5]
    method = METHODS[rng.integers("dae" in on or "sparse" in on, 3)]
    mode = ("jvp", "grad", "grad", "value", "second")[seed % 5]
    return pytest.param(set(on), method, mode, id="-".join([mode, type(method).__name__, *on]))


def exact(on, p):
    k, theta, tau, knot, dose, level = p
    y, s, ys, below = 0.0, 0.0, [], True
    for end in sorted([*SAVES, tau, knot, dose]):
        while True:
            rate = 1 + ("timer" in on) * (s >= tau) / 2 + ("path" in on) * (s >= knot) * INPUT
            rest = (rate + ("switch" in on) * below) / k
            ahead = [x for x, due in ((theta, below), (level, "event" in on and y < level)) if due]
            target = min(ahead, default=np.inf)
            wait = np.log((rest - y) / (rest - target)) / k if target < rest else np.inf
            if s + wait > end:
                break
            s, y = s + wait, target - DROP * (target == level)
            below = y < theta
        y, s = rest + (y - rest) * np.exp(-k * (end - s)), end
        y += DOSE * ("jump" in on and end == dose)
        below = y < theta
        ys += [y] if end in SAVES else []
    return np.array(ys)


def solved(on, method, p):
    k, theta, tau, knot, dose, level = p
    sign = -1 if "backwards" in on else 1
    held = jnp.array([0, INPUT])
    path = jc.Path(jnp.stack([0, knot]), held, kind="hold")

    def read(y):  # In a DAE, switches and events see y through the algebraic variable.
        return y[1] / 2 if "dae" in on else y[0]

    def f(t, y, _):
        rate = 1 - k * y[0]
        rate += path(sign * t) if "path" in on else 0
        rate += jnp.where(sign * t > tau, 0.5, 0) if "timer" in on else 0
        rate += jnp.where(read(y) < theta, 1.0, 0) if "switch" in on else 0
        return jnp.stack([sign * rate, 2 * y[0] - y[1] if "dae" in on else 0 * y[1]])

    options, events = {"method": method, "rtol": 1e-7, "atol": 1e-9}, []
    if "event" in on:
        events += [jc.Event(lambda t, y, _: read(y) - level, lambda t, y, _: y.at[0].add(-DROP))]
    if "jump" in on:
        events += [jc.Jumps(sign * dose[None], lambda t, y, _, i: y.at[0].add(DOSE))]
    options |= {"mass_matrix": [1, 0]} if "dae" in on else {}
    options |= {"jac_sparsity": np.tri(2, dtype=bool) | ("dae" in on)} if "sparse" in on else {}
    return jc.solve(f, jnp.zeros(2), sign * SAVES, t0=0.0, events=events, **options).ys[:, 0]


def differenced(function, direction, h=1e-4):
    return lambda p: (function(p + h * direction) - function(p - h * direction)) / (2 * h)


@pytest.mark.parametrize(("on", "method", "mode"), list(map(drawn, SEEDS)))
def test_a_combination_is_right_or_refused(on, method, mode):
    direction, weights = np.array([1, -0.7, 0.5, 0.8, -0.6, 0.9]), np.array([0.5, -1, 2])

    def ours(p):
        return solved(on, method, p) @ weights

    def theirs(p):
        return exact(on, p) @ weights

    def along(function):
        return lambda p: jax.jvp(function, (p,), (direction,))[1]

    got, expected = {
        "value": (ours, theirs),
        "jvp": (along(ours), differenced(theirs, direction)),
        "grad": (jax.grad(ours), lambda p: [differenced(theirs, e)(p) for e in np.eye(6)]),
        "second": (along(along(ours)), differenced(differenced(theirs, direction), direction)),
    }[mode]
    points = np.stack([POINT, 1.03 * POINT][: 1 + ("vmap" in on)])
    values = jax.jit(jax.vmap(got))(points) if "vmap" in on else jax.jit(got)(POINT)[None]
    may_refuse = mode == "second" and on & {"switch", "timer"}
    for value, point in zip(values, points, strict=True):
        if not (may_refuse and np.isnan(value)):
            assert_allclose(value, expected(point), rtol=2e-3, atol=2e-4)


def test_every_pair_of_features_is_drawn():
    cases = [drawn(seed).values[0] for seed in SEEDS]
    assert all(any({a, b} <= on for on in cases) for a, b in itertools.combinations(FEATURES, 2))
