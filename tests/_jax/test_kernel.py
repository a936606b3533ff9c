"""On either side of each of XLA's limits, a solve compiles and is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells._jax.kernel import can_mark


def times_ones(*shapes):
    """−y, by way of a product of matrices with these shapes."""
    return lambda y: (
        -(jnp.full(shapes[0], y) @ jnp.cos(jnp.full(shapes[1], y - y))).max() / shapes[1][0]
    )


@pytest.mark.parametrize(
    ("f", "marked"),
    [
        (lambda y: -jnp.cos(jnp.arange(4095) * (y - y)).mean() * y, True),
        (lambda y: -jnp.cos(jnp.arange(4096) * (y - y)).mean() * y, False),
        (times_ones((7, 7), (7, 7)), True),
        (times_ones((2, 8), (8, 2)), False),
        (times_ones((63, 64), (64,)), True),
        (times_ones((4096,), (4096,)), False),
        (lambda y: -jnp.zeros(3).at[jnp.array([0, 0])].add(y)[0] / 2, False),
        (lambda y: -jnp.sort(jnp.stack([y, 2 * y]))[0], False),
    ],
)
def test_only_plain_loops_become_one_kernel(f, marked):
    run = jax.jit(lambda y0: jc.solve(lambda t, y, _: f(y), y0, [0, 1], method=jc.Tsit5()).ys[-1])
    lowered = run.lower(1.0)
    assert ("xla_cpu_small_call" in lowered.as_text()) == (marked and can_mark())
    assert_allclose(lowered.compile()(1.0), np.exp(-1), rtol=1e-3)


@pytest.mark.slow
def test_unused_and_empty_arguments():
    def end(args):
        return jc.solve(lambda t, y, args: -args[0] * y, 1.0, [0, 1], args).ys[-1]

    gradient = jax.jit(jax.grad(end))((1.0, jnp.ones(3), jnp.ones(0)))
    assert_allclose(jnp.hstack(gradient), [-np.exp(-1), 0, 0, 0], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not can_mark(), reason="only jaxlib 0.10.2 needs the mark")
def test_both_passes_of_a_gradient_with_events_become_one_kernel():
    def end(gain):
        double = jc.Event(
            lambda t, y, _: y[0] - 0.5,
            lambda t, y, _: y.at[1].mul(gain).at[2].set(7.0).at[0].add(9.0),
        )
        return (
            jc.solve(lambda t, y, _: -y, jnp.ones(3), [0, 1], events=double, method=jc.Tsit5())
            .ys[-1]
            .sum()
        )

    lowered = jax.jit(jax.grad(end)).lower(2.0)
    assert lowered.as_text().count("xla_cpu_small_call") == 2
    assert_allclose(lowered.compile()(2.0), np.exp(-1), rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "known"),
    [
        ("", True),
        ("--xla_cpu_parallel_codegen_split_count=1", True),
        ("--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false", True),
        ("--xla_cpu_use_fusion_emitters=false --xla_cpu_use_onednn=true", False),
    ],
)
def test_no_mark_under_flags_whose_limits_are_unknown(flags, known, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert can_mark() == (known and jax.lib.__version__ == "0.10.2")
