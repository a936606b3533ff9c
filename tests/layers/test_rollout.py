"""`rollout` and `reset_state`, against Python loops and against `resets`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.testing.trial import quick_jit
from tests.core.helpers import Leaky, assert_close, leaky, normal, random_params
from tests.core.readers import Agent, agent, observations

CELL = Leaky(3, 3)
PARAMS = random_params(CELL)


def loop(params, x, steps):
    h, ys = np.ones(3), []
    for _ in range(steps):
        ys.append(x := (h := leaky(params, h, x, 0.5)))
    return np.stack(ys, -2), h


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_each_output_is_the_next_input(batch):
    x = np.arange(np.prod(batch, dtype=int) * 3).reshape(*batch, 3) % 4  # Integers are promoted.
    assert_close(jc.rollout(CELL, PARAMS, None, x, steps=4, dt=0.5), loop(PARAMS, x, 4))


def test_no_steps_leave_the_state():
    ys, state = jc.rollout(CELL, PARAMS, None, normal(2, 3), steps=0, key=jax.random.key(0))
    assert_close((ys, state), (np.zeros((2, 0, 3)), np.ones((2, 3))))


def test_derivatives_go_through_the_feedback():
    x, along = normal(2, 3), normal(3, 3, seed=1)

    def loss(amount):
        params = {"weight": PARAMS["weight"] + amount * along}
        return jc.rollout(CELL, params, None, x, steps=4, dt=0.5)[0].sum()

    low, middle, high = (
        loop({"weight": PARAMS["weight"] + amount * along.astype(float)}, x, 4)[0].sum()
        for amount in (-1e-4, 0, 1e-4)
    )
    slope, curvature = quick_jit(lambda a: jax.jvp(jax.grad(loss), (a,), (1.0,)))(0.0)
    assert_close((slope, curvature), ((high - low) / 2e-4, (high - 2 * middle + low) / 1e-8), 1e-4)


@pytest.mark.slow
def test_sampled_tokens_are_fed_back_with_a_key_for_each_sample_and_step():
    params, x, memory = random_params(Agent()), observations(3), normal(3, 2, 4)

    def feedback(y, key):
        token = jax.random.categorical(key, y)
        return {"image": jnp.zeros((2, 3)), "token": token}, (token, jax.random.key_data(key))

    context = {"feedback": feedback, "key": jax.random.key(0), "memory": jc.PerSample(memory)}
    (tokens, keys), state = jc.rollout(Agent(), params, None, x, steps=4, **context)
    assert len(np.unique(keys.reshape(12, 2), axis=0)) == 12
    h = agent(params, params["start"], x["image"][2], x["token"][2], memory[2])
    for token in tokens[2, :-1]:
        h = agent(params, h, np.zeros(6), token, memory[2])
    assert_close(state[2], h)


def added(y, key, x):
    return y + x, y


@pytest.mark.parametrize("batch", [(), (2, 4)], ids=str)
def test_each_entry_of_xs_goes_into_the_next_input(batch):
    x, xs = normal(*batch, 3), normal(*batch, 4, 3, seed=1)
    ys, state = jc.rollout(CELL, PARAMS, None, x, steps=4, dt=0.5, feedback=added, xs=xs)
    h = np.ones(3)
    for i in range(4):
        x = (h := leaky(PARAMS, h, x, 0.5)) + xs[..., i, :]
        assert_close(ys[..., i, :], h)
    assert_close(state, h)


class Tank(jc.Cell):
    """It drains by Torricelli's law, so a step from a level below 0 is NaN."""

    input_size = 1

    def init(self, key, dtype=jnp.float32):
        return {"rate": jnp.ones((), dtype)}

    def init_state(self, params):
        return jnp.ones(1)

    def step(self, params, level, valve):
        level = level - params["rate"] * valve * jnp.sqrt(level)
        return level, level


LEVELS, RATE = np.float32([[0.1], [1], [30]]), 0.7  # They run dry at once, at step 1, and never.
VALVES = np.float32([[1, np.nan, np.nan, np.nan], [1.2, 1, np.inf, np.nan], [1, 2, 1, 2]])


def drained(rate, levels=LEVELS, valves=VALVES):
    def feedback(level, key, valve):
        return valve * jnp.exp(level / 50), level[0]

    options = {"feedback": feedback, "xs": valves, "until": lambda level: level < 0}
    return jc.rollout(Tank(), {"rate": rate}, levels, jnp.ones_like(levels), steps=4, **options)


def drained_in_numpy(rate):
    outs, levels = np.zeros((3, 4)), LEVELS.astype(float)
    for sample, level in enumerate(levels):
        valve = 1.0
        for i in range(4):
            level -= rate * valve * np.sqrt(level)
            outs[sample, i], valve = level[0], VALVES[sample, i] * np.exp(level / 50)
            if level < 0:
                break
    return outs, levels


def test_until_holds_each_sample_from_its_own_end():
    expected = drained_in_numpy(RATE)
    assert (expected[0] != 0).sum(1).tolist() == [1, 2, 4]
    assert_close(drained(RATE), expected)
    assert_close(quick_jit(jax.vmap(drained, (None, 0, 0)))(RATE, LEVELS, VALVES), expected)


@pytest.mark.slow
def test_a_held_sample_has_exact_derivatives_though_its_next_step_would_be_nan():
    def loss(*args):
        return sum(part.sum() for part in drained(*args))

    def derivatives(*args):
        return jax.grad(loss, (0, 1, 2))(*args), jax.jacfwd(loss)(*args), jax.hessian(loss)(*args)

    low, middle, high = (sum(map(np.sum, drained_in_numpy(RATE + h))) for h in (-1e-4, 0, 1e-4))
    slope, curvature = (high - low) / 2e-4, (high - 2 * middle + low) / 1e-8
    (of_rate, of_levels, of_valves), *others = quick_jit(derivatives)(RATE, LEVELS, VALVES)
    assert_close([of_rate, *others], [slope, slope, curvature], 1e-4)
    assert np.isfinite(of_levels).all()
    np.testing.assert_array_equal(of_valves != 0, np.arange(4) < np.array([[0], [1], [3]]))


@pytest.mark.slow
def test_until_changes_no_draw_before_the_end_and_holds_a_noisy_state():
    cell = jc.Chain(jc.Dropout(0.5), jc.LSTMCell(3, 3))
    params, x = random_params(cell), normal(2, 3, 3)

    def feedback(y, key, last):
        return y + 1, {"last": last, "y": y, "draw": jax.random.uniform(key)}

    last = np.arange(3) == np.array([[0, 1, 2], [3, 1, 0]])[..., None]
    options = {"steps": 3, "feedback": feedback, "xs": last, "key": jax.random.key(0)}
    free, _ = jc.rollout(cell, params, None, x, **options)
    outs, state = jc.rollout(cell, params, None, x, until=lambda out: out["last"], **options)
    for i in np.ndindex(2, 3):
        count = 1 + np.append(last[i][:-1], True).argmax()
        for name, out in outs.items():
            assert_close(np.asarray(out)[i][:count], np.asarray(free[name])[i][:count])
            assert not np.asarray(out)[i][count:].any()
        assert_close(state["layer_1"].h[i], np.asarray(free["y"])[i][count - 1])


def test_no_steps_read_no_xs():
    options = {"feedback": added, "xs": normal(2, 0, 3), "until": lambda y: True}
    result = jc.rollout(CELL, PARAMS, None, normal(2, 3), steps=0, **options)
    assert_close(result, (np.zeros((2, 0, 3)), np.ones((2, 3))))


def test_until_refuses_a_state_that_the_samples_share():
    class Counting(jc.Layer):
        def init(self, key, dtype=jnp.float32):
            return {}

        def __call__(self, params, count, x):
            return x, count + 1

    with pytest.raises(ValueError, match=r"batch axes \(2,\), got the shape \(\)"):
        jc.rollout(Counting(), {}, jnp.zeros(()), normal(2, 3), steps=2, until=lambda y: y[0] > 0)


@pytest.mark.parametrize("manual", [False, True])
def test_a_sharded_batch_is_held_where_it_is(manual):
    def run(levels, valves):
        return drained(RATE, levels, valves)

    if manual:
        run = jax.shard_map(run, in_specs=P("batch"), out_specs=P("batch"))
    mesh = jax.make_mesh((3,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:3])
    with jax.set_mesh(mesh):
        result = quick_jit(run)(*jax.device_put((LEVELS, VALVES), NamedSharding(mesh, P("batch"))))
    assert result[0].sharding.shard_shape((3, 4)) == (1, 4)
    assert_close(jax.device_get(result), drained_in_numpy(RATE))


@pytest.mark.parametrize("manual", [False, True])
def test_a_sharded_batch_stays_so(manual):
    def run(x):
        def feedback(y, key):
            return jnp.ones(3), (y, jax.random.uniform(key))

        key = jax.random.key(0)
        return jc.rollout(CELL, PARAMS, None, x, steps=2, dt=0.5, feedback=feedback, key=key)[0]

    if manual:
        run = jax.shard_map(run, in_specs=P("batch"), out_specs=P("batch"))
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("batch",), (AxisType.Explicit,))):
        ys, noise = quick_jit(run)(jax.device_put(normal(4, 3), NamedSharding(mesh, P("batch"))))
    assert ys.sharding.shard_shape(ys.shape) == (1, 2, 3)
    assert len(np.unique(np.asarray(noise))) == 8
    first = leaky(PARAMS, np.ones(3), normal(4, 3), 0.5)
    assert_close(np.asarray(ys)[:, 1], leaky(PARAMS, first, np.ones(3), 0.5))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"steps": -1}, ValueError, "steps must be a positive integer, got -1"),
        ({"feedback": lambda y, key: y}, TypeError, r"return \(next_x, out\)"),
        ({"feedback": lambda y, key: (y[:1], y)}, ValueError, r"like x, \(2, 3\), got \(2, 1\)"),
        ({"other": 1.0}, TypeError, "keyword 'other'"),
        ({"xs": normal(2, 2)}, TypeError, "xs without feedback"),
        ({"xs": normal(2, 3), "feedback": added}, ValueError, r"= \(2, 2\), got .* \(2, 3\)"),
        ({"xs": {"a": normal(2)}, "feedback": added}, ValueError, r"xs\['a'\] to .* \(2,\)"),
        ({"xs": [1.0, 2.0], "feedback": added}, TypeError, r"xs\[0\] must be an array"),
        ({"until": 3}, TypeError, "until must be a function, got 3"),
        ({"until": lambda y: y > 0}, ValueError, r"one boolean.*got bool of shape \(3,\)"),
        ({"until": lambda y: y[0]}, TypeError, "one boolean.*got float32"),
        ({"until": lambda y: None}, TypeError, "one boolean.*got NoneType"),
    ],
)
def test_a_wrong_rollout_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        jc.rollout(CELL, PARAMS, None, normal(2, 3), **{"steps": 2} | changes)


@pytest.mark.slow
def test_reset_state_is_what_resets_does():
    cell = jc.Chain(lambda x: x[..., :2], jc.LSTMCell(2, 3, train_state=True), jc.LRUCell(3, 2))
    params, xs, where = random_params(cell), normal(3, 4, 5), np.array([True, False, True])
    rnn, resets = jc.Recurrence(cell), where[:, None] & (np.arange(4) == 2)

    def whole(params):
        return rnn(params, None, xs, resets=resets)[0][:, 2:].sum()

    def halves(params):
        state = jc.reset_state(rnn, params, rnn(params, None, xs[:, :2])[1], where)
        return rnn(params, state, xs[:, 2:])[0].sum()

    both = quick_jit(lambda p: [jax.value_and_grad(f)(p) for f in (whole, halves)])
    assert_close(*both(params), 1e-5)


def test_reset_state_clears_nan_and_broadcasts():
    old = np.float32([[np.nan] * 3, [2] * 3])
    assert_close(jc.reset_state(CELL, PARAMS, old, [True, False]), np.float32([[1] * 3, [2] * 3]))
    assert_close(
        jc.reset_state(CELL, PARAMS, old[1], [False, True]), np.float32([[2] * 3, [1] * 3])
    )
    assert_close(jc.reset_state(CELL, PARAMS, None, True), np.ones(3))


def test_reset_state_takes_0_and_1_and_fails_a_sample_with_another_value():
    old = np.full((3, 3), 2, np.float32)
    assert_close(jc.reset_state(CELL, PARAMS, old, [1, 0, 1])[:, 0], np.float32([1, 2, 1]))
    new, slopes = quick_jit(
        lambda where: jax.jvp(lambda h: jc.reset_state(CELL, PARAMS, h, where), (old,), (old,))
    )(np.float32([1, 0, 0.5]))
    np.testing.assert_array_equal((new[:, 0], slopes[:, 0]), [[1, 2, np.nan], [0, 2, np.nan]])


def test_a_wrong_reset_is_refused():
    class Primed(Leaky):
        def init_state(self, params, x=None):
            return jnp.zeros(3) if x is None else 1.0 * x

        def init(self, key, dtype):
            return {"weight": jnp.ones((3, 3), dtype)}

    with pytest.raises(ValueError, match="depends on the input"):
        jc.reset_state(Primed(3, 3), PARAMS, normal(2, 3), [True, False])
    with pytest.raises(ValueError, match="depends on the input"):
        jc.reset_state(
            Primed(jax.ShapeDtypeStruct((3,), int), 3), {"weight": normal(3, 3)}, None, True
        )
    with pytest.raises(ValueError, match=r"where to hold only 0 and 1, got 2 at \(1,\)"):
        jc.reset_state(CELL, PARAMS, normal(2, 3), [0, 2])
    with pytest.raises(ValueError, match=r"for where of shape \(3,\), got \(2, 3\)"):
        jc.reset_state(CELL, PARAMS, normal(2, 3), [True] * 3)
