"""Every function that an update may use, in a CPU kernel, on ordinary and on extreme numbers."""

import collections
import functools
import itertools
import os
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcells as jc
from jaxcells._jax.terms import FUNCTIONS
from jaxcells.cells.gated import equations_of
from jaxcells.fused import kernels
from jaxcells.testing.trial import quick_jit

BINARY = {"add", "atan2", "div", "eq", "le", "lt", "max", "min", "mul", "ne", "pow", "rem", "sub"}
OTHERS = {
    "round_away": lambda x, y: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_even": lambda x, y: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lambda x, y: jnp.where(x > y, x, -y),
}
NAMES = sorted({*FUNCTIONS, *OTHERS})
# Several cells, because a compiler's time grows faster than the code.
GROUPS = [tuple(NAMES[start::2]) for start in range(2)]
TINY, ULP = np.finfo(np.float32).tiny, np.finfo(np.float32).eps
FLAGS = ["", "-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else [""]


def apply(name, x, y):
    if name in OTHERS:
        return OTHERS[name](x, y)
    return getattr(lax, name)(*(x, y)[: 1 + (name in BINARY)]).astype(x.dtype)


@functools.cache
def cell_of(names):
    """Each function has its own parts of the state, so no NaN of one reaches another."""
    seconds = [f"{name}_y" for name in names if name in BINARY | {"select"}]

    class Functions(jc.GatedCell):
        gates, state_type = 1, collections.namedtuple("Parts", ["h", *names, *seconds])

        def update(self, params, state, from_x, from_h):
            parts = state._asdict()
            return state._replace(**{n: apply(n, parts[n], parts.get(f"{n}_y")) for n in names})

    return Functions(1, 19)


@functools.cache
def numbers():
    """Pairs of arguments, as `(2, samples, units)`."""
    rng = np.random.default_rng(0)
    sizes = [0, 1e-30, 1e-8, 0.5, 1, 1.5, 2, 2.5, 3, 17, 50, 87, 88.5, 89, 110, 2**23 - 0.5, 1e30]
    special = [np.nan, *(sign * size for size in [*sizes, np.inf] for sign in (1.0, -1.0))]
    pairs = [
        np.transpose(list(itertools.product(special, repeat=2))),
        rng.uniform(-1, 1, (2, 2000)),
        rng.uniform(-10, 10, (2, 2000)),
        rng.uniform(-87, 87, (2, 2000)),
        rng.choice([-1, 1], (2, 2000)) * 10 ** rng.uniform(-18, 18, (2, 2000)),
    ]
    joined = np.concatenate(pairs, 1).astype(np.float32)
    return joined[:, : joined.shape[1] // 19 * 19].reshape(2, -1, 19)


@functools.cache
def results(names, compiler):
    """The state after a step, and its gradient; by the scan if there is no compiler."""
    cell, (x, y) = cell_of(names), numbers()
    layer = jc.Recurrence(cell, fused=compiler is not None)
    params = cell.init(jax.random.key(0), jnp.float32)
    parts = (y if name.endswith("_y") else x for name in cell.state_type._fields[1:])
    xs = np.zeros((len(x), 1, 1), np.float32)

    def run(state):
        last, pullback = jax.vjp(lambda state: layer(params, state, xs)[1], state)
        # A second argument is also handed on, and a cotangent there would be added to its slope.
        ones = (jnp.full_like(x, not name.endswith("_y")) for name in last._fields)
        return last._asdict(), pullback(cell.state_type(*ones))[0]._asdict()

    with pytest.MonkeyPatch.context() as patch:
        if compiler:
            patch.setenv("CXX", compiler)
        # The check of a new kernel takes longer than all of these tests, which replace it.
        patch.setattr(kernels, "_compare", lambda *_: None)
        return jax.device_get(quick_jit(run)(cell.state_type(np.zeros_like(x), *parts)))


def fused_and_scanned(name, flags):
    (names,) = (group for group in GROUPS if name in group)
    return results(names, f"{os.environ.get('CXX', 'c++')} {flags}"), results(names, None)


def assert_near(got, expected, relative, absolute):
    """NaN and infinities must be the same."""
    wrong = ~np.isclose(got, expected, relative, absolute, equal_nan=True)
    cases = np.stack([*numbers(), got, expected], -1)[wrong]
    assert not wrong.any(), f"{len(cases)} of (x, y, got, expected), such as\n{cases[:6]}"


def test_the_cells_use_every_function():
    used = {term.name for names in GROUPS for term in equations_of(cell_of(names)).pullback.terms}
    assert used >= set(NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("name", NAMES)
def test_a_value_is_right_to_a_few_ulp(name, flags):
    (values, _), (scanned, _) = fused_and_scanned(name, flags)
    with jax.enable_x64(True), np.errstate(over="ignore"):
        exact = np.asarray(apply(name, *jnp.asarray(numbers(), jnp.float64))).astype(np.float32)
    assert_near(values[name], exact, 4 * ULP, 2 * TINY)
    assert_near(values[name], scanned[name], 1e-4, 2 * TINY)


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_is_that_of_the_scan(name, flags):
    (_, slopes), (_, scanned) = fused_and_scanned(name, flags)
    # These slopes are differences of numbers near 1.
    absolute = 8 * ULP if name in ("expm1", "logistic", "tanh") else 1e-30
    for part in {name, f"{name}_y"} & set(slopes):
        assert_near(slopes[part], scanned[part], 1e-4, absolute)
