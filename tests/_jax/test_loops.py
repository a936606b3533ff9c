"""What is the same in every step is computed once, and a gradient does not keep it for each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells._jax import loops
from jaxcells._jax.jaxprs import equations

SIZE, STEPS = 64, 100


class Substeps(jc.Cell):
    """Its weights are prepared inside a call, inside a loop of its own."""

    input_size = SIZE

    def init(self, key, dtype=jnp.float32):
        return {"weight": jax.random.normal(key, (SIZE, SIZE), dtype) / SIZE}

    def init_state(self, params):
        return jnp.zeros(SIZE)

    def step(self, params, h, x):
        @jax.jit
        def substep(weight, h):
            return jnp.tanh((weight - weight.T) * (1 - jnp.eye(SIZE)) @ h + x)

        h = jax.lax.fori_loop(0, 2, lambda _, h: substep(params["weight"], h), h)
        return h, h


def over_sequence(layer):
    return layer, lambda params, xs: layer(params, None, xs)[0]


RNN = jc.RNNCell(SIZE, SIZE)
LOOPS = {
    "own": over_sequence(jc.Recurrence(Substeps())),
    "narrow": over_sequence(jc.MixedPrecision(jc.Recurrence(RNN))),
    "rollout": (RNN, lambda params, xs: jc.rollout(RNN, params, None, xs[:, 0], steps=STEPS)[0]),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_gradient_keeps_no_weights_for_each_step(name):
    layer, outputs = LOOPS[name]
    params = jax.eval_shape(layer.init, jax.random.key(0))
    gradient = jax.jit(jax.grad(lambda params, xs: outputs(params, xs).sum()))
    program = gradient.lower(params, np.ones((2, STEPS, SIZE), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < STEPS * SIZE**2 * 2


def test_nested_loops_agree_with_lax_and_keep_only_what_changes():
    def total(scan, a, xs):
        def outer(h, x):
            def inner(h, y):
                return jax.jit(lambda h, a: jnp.sin(a) * h + jnp.exp(x) * y)(h, a), h

            return jax.lax.scan(inner, h, xs, reverse=True)

        last, each = scan(outer, 1.0, xs)
        return last + (each @ xs).sum()

    args = 0.3, np.float32([0.1, -0.4, 0.7])
    with jax.checking_leaks():
        traced = jax.make_jaxpr(total, static_argnums=0)(loops.scan, *args)
    bodies = [e.params["jaxpr"] for e in equations(traced) if e.primitive.name == "scan"]
    names = [{e.primitive.name for e in body.eqns} & {"sin", "exp"} for body in (traced, *bodies)]
    assert names == [{"sin"}, {"exp"}, set()]
    both = jax.jit(jax.value_and_grad(total, (1, 2)), static_argnums=0)
    found, expected = (
        np.hstack(jax.tree.leaves(both(s, *args))) for s in (loops.scan, jax.lax.scan)
    )
    assert_allclose(found, expected, rtol=1e-6)


def test_the_gradient_of_a_weight_cast_to_16_bits_is_summed_in_32():
    def total(weight):
        def step(carry, x):
            return carry, (weight.astype(jnp.bfloat16) * x).astype(jnp.float32)

        return loops.scan(step, None, jnp.ones(1024, jnp.bfloat16))[1].sum()

    assert jax.jit(jax.grad(total))(np.float32(1)) == 1024  # In bfloat16 the sum stalls at 256.


def test_an_effect_stays_in_every_step():
    calls = []
    loops.scan(lambda *_: (jax.debug.callback(lambda: calls.append(1)), None), None, None, length=3)
    jax.effects_barrier()
    assert len(calls) == 3
