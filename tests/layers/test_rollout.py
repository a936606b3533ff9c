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
    with pytest.raises(TypeError, match="where to be booleans, got int"):
        jc.reset_state(CELL, PARAMS, normal(2, 3), [1, 0])
    with pytest.raises(ValueError, match=r"for where of shape \(3,\), got \(2, 3\)"):
        jc.reset_state(CELL, PARAMS, normal(2, 3), [True] * 3)
