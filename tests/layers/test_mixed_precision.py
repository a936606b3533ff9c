"""Products take 16-bit operands, and nothing else is rounded."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.testing import check_cell
from jaxcells.testing.trial import quick_jit
from tests.core.helpers import assert_close, normal, random_params

CELL, XS = jc.RNNCell(6, 8), normal(4, 5, 6)
PARAMS = random_params(CELL)


def rounded(array, dtype=jnp.bfloat16):
    return np.asarray(array, np.float32).astype(dtype).astype(float)


def elman(xs, dtype=jnp.bfloat16):
    h, ys = np.zeros((len(xs), 8)), []
    for x in xs.swapaxes(0, 1):
        pairs = (x, PARAMS["weight_ih"]), (h, PARAMS["weight_hh"])
        products = sum(rounded(a, dtype) @ rounded(weight, dtype).T for a, weight in pairs)
        ys.append(h := np.tanh(products + PARAMS["bias_ih"] + PARAMS["bias_hh"]))
    return np.stack(ys, 1)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (jc.Recurrence(jc.MixedPrecision(CELL)), jnp.bfloat16),
        (jc.MixedPrecision(jc.Recurrence(CELL, checkpoint=True)), jnp.bfloat16),
        (jc.MixedPrecision(jc.Recurrence(CELL), jnp.float16), jnp.float16),
    ],
    ids=["inside", "outside", "float16"],
)
@pytest.mark.parametrize("batch", [1, 4])
def test_only_the_operands_are_rounded(model, dtype, batch):
    with jax.default_matmul_precision("highest"):  # The wrapper outranks the setting.
        ys, state = jax.jit(model)(PARAMS, None, XS[:batch])
    assert ys.dtype == state.dtype == jnp.float32
    assert_close(ys, elman(XS[:batch], dtype))
    assert abs(ys - elman(XS[:batch], np.float32)).max() > 1e-4


def test_a_memory_does_not_stall():
    cell = jc.LSTMCell(1, 1)
    params = jax.tree.map(np.zeros_like, random_params(cell, jnp.bfloat16))
    params["bias_ih"][1:3] = 20, 0.125
    xs = np.zeros((1000, 1), jnp.bfloat16)
    assert jc.Recurrence(cell)(params, None, xs)[1].c == 16
    c = jc.Recurrence(jc.MixedPrecision(cell))(params, None, xs)[1].c
    assert_close(c[0], 1000 * np.tanh(0.125) / 2, 2e-5)


@pytest.mark.slow
def test_derivatives_are_float32_and_near_the_exact_ones():
    def derivatives(model):
        def loss(params):
            return jnp.sin(model(params, None, XS, lengths=np.array([5, 2, 3, 0]))[0]).sum()

        return quick_jit(lambda p: jax.jvp(jax.value_and_grad(loss), (p,), (p,)))(PARAMS)

    got, exact = (derivatives(jc.Recurrence(c)) for c in (jc.MixedPrecision(CELL), CELL))
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {np.dtype(np.float32)}
    for a, b in zip(got, exact, strict=True):  # First derivatives, then second ones.
        a, b = (ravel_pytree(each)[0] for each in (a, b))
        assert 0 < np.linalg.norm(a - b) < 4 * jnp.finfo(jnp.bfloat16).eps * np.linalg.norm(b)


def test_float16_loses_no_small_gradient():
    def gradient(layer):
        return quick_jit(jax.grad(lambda p: 1e-12 * layer(p, None, XS[0])[0].sum()))(PARAMS)

    got, exact = gradient(jc.MixedPrecision(CELL, jnp.float16)), gradient(CELL)
    assert_close(1e12 * got["weight_ih"], 1e12 * exact["weight_ih"], 4 * jnp.finfo(jnp.float16).eps)


def test_a_gpu_is_given_bfloat16_in_every_product_of_a_gradient():
    model = jc.Chain(jc.Dense(6, 6), jc.Recurrence(CELL))
    mixed, params = jc.MixedPrecision(model), random_params(model)
    traced = jax.jit(jax.grad(lambda p: mixed(p, None, XS)[0].sum())).trace(params)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall("stablehlo.dot_general.*", text)
    assert len(products) >= 7
    assert all(re.search(r"\(tensor<\S*bf16>, tensor<\S*bf16>\)", line) for line in products)


def test_a_chain_sees_through_it_which_steps_are_padding():
    inner = jc.MixedPrecision(jc.Chain(jc.Recurrence(CELL, time_major=True)))
    xs, lengths = XS[:, :4].copy(), np.array([4, 1, 4, 4])
    xs[1:, 1] = np.nan
    ys, _ = jc.Chain(jc.Dropout(0), inner)(
        {"layer_1": {"layer_0": PARAMS}}, None, xs, lengths=lengths
    )
    assert_close(ys[:, 2], elman(xs[None, :, 2])[0])


def test_a_convolution_of_ones_own_is_narrowed():
    kernel, x = normal(1, 1, 3, seed=1), normal(1, 1, 6)
    layer = jc.MixedPrecision(jc.Chain(lambda x: jax.lax.conv(x, kernel, (1,), "VALID")))
    expected = np.correlate(rounded(x).ravel(), rounded(kernel).ravel())
    assert_close(layer({}, None, x)[0].ravel(), expected)


def test_a_solve_keeps_float32():
    layer = jc.NeuralODE(jc.Dense(6, 6), method=jc.Tsit5(), fixed_steps=1)
    params = random_params(layer)
    both = quick_jit(
        lambda x: [each(params, None, x)[0] for each in (layer, jc.MixedPrecision(layer))]
    )
    assert_close(*both(XS[0]))


@pytest.mark.parametrize("manual", [False, True])
def test_a_sharded_batch_stays_so(manual):
    def run(params, xs):
        return jc.Recurrence(jc.MixedPrecision(CELL))(params, None, xs)[0]

    if manual:
        run = jax.shard_map(run, in_specs=(P(), P("batch")), out_specs=P("batch"))
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        xs = jax.device_put(XS, NamedSharding(mesh, P("batch")))
        ys, _ = quick_jit(lambda *args: jax.jvp(run, args, args))(PARAMS, xs)
    assert ys.sharding.shard_shape(ys.shape) == (1, 5, 8)
    assert_close(ys, elman(XS))


def test_a_second_call_compiles_nothing(caplog):
    model = jc.MixedPrecision(jc.Recurrence(CELL))
    model(PARAMS, None, XS)
    with jax.log_compiles():
        model(PARAMS, None, XS)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_it_is_a_cell():
    check_cell(jc.MixedPrecision(jc.GRUCell(2, 3)))


@pytest.mark.slow
def test_it_is_a_value_with_the_layers_params():
    mixed = jc.MixedPrecision(CELL, "float16")
    assert repr(mixed) == "MixedPrecision(RNNCell(6, 8), float16)"
    assert pickle.loads(pickle.dumps(mixed)) == mixed != jc.MixedPrecision(CELL)
    assert_close(jc.setup(jax.random.key(0), mixed), jc.setup(jax.random.key(0), CELL), 0)


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="bfloat16 or float16, got"):
        jc.MixedPrecision(CELL, jnp.int8)
    with pytest.raises(TypeError, match="expected a layer.*ODECell"):
        jc.MixedPrecision(jc.CTRNN(2, 3))
    with pytest.raises(ValueError, match="no fused=True"):
        jc.MixedPrecision(jc.Chain(jc.Recurrence(CELL, fused=True)))
    with pytest.raises(ValueError, match="lengths from 0 to T = 5"):
        jc.MixedPrecision(jc.Recurrence(CELL))(PARAMS, None, XS, lengths=[9, 1, 1, 1])
