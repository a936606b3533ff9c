"""Whatever the library creates follows the input: its device, sharding and dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from tests.core.helpers import Leaky, assert_close, normal, random_params


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """A device of that kind, while the default device is another one."""
    device = request.getfixturevalue("gpu") if request.param == "gpu" else jax.devices("cpu")[-1]
    with jax.default_device(jax.devices("cpu")[0]):
        assert jnp.zeros(()).devices() != {device}
        yield device


def devices_of(tree):
    return set().union(*(leaf.devices() for leaf in jax.tree.leaves(tree)))


@pytest.mark.parametrize("cell", [jc.RNNCell(2, 8), jc.LSTMCell(2, 8)], ids=repr)
def test_a_slice_with_no_state_stays_on_its_device(cell, device):
    params, _ = jc.setup(jax.random.key(0), cell)
    params, x = jax.device_put((params, normal(10, 4, 2)), device)
    first = x[:, 0, :]
    with jax.transfer_guard("disallow"):
        y, state = cell(params, None, first)
        initial = cell.init_state(params, first)
        results = y, state, initial, cell.init_state(params), cell(params, state, first)
        from_initial = cell(params, initial, first)
    assert devices_of((results, from_initial)) == {device}
    assert {leaf.shape for leaf in jax.tree.leaves((y, state, initial))} == {(10, 8)}
    assert_close((y, state), from_initial)


@pytest.mark.parametrize("stamps", [np.float32, np.int32])
def test_a_sequence_stays_on_its_device(device, stamps):
    rnn = jc.Recurrence(jc.Chain(jc.Dense(2, 2), Leaky(2, 3)))
    arrays = random_params(rnn), normal(2, 3, 2), np.array([3, 1]), np.arange(3, dtype=stamps)
    params, xs, lengths, times = jax.device_put(arrays, device)
    with jax.transfer_guard("disallow"):
        results = rnn(params, None, xs, lengths=lengths, times=times), rnn.init_state(params, xs)
    assert devices_of(results) == {device}


def test_the_input_alone_decides_the_device(device):
    cell = jc.LSTMCell(2, 8)
    x = jax.device_put(normal(10, 2), device)
    assert devices_of(cell.init_state(random_params(cell), x)) == {device}


@pytest.mark.slow
def test_the_state_is_sharded_like_the_input():
    rnn = jc.Recurrence(jc.Chain(jc.LSTMCell(2, 3), Leaky(3, 2)))
    params, xs, lengths = random_params(rnn), normal(4, 3, 2), np.array([3, 0, 1, 2])

    def run(params, xs, lengths):
        timed = rnn(params, None, xs, times=np.arange(3.0))
        return timed, rnn(params, None, xs, lengths=lengths), rnn.init_state(params, xs)

    expected, cpus = run(params, xs, lengths), jax.devices("cpu")
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=cpus)
    rows = NamedSharding(mesh, P("batch"))
    manual = jax.shard_map(
        run, mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P("batch")
    )
    for function in (run, jax.jit(manual)):
        with jax.set_mesh(mesh):
            results = function(params, *jax.device_put((xs, lengths), rows))
        assert_close(results, expected)
        assert all(a.sharding.is_equivalent_to(rows, a.ndim) for a in jax.tree.leaves(results))


@pytest.mark.parametrize("sharded", ["xs", "xs state", "xs times", "xs lengths", "xs t0 resets"])
def test_whole_arrays_go_with_sharded_ones(sharded):
    rnn = jc.Recurrence(Leaky(2, 3))
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    rows = NamedSharding(mesh, P("batch"))
    arrays = {
        "state": normal(4, 3),
        "xs": normal(4, 3, 2),
        "lengths": np.array([3, 0, 1, 2]),
        "resets": normal(4, 3) > 0,
        "times": np.arange(12.0).reshape(4, 3),
        "t0": np.zeros(4),
    }
    arrays |= {name: jax.device_put(arrays[name], rows) for name in sharded.split()}
    with jax.set_mesh(mesh):
        results = jax.jit(rnn).trace(random_params(rnn), **arrays).out_info
    assert [result.sharding.spec[0] for result in results] == ["batch", "batch"]


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_goes_with_a_sharded_input(make_key):
    class Noisy(Leaky):
        def step(self, params, state, x, *, key):
            return jax.random.normal(key), state

    cell = Noisy(2, 3)
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(4, 2), P("batch"))
        y, _ = jax.jit(cell).trace(random_params(cell), None, x, key=make_key(0)).out_info
    assert y.sharding.spec == P("batch")


@pytest.mark.parametrize(
    ("of_params", "of_x", "expected"),
    [
        ("float32", "float32", "float32"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "int32", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "int64", "float32"),
        ("float32", "bool", "float32"),
        ("float32", "float64", "float64"),
        ("float64", "float32", "float64"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float32", "complex64"),
        ("float64", "complex64", "complex128"),
    ],
)
def test_results_have_the_promoted_dtype(x64, of_params, of_x, expected):
    cells = jc.Chain(jc.LSTMCell(2, 2), Leaky(2, 2), jc.Dense(2, 2))
    rnn = jc.Recurrence(cells)

    def run(params, xs):
        state = cells.init_state(params)
        return rnn(params, state, xs, times=np.arange(3.0)), rnn.init_state(params, xs)

    results = jax.eval_shape(run, random_params(rnn, of_params), np.ones((2, 3, 2), of_x))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {expected}


def test_the_state_takes_part_in_the_promotion():
    cell = jc.GRUCell(2, 3)
    params, x = random_params(cell, jnp.bfloat16), np.ones(2, jnp.bfloat16)
    y, state = jax.eval_shape(cell, params, np.ones(3, np.float32), x)
    assert y.dtype == state.dtype == jnp.float32


@pytest.mark.parametrize(
    ("x", "tolerance"),
    [(np.array([0.1, -0.7]), 1e-14), (np.array([0.1j, 0.3 - 0.2j]), 1e-14), (np.arange(2), 1e-6)],
    ids=["float64", "complex", "integer"],
)
def test_promotion_loses_nothing(x64, x, tolerance):
    cell = jc.RNNCell(2, 3)
    params = random_params(cell)
    expected = np.tanh(params["weight_ih"] @ x + params["bias_ih"] + params["bias_hh"])
    assert_close(cell(params, None, x)[0], expected, tolerance)
