"""Inputs that are images, dicts and integers, and keywords that are a sample's own."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.testing import check_cell
from jaxcells.testing.trial import quick_jit
from tests.core.helpers import assert_close, normal, random_params
from tests.core.readers import OBSERVATION, Agent, Echo, agent, observations

PARAMS, TOKEN = random_params(Agent()), ShapeDtypeStruct((), jnp.int32)


def looped(xs, memory, steps, resets=()):
    """One sample's outputs and last state."""
    h, ys = PARAMS["start"], np.zeros((len(xs["token"]), 4))
    for k in steps:
        h = PARAMS["start"] if k in resets else h
        h = ys[k] = agent(PARAMS, h, xs["image"][k], xs["token"][k], memory, 0.5)
    return ys, h


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
def test_a_step_sees_its_own_sample(batch):
    x, memory = observations(*batch), normal(*batch, 3, 4)
    y, _ = Agent()(PARAMS, None, x, memory=jc.PerSample(memory))
    for i in np.ndindex(batch):
        assert_close(y[i], agent(PARAMS, PARAMS["start"], x["image"][i], x["token"][i], memory[i]))


@pytest.mark.parametrize("axes", [(2, 1), (1, 2), (1, 1)], ids=str)
def test_an_axis_of_size_1_is_broadcast(axes):
    x, memory = observations(2, 2), normal(*axes, 3, 4)
    y, _ = Agent()(PARAMS, None, x, memory=jc.PerSample(memory))
    for i in np.ndindex(2, 2):
        own = np.broadcast_to(memory, (2, 2, 3, 4))[i]
        assert_close(y[i], agent(PARAMS, PARAMS["start"], x["image"][i], x["token"][i], own))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_sharded_beams_add_up_the_gradient_of_the_memory_that_they_share(parallel):
    def loss(memory, xs):
        rnn = jc.Recurrence(Agent(), parallel=parallel)
        return rnn(PARAMS, None, xs, memory=jc.PerSample(memory))[0].sum()

    xs, memory = observations(4, 2, 3), normal(4, 1, 3, 4)
    apart = quick_jit(jax.grad(loss))(memory.repeat(2, 1), xs)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("batch",), (AxisType.Explicit,))):
        split = jax.device_put((memory, xs), NamedSharding(mesh, P("batch")))
        shared = np.asarray(quick_jit(jax.grad(loss))(*split))
    assert_close(shared, np.sum(apart, 1, keepdims=True), 1e-5)


def test_an_unmarked_keyword_arrives_whole_even_if_it_begins_like_the_batch():
    x, memory = observations(3), normal(3, 4)
    y, _ = Agent()(PARAMS, None, x, memory=memory)
    assert_close(y[1], agent(PARAMS, PARAMS["start"], x["image"][1], x["token"][1], memory))


@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True, "checkpoint": True}, {"time_major": True}, {"parallel": True}],
    ids=str,
)
def test_a_sequence_with_padding_and_resets(options):
    xs, memory, lengths = observations(3, 5), normal(3, 2, 4), np.array([5, 3, 0])
    resets = np.tile(np.arange(5) == 2, (3, 1))
    xs["image"][1, 3:], xs["token"][1, 3:] = np.nan, 99
    rnn = jc.Recurrence(Agent(), **options)

    def turned(tree):
        return jax.tree.map(lambda a: a.swapaxes(0, 1), tree) if rnn.time_major else tree

    def loss(params, memory):
        context = {"lengths": lengths, "resets": turned(resets), "memory": jc.PerSample(memory)}
        ys, state = rnn(params, None, turned(xs), gain=0.5, **context)
        return ys.sum(), (turned(ys), state)

    gradients, (ys, state) = quick_jit(jax.grad(loss, (0, 1), has_aux=True))(PARAMS, memory)
    for i, length in enumerate(lengths):
        steps = range(length)[:: -1 if rnn.reverse else 1]
        expected = looped(jax.tree.map(lambda a, i=i: a[i], xs), memory[i], steps, [2])
        assert_close((ys[i], state[i]), expected, 1e-5)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))
    assert not gradients[1][2].any()


@pytest.mark.slow
def test_both_directions_inside_a_chain():
    model = jc.Chain(jc.Bidirectional(Agent()), jnp.negative)
    xs, memory = observations(2, 4), normal(2, 3, 4)
    params = {"layer_0": {"forward": PARAMS, "backward": PARAMS}}
    ys, _ = model(params, None, xs, memory=jc.PerSample(memory), gain=0.5, lengths=[4, 3])
    one = jax.tree.map(lambda a: a[1], xs)
    expected = [looped(one, memory[1], steps)[0] for steps in ([0, 1, 2], [2, 1, 0])]
    assert_close(-ys[1], np.concatenate(expected, -1))


@pytest.mark.parametrize("way", ["automatic", "explicit", "shard_map"])
def test_a_sharded_batch_is_never_gathered(way):
    def run(given):
        xs, memory = given
        ys, state = jc.Recurrence(Agent())(PARAMS, None, xs, memory=jc.PerSample(memory), gain=0.5)
        state = jc.reset_state(Agent(), PARAMS, state, xs["token"][:, 0] > 2)
        return ys, state

    given = observations(4, 3), normal(4, 2, 4)
    kind = AxisType.Auto if way == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("batch",), (kind,))
    if way == "shard_map":
        run = jax.shard_map(run, in_specs=P("batch"), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        split = jax.device_put(given, NamedSharding(mesh, P("batch")))
        program = quick_jit(run).lower(split).compile()
        ys, state = program(split)
    assert "all-gather" not in program.as_text()
    assert state.sharding.shard_shape(state.shape) == (1, 4)
    expected = looped(jax.tree.map(lambda a: a[3], given[0]), given[1][3], range(3))[0]
    assert_close(np.asarray(ys)[3], expected)


@pytest.mark.slow
def test_check_cell_takes_them_all():
    check_cell(Agent(), memory=jc.PerSample(normal(2, 3, 4)), gain=0.5)


@pytest.mark.slow
def test_the_analyses_and_the_solver_take_them():
    x, memory = observations(), normal(3, 4)
    h = np.asarray(Agent()(PARAMS, None, x, memory=memory)[1])

    def step(h):
        return agent(PARAMS, h, x["image"], x["token"], memory)

    expected = np.stack([(step(h + d) - step(h - d)) / 2e-6 for d in 1e-6 * np.eye(4)], 1)
    assert_close(jc.state_jacobian(Agent(), PARAMS, h, x, memory=memory), expected, 1e-5)
    point = jc.fixed_points(Agent(), PARAMS, h, x, memory=memory).states[0]
    assert_close(step(np.asarray(point)), point, 1e-5)
    xs = jax.tree.map(lambda a: np.repeat(a[None], 300, 0), x)
    slope = jc.state_jacobian(Agent(), PARAMS, point, x, memory=memory)
    leading = jc.lyapunov_exponents(Agent(), PARAMS, point, xs, k=1, memory=memory)
    assert_close(leading[0], np.log(abs(np.linalg.eigvals(slope)).max()), 1e-2)

    # A long relaxation ends at the cell's fixed point.
    cell = jc.ODECell(jc.Relaxation(Agent()), method=jc.Tsit5())
    batch, own = jax.tree.map(lambda a: a[None], (x, jc.PerSample(memory)))
    assert_close(cell({"cell": PARAMS}, None, batch, dt=60, memory=own)[0][0], point, 2e-3)
    short = jc.ODECell(jc.Relaxation(Agent()), method=jc.Tsit5(), max_steps=2)
    with pytest.raises(jc.SolveError, match="MAX_STEPS"):
        short({"cell": PARAMS}, None, batch, dt=60, memory=own)


@pytest.mark.parametrize("size", [TOKEN, ShapeDtypeStruct((1,), jnp.int32), 1], ids=str)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bfloat16", "float16"])
def test_integers_keep_their_digits_in_16_bits(size, dtype):
    ids = np.array([257, 999, 50_257]).reshape(3, *getattr(size, "shape", [1]))
    rnn = jc.Recurrence(Echo(size))
    ys, state = quick_jit(rnn)({"unused": np.ones(1, dtype)}, None, ids)
    np.testing.assert_array_equal(ys, ids)
    assert state.dtype == dtype


def test_a_stateless_layer_too_gets_integers_with_their_digits():
    params = {"weight": np.array([[1, -1]], jnp.bfloat16)}
    y, _ = jc.Dense(2, 1, use_bias=False)(params, None, np.array([257, 256]))
    assert y == 1 and y.dtype == jnp.bfloat16


def test_integers_that_would_be_lost_are_named():
    params = {"unused": np.ones(1, np.float32)}
    assert Echo(TOKEN)(params, None, np.int32(2**24 + 1))[0] == 2**24 + 1
    with pytest.warns(UserWarning, match="16777217 as a feature.*declare integers"):
        Echo(1)(params, None, np.int32([2**24 + 1]))
    with pytest.raises(ValueError, match="int64, which needs x64.*1099511627776"):
        Echo(TOKEN)(params, None, np.int64([2**40]))


def test_a_dict_as_a_field_leaves_the_cell_a_value():
    twin = pickle.loads(pickle.dumps(Agent()))
    assert (twin, hash(twin), twin.input_size) == (Agent(), hash(Agent()), OBSERVATION)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"image": normal(2, 3, 2)}, ValueError, r"x\['image'\] of shape \(\*batch, 2, 3\), got"),
        ({"image": normal(1, 2, 3)}, ValueError, "same leading axes in every part"),
        ({"token": normal(2)}, TypeError, r"x\['token'\] to be integers, got float32"),
        ({"other": normal(2)}, TypeError, r"as \{'image': \(\*batch, 2, 3\), 'token': \(\*batch\)"),
    ],
)
def test_a_wrong_input_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        Agent()(PARAMS, None, observations(2) | changes, memory=normal(3, 4))


def test_other_mistakes_are_refused():
    for shape in (3, 5, 4), (2, 5, 4), (1, 5, 4), (2,), (1,), ():  # No axis is added.
        with pytest.raises(ValueError, match=rf"memory .* axes \(2, 3\).*{re.escape(str(shape))}"):
            Agent()(PARAMS, None, observations(2, 3), memory=jc.PerSample(normal(*shape)))
    with pytest.raises(TypeError, match="got key as a PerSample"):
        Agent()(PARAMS, None, observations(2), key=jc.PerSample(normal(2)))
    with pytest.raises(ValueError, match=r"xs\['image'\] of shape \(\*batch, T, 2, 3\)"):
        jc.Recurrence(Agent())(PARAMS, None, observations())
    for size in ({"image": (2, 3)}, (2, 0), "4"):
        with pytest.raises(TypeError, match="expected input_size to be a positive integer, a"):
            Echo(size)({}, None, normal(2))


def test_a_function_that_hides_the_time_axis_is_refused():
    chain = jc.Chain(lambda x: x.reshape(*x.shape[:-1], 2, 3), Echo((2, 3)))
    with pytest.raises(ValueError, match="to keep the number of axes"):
        jc.Recurrence(chain)(random_params(chain), None, normal(4, 5, 6))
    scaled = jc.Chain(lambda x: 2 * x, Echo((2, 3)))
    ys, _ = jc.Recurrence(scaled)(random_params(scaled), None, np.ones((4, 5, 2, 3)))
    assert_close(ys, np.full((4, 5, 2, 3), 2))
