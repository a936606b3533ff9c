"""Dropout: its rate, and a mask of its own everywhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcells as jc

KEY = jax.random.key(0)


def distinct(rows):
    return len(np.unique(np.reshape(rows, (-1, 64)), axis=0))


def test_it_is_off_without_a_key_and_keeps_the_mean_with_one():
    x, layer = np.full(10_000, 3, jnp.bfloat16), jc.Dropout(0.25)
    np.testing.assert_array_equal(layer({}, None, x)[0], x)
    y = np.asarray(layer({}, None, x, key=KEY)[0])
    assert y.dtype == x.dtype
    assert set(y.tolist()) == {0, 4}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("rate", [0, 1])
def test_the_extreme_rates(rate):
    def f(x):
        return jc.Dropout(rate)({}, None, x, key=KEY)[0]

    assert jax.jit(jax.value_and_grad(f))(2.0) == (2 - 2 * rate, 1 - rate)


@pytest.mark.slow
def test_each_sample_step_direction_and_layer_has_its_own_mask():
    layer = jc.Bidirectional(jc.Chain(jc.Dropout(0.5), jc.Dropout(0.5)))
    run, xs = jax.jit(layer), np.ones((3, 4, 64), np.float32)
    ys = np.asarray(run({}, None, xs, key=KEY)[0])
    assert distinct(ys) == 3 * 4 * 2
    assert (ys > 0).mean() == pytest.approx(0.25, abs=0.04)  # One mask used twice would keep half.
    np.testing.assert_array_equal(run({}, None, xs, key=KEY)[0], ys)
    assert (run({}, None, xs, key=jax.random.key(1))[0] != ys).any()


@pytest.mark.slow
def test_shards_stay_where_they_are_and_have_their_own_masks():
    def drop(x, key):
        return jc.Dropout(0.5)({}, None, x, key=key)[0]

    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    manual = jax.shard_map(drop, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((4, 64), np.float32), P("batch"))
        for function in (drop, jax.jit(manual)):
            y = function(x, KEY)
            assert y.sharding.is_equivalent_to(x.sharding, 2)
            assert distinct(np.asarray(y)) == 4


@pytest.mark.parametrize(
    ("rate", "error"),
    [(-0.1, ValueError), (1.5, ValueError), (np.nan, ValueError), ("1", TypeError)],
)
def test_bad_rates(rate, error):
    with pytest.raises(error, match="Dropout: rate must be"):
        jc.Dropout(rate)


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(1,), [-2], (0, -2), (-1,)], ids=str)
def test_the_mask_is_the_same_along_broadcast_dims_and_no_other_axis(dims):
    x = np.ones((8, 9, 10), np.float32)
    y = np.asarray(jc.Dropout(0.5, broadcast_dims=dims)({}, None, x, key=KEY)[0])
    assert set(y.flat) == {0, 2}
    assert {axis for axis in range(3) if not np.ptp(y, axis).any()} == {dim % 3 for dim in dims}


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(0,), (1,)], ids=str)
def test_a_broadcast_mask_is_the_same_on_a_mesh(dims):
    layer, x = jc.Dropout(0.5, broadcast_dims=dims), np.ones((4, 3, 8), np.float32)
    expected = layer({}, None, x, key=KEY)[0]
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, P("batch"))
        y = layer({}, None, x, key=KEY)[0]
    assert y.sharding.is_equivalent_to(x.sharding, 3)
    np.testing.assert_array_equal(y, expected)


def test_bad_broadcast_dims():
    for dims in 1, (0.0,), (True,), "0":
        with pytest.raises(TypeError, match="broadcast_dims must be a tuple of integers"):
            jc.Dropout(0.5, broadcast_dims=dims)
    for dims in (2,), (-3,), (1, -1):
        with pytest.raises(ValueError, match=r"distinct axes of x, of shape \(3, 4\), got \("):
            jc.Dropout(0.5, broadcast_dims=dims)({}, None, np.ones((3, 4), np.float32))


def locked(*dims):
    return jc.Dropout(0.5, broadcast_dims=dims)


@pytest.mark.parametrize(
    "model",
    [
        jc.Recurrence(locked(-2)),
        jc.Recurrence(jc.Chain(jc.GRUCell(2, 2), jax.nn.relu, locked(-2))),
        jc.Recurrence(jc.Chain(jc.Residual(jc.Chain(locked(0))), jc.GRUCell(2, 2))),
        jc.Recurrence(jc.Chain(jc.MinGRUCell(2, 2), locked(-2)), parallel=True),
        jc.Chain(jc.GRUCell(2, 2), locked(-2)),
        jc.Chain(locked(-2), jc.Dense(2, 2), jc.Recurrence(jc.GRUCell(2, 2), time_major=True)),
        jc.Chain(jc.Bidirectional(jc.GRUCell(2, 2), return_sequence=False), locked(-2)),
    ],
)
def test_a_mask_is_not_shared_over_the_batch(model):
    params = jax.eval_shape(model.init, KEY)
    with pytest.raises(ValueError, match=r"axis \d is the batch's"):
        jax.eval_shape(model, params, None, np.ones((3, 3, 2), np.float32), key=KEY)


@pytest.mark.parametrize(
    "model",
    [
        jc.Chain(locked(-2), jc.Recurrence(jc.GRUCell(2, 2)), locked(1)),
        jc.Chain(locked(0), jc.Recurrence(jc.GRUCell(2, 2), time_major=True), locked(-3)),
        jc.Recurrence(jc.Chain(jc.GRUCell(2, 2), locked(-1))),
    ],
)
def test_a_mask_may_be_shared_over_time_or_features(model):
    params, xs = jax.eval_shape(model.init, KEY), np.ones((3, 3, 2), np.float32)
    assert jax.eval_shape(model, params, None, xs, key=KEY)[0].shape == xs.shape
