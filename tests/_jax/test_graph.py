"""What is read from a function does not depend on how JAX wraps its parts.

CI also runs this with `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3` switched on.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcells as jc
from jaxcells._jax.program import Program
from jaxcells._jax.smooth import not_known_smooth

TY = frozenset("ty")


def program(f):
    return Program(lambda _, t, y: f(t, y), [], (jnp.zeros(()), jnp.zeros(3)), [])


def with_rule(slope):
    function = jax.custom_jvp(lambda x: lax.reduce_precision(x, 5, 5))
    function.defjvp(lambda x, dx: (function(*x), slope * dx[0]))
    return function


def coarse(x):
    return lax.nextafter(x, 2 * x)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda t, y: jnp.linalg.solve(jnp.outer(y, y), jnp.fft.fft(y).real), []),
        (lambda t, y: jnp.convolve(jnp.sort(y), jax.nn.gelu(y), "same") * jnp.floor(t), []),
        (lambda t, y: jnp.einsum("i,j->j", y, jax.nn.softmax(y)).at[1].add(t), []),
        (lambda t, y: with_rule(1)(y) + lax.stop_gradient(coarse(y)) + coarse(jnp.ones(3)), []),
        (lambda t, y: jax.checkpoint(coarse)(y), ["nextafter"]),
        (lambda t, y: lax.fori_loop(0, 99, lambda _, y: coarse(y), y), ["nextafter"]),
        (lambda t, y: y * lax.bitcast_convert_type(t, jnp.int32), ["bitcast_convert_type"]),
        (lambda t, y: y[jnp.argsort(y)], ["sort"]),
    ],
)
def test_what_is_not_known_to_be_smooth(f, expected):
    assert [node.name for node in not_known_smooth(program(f).graph, TY)] == expected


def test_programs_compare_by_their_operations_and_rules():
    def of(slope):
        return program(lambda t, y: jax.checkpoint(lambda y: with_rule(slope)(jax.nn.relu(y)))(y))

    assert of(1) == of(1) != of(2)
    assert of(1).traits.own_rule == {"y"}
    assert not program(lambda t, y: jax.nn.relu(y)).traits.own_rule


@pytest.mark.slow
def test_a_relu_cell_is_fused():
    layer = jc.Recurrence(jc.RNNCell(2, 3, activation=jax.nn.relu), fused=True)
    params, state = jc.setup(jax.random.key(0), layer)
    assert "jaxcells_operation" in str(jax.make_jaxpr(layer)(params, state, jnp.ones((1, 4, 2))))


@pytest.mark.slow
def test_a_switch_inside_a_checkpoint():
    def end(k):  # y′ = k while y < 1, then 1; so y(2) = 3 − 1/k.
        f = jax.checkpoint(lambda t, y, k: jnp.where(y < 1, k, 1))
        return jc.solve(f, 0.0, [0, 2], k, method=jc.Tsit5()).ys[-1]

    np.testing.assert_allclose(jax.grad(end)(2.0), 0.25, rtol=1e-2)
