"""`from_flax`, against Flax's own cells on random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from flax.core import freeze

import jaxcells as jc
from jaxcells.interop.flax import from_flax
from jaxcells.testing.trial import quick_jit

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X, H, C = (RANDOM.normal(size=(5, size)).astype(np.float32) for size in (2, 3, 3))
KINDS = {
    "SimpleCell": jc.RNNCell,
    "LSTMCell": jc.LSTMCell,
    "OptimizedLSTMCell": jc.LSTMCell,
    "GRUCell": jc.GRUCell,
}


def randomised(shapes):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda s: random.uniform(-1, 1, s.shape).astype(s.dtype), shapes)


def carry_for(module):
    return (C, H) if isinstance(module, (linen.LSTMCell, linen.OptimizedLSTMCell)) else H


def linen_cell(kind, **options):
    module = getattr(linen, kind)(3, **options)
    return module, randomised(jax.eval_shape(module.init, KEY, carry_for(module), X))


def nnx_cell(kind, **options):
    kind = getattr(nnx, kind) if isinstance(kind, str) else kind
    graph, shapes = nnx.split(nnx.eval_shape(lambda: kind(2, 3, rngs=nnx.Rngs(0), **options)))
    return nnx.merge(graph, randomised(shapes)), None


def assert_same_step(module, variables, atol=1e-6):
    cell, params = from_flax(module, variables)
    lstm = isinstance(cell, jc.LSTMCell)
    call = module if variables is None else lambda *args: module.apply(variables, *args)
    carry, expected = jax.jit(lambda carry, x: call(carry, x))((C, H) if lstm else H, X)
    y, state = cell(params, jc.LSTMState(H, C) if lstm else H, X)
    np.testing.assert_allclose(y, expected, atol=atol, strict=True)
    np.testing.assert_allclose((state.c, state.h) if lstm else state, carry, atol=atol)
    return cell, params


both = pytest.mark.parametrize("make", [linen_cell, nnx_cell])


@both
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_equals_flax(make, kind):
    assert assert_same_step(*make(kind))[0] == KINDS[kind](2, 3)


@both
def test_a_simple_cell_keeps_its_activation(make):
    cell, _ = assert_same_step(*make("SimpleCell", activation_fn=jax.nn.relu))
    assert cell == jc.RNNCell(2, 3, activation=jax.nn.relu)


def test_the_cell_of_an_rnn_converts_under_jit_and_runs_from_the_same_start():
    module, variables = linen_cell("OptimizedLSTMCell")

    @jax.jit
    def run(variables):
        cell, params = from_flax(module, variables)
        expected = linen.RNN(module).apply({"params": {"cell": variables["params"]}}, X)
        return jc.Recurrence(cell)(params, None, X)[0], expected

    np.testing.assert_allclose(*run(variables), atol=1e-6)


def test_boxed_frozen_and_bound_variables():
    boxing = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
    module, boxed = linen_cell("GRUCell", kernel_init=boxing)
    assert isinstance(boxed["params"]["ir"]["kernel"], linen.Partitioned)
    _, expected = assert_same_step(module, boxed)
    for args in (module, freeze(boxed)), (module.bind(boxed),):
        jax.tree.map(np.testing.assert_array_equal, from_flax(*args)[1], expected)
    assert_same_step(*nnx_cell("GRUCell", kernel_metadata={"note": "boxed"}))


@both
def test_dtypes(make):
    half = jnp.bfloat16
    init = {"recurrent_kernel_init": jax.nn.initializers.normal()}  # orthogonal needs float32
    for dtype, expected in (None, half), (half, half), (jnp.float32, jnp.float32):
        module, variables = make("SimpleCell", dtype=dtype, param_dtype=half, **init)
        _, params = from_flax(module, variables)
        assert {value.dtype for value in params.values()} == {jnp.dtype(expected)}
    assert_same_step(module, variables)


@both
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bfloat16", "float16"])
def test_a_16_bit_dtype_with_float32_params_is_mixed_precision(make, dtype):
    cell, params = assert_same_step(
        *make("GRUCell", dtype=dtype), atol=4 * float(jnp.finfo(dtype).eps)
    )
    assert cell == jc.MixedPrecision(jc.GRUCell(2, 3), dtype)
    assert params["weight_hh"].dtype == jnp.float32


@both
def test_a_dtype_that_rounds_in_any_other_way_and_a_residual_are_refused(make):
    init = {"recurrent_kernel_init": jax.nn.initializers.normal()}
    with pytest.raises(ValueError, match="dtype=float16, which rounds"):
        from_flax(*make("GRUCell", dtype=jnp.float16, param_dtype=jnp.bfloat16, **init))
    with pytest.raises(ValueError, match="residual=True"):
        from_flax(*make("SimpleCell", residual=True))


@both
@pytest.mark.parametrize("kind", ["LSTMCell", "OptimizedLSTMCell", "GRUCell"])
def test_a_gated_cell_keeps_its_activations(make, kind):
    module = make(kind, gate_fn=jax.nn.softmax, activation_fn=jax.nn.soft_sign)
    expected = KINDS[kind](2, 3, gate_activation=jax.nn.softmax, activation=jax.nn.soft_sign)
    assert assert_same_step(*module)[0] == expected


def convolutional(xs, *args, **options):
    rnn = linen.RNN(linen.ConvLSTMCell(2, *args, **options))
    return rnn.cell, {"params": randomised(jax.eval_shape(rnn.init, KEY, xs))["params"]["cell"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "kernel", "use_bias"), [((4, 3, 2), (2, 3), True), ((5, 1), (3,), False)], ids=str
)
def test_a_convolutional_cell_has_flax_s_values_and_gradients(size, kernel, use_bias):
    xs = np.random.default_rng(2).normal(size=(2, 3, *size)).astype(np.float32)
    module, variables = convolutional(xs, kernel, use_bias=use_bias)

    def ours(variables, xs):
        cell, params = from_flax(module, variables, input_size=size)
        assert cell == jc.ConvLSTMCell(size, 2, kernel)
        return jc.Recurrence(cell)(params, None, xs)[0]

    def theirs(variables, xs):
        with jax.numpy_rank_promotion("allow"):
            return linen.RNN(module).apply({"params": {"cell": variables["params"]}}, xs)

    def results(function, *args):
        ys, pullback = jax.vjp(function, *args)
        return jax.tree.leaves((ys, pullback(jnp.cos(ys))))

    both = quick_jit(lambda *args: (results(ours, *args), results(theirs, *args)))
    for got, expected in zip(*both(variables, xs), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_what_a_convolutional_cell_needs():
    module, variables = convolutional(np.ones((1, 2, 4, 3), np.float32), (3,))
    for size in None, 3, (4, 2), (4, 4, 3):
        with pytest.raises(ValueError, match=r"expected input_size=\(size, 3\)"):
            from_flax(module, variables, input_size=size)
    for name, value in ("strides", (2,)), ("padding", "CIRCULAR"):
        with pytest.raises(ValueError, match=f"has {name}="):
            from_flax(module.clone(**{name: value}), variables, input_size=(4, 3))
    with pytest.raises(ValueError, match=r"expected input_size=2 .* got 3"):
        from_flax(*linen_cell("GRUCell"), input_size=3)


def test_a_start_other_than_zero_and_an_activation_with_params_are_refused():
    with pytest.raises(ValueError, match="carry_init=ones"):
        from_flax(*linen_cell("GRUCell", carry_init=jax.nn.initializers.ones))
    with pytest.raises(ValueError, match="module PReLU as its activation_fn"):
        from_flax(*linen_cell("SimpleCell", activation_fn=linen.PReLU()))
    with pytest.raises(ValueError, match="module PReLU as its gate_fn"):
        from_flax(*linen_cell("GRUCell", gate_fn=linen.PReLU()))


def test_wrong_linen_variables_are_refused():
    module, variables = linen_cell("SimpleCell")
    params = variables["params"]
    kernel, bias = params["i"]["kernel"], params["i"]["bias"]

    def with_i(**arrays):
        return {"params": params | {"i": arrays}}

    for given, error, message in [
        (None, TypeError, "needs its variables"),
        (params, ValueError, "missing params/h/kernel.*unexpected h/kernel"),
        (with_i(kernel=kernel), ValueError, "missing params/i/bias"),
        (with_i(kernel=kernel, bias=bias, gain=bias), ValueError, "unexpected params/i/gain"),
        (variables | {"stats": {"mean": bias}}, ValueError, "unexpected stats/mean"),
        (with_i(kernel=kernel.T, bias=bias), ValueError, r"i/kernel.*\(3, 3\), got \(3, 2\)"),
        (with_i(kernel=kernel, bias=bias[:1]), ValueError, r"i/bias.*\(3,\), got \(1,\)"),
        (with_i(kernel=kernel, bias=bias.astype(np.int8)), TypeError, "i/bias.*int8"),
        (with_i(kernel=kernel, bias="zeros"), TypeError, "array at params/i/bias"),
    ]:
        with pytest.raises(error, match=message):
            from_flax(module, given)


def test_an_altered_nnx_cell_is_refused():
    for part, name, value, error, message in [
        (None, "gain", nnx.Param(H), ValueError, "unexpected gain"),
        (None, "dense_h", nnx.Dropout(0.5), TypeError, "dense_h to be a Linear"),
        ("dense_i", "bias", nnx.data(None), ValueError, "missing dense_i/bias"),
        ("dense_h", "kernel", nnx.Param(H), ValueError, r"dense_h/kernel.*got \(5, 3\)"),
        ("dense_h", "dtype", jnp.float16, ValueError, "dense_h has dtype=float16"),
        ("dense_h", "dot_general", jnp.dot, ValueError, "dot_general=dot,"),
    ]:
        module, _ = nnx_cell("GRUCell")
        setattr(getattr(module, part) if part else module, name, value)
        with pytest.raises(error, match=message):
            from_flax(module)
    with pytest.raises(TypeError, match="holds its own"):
        from_flax(nnx_cell("GRUCell")[0], {"params": {}})


def test_a_subclass_converts_unless_it_overrides_the_computation():
    class Named(linen.GRUCell):
        label: str = "encoder"

    class Skipping(linen.GRUCell):
        def __call__(self, carry, inputs):
            return carry, carry

    class Inheriting(Skipping):
        pass

    class Warm(nnx.GRUCell):
        def initialize_carry(self, input_shape, rngs=None, carry_init=None):
            return H

    _, variables = linen_cell("GRUCell")
    assert_same_step(Named(3), variables)
    assert_same_step(*nnx_cell(type("Plain", (nnx.GRUCell,), {})))
    for module in Skipping(3), Inheriting(3):
        with pytest.raises(TypeError, match=f"{type(module).__name__}, which overrides __call__"):
            from_flax(module, variables)
    with pytest.raises(TypeError, match="Warm, which overrides initialize_carry"):
        from_flax(*nnx_cell(Warm))


def test_other_modules_are_refused():
    for module, message in [
        (linen.MGUCell(3), "got MGUCell"),
        (linen.GRUCell, "got the class GRUCell"),
        (linen.RNN(linen.GRUCell(3)), r"got RNN. Convert its \.cell"),
    ]:
        with pytest.raises(TypeError, match=message):
            from_flax(module)
