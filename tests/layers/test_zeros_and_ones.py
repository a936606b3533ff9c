"""`mask` and `resets` as numbers: 0 and 1 are booleans, and any other value fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.testing import is_fused
from jaxcells.testing.trial import quick_jit
from tests.core.helpers import Leaky, assert_close, normal, random_params

CELL, XS = Leaky(2, 2), normal(3, 4, 2)
RNN, PARAMS = jc.Recurrence(CELL), random_params(CELL)
GIVEN = {
    "mask": np.array([[1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 0]], bool),
    "resets": np.array([[0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 1, 0]], bool),
}


def numbers(dtype=np.float32):
    return {name: value.astype(dtype) for name, value in GIVEN.items()}


@pytest.mark.parametrize("dtype", [np.uint8, int, float, jnp.bfloat16, np.complex64])
def test_any_dtype_is_taken_from_the_host_and_from_a_device(dtype):
    expected = RNN(PARAMS, None, XS, **GIVEN)
    with jax.numpy_dtype_promotion("strict"):
        for given in numbers(dtype), jax.tree.map(jnp.asarray, numbers(dtype)):
            assert_close(RNN(PARAMS, None, XS, **given), expected, 0)


@pytest.mark.parametrize("name", GIVEN)
@pytest.mark.parametrize("value", [2, -1, 0.5, np.nan, -np.inf, 2**32, 1 + 1e-12])
def test_another_concrete_value_raises_even_inside_jit(name, value):
    given = numbers(type(value))
    given[name][1, 2] = value
    with pytest.raises(ValueError, match=rf"{name} to hold only 0 and 1, got {value} at \(1, 2\)"):
        jax.jit(lambda xs: RNN(PARAMS, None, xs, **given))(XS)


def test_what_is_no_number_is_refused():
    with pytest.raises(TypeError, match="mask to be booleans, or 0 and 1, got <U1"):
        RNN(PARAMS, None, XS, mask=np.full((3, 4), "1"))


def test_resets_may_hold_anything_at_a_dropped_step():
    def run(given):
        return RNN(PARAMS, None, XS, lengths=[4, 3, 4], **given)

    given = numbers()
    given["resets"][0, 2], given["resets"][1, 3] = np.nan, -1
    for call in run, quick_jit(run):
        assert_close(call(given), run(GIVEN))


def flax_convolution():
    from flax import linen

    from jaxcells.interop.flax import as_layer

    return as_layer(linen.Conv(2, (2,), padding="CAUSAL"), (None, 2))


MODELS = {
    "scan": lambda: RNN,
    "parallel": lambda: jc.Recurrence(jc.MinGRUCell(2, 2), parallel=True),
    "fused": lambda: jc.Recurrence(jc.GRUCell(2, 2), fused=True),
    "both directions": lambda: jc.Bidirectional(CELL),
    "time first, with stamps": lambda: jc.Bidirectional(CELL, time_major=True),
    "chain": lambda: jc.Chain(jc.Dense(2, 2), jc.MixedPrecision(RNN)),
    "flax": flax_convolution,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_another_traced_value_fails_its_own_sample_alone(kind, request):
    if kind == "fused":
        request.getfixturevalue("compiler")
    model, names = MODELS[kind](), ["mask"] if kind == "flax" else [*GIVEN]
    params, timed = random_params(model), "stamps" in kind

    def turned(a):
        return a.swapaxes(0, 1) if timed else a

    def loss(params, given, counted):
        context = {name: turned(given[name]) for name in names}
        context |= {"times": np.arange(4)} if timed else {}
        ys = turned(model(params, None, turned(XS), **context)[0])
        return jnp.where(counted[:, None, None], ys, 0).sum(), ys

    run, others = quick_jit(jax.grad(loss, has_aux=True)), np.array([True, False, True])
    gradient, ys = run(params, GIVEN, others)
    assert_close(run(params, numbers(), others), (gradient, ys))
    for name in names:
        given = numbers()
        given[name][1, 2] = 0.5
        masked, failed = run(params, given, others)
        assert np.isnan(failed[1]).all()
        assert_close((masked, failed[::2]), (gradient, ys[::2]))
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(run(params, given, ~others)[0]))
    assert kind != "fused" or is_fused(loss, params, numbers(), others)


def test_only_traced_numbers_pay_for_the_check():
    def is_checked(function, *args):
        return "jaxcells_spoilt" in str(jax.make_jaxpr(function)(*args))

    def run(given):
        return jc.Bidirectional(CELL)({"forward": PARAMS, "backward": PARAMS}, None, XS, **given)

    assert is_checked(run, numbers())
    assert not is_checked(run, GIVEN)
    assert not is_checked(lambda: run(numbers()))


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True])
def test_sharded_numbers(manual):
    def run(xs, given):
        return jc.Bidirectional(CELL)({"forward": PARAMS, "backward": PARAMS}, None, xs, **given)

    expected = run(XS, GIVEN)
    if manual:
        run = jax.shard_map(run, in_specs=P("batch"), out_specs=P("batch"))
    mesh = jax.make_mesh((3,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:3])
    with jax.set_mesh(mesh):
        result = quick_jit(run)(*jax.device_put((XS, numbers()), NamedSharding(mesh, P("batch"))))
    assert_close(jax.device_get(result), expected)
