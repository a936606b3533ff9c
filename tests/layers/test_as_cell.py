"""One model for whole sequences and for single steps."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.testing import is_fused
from tests.core.helpers import Leaky, assert_close, normal, random_params

GRU = jc.GRUCell(2, 2)
RNN = jc.Recurrence(GRU)
XS, KEY = normal(3, 4, 2), jax.random.key(0)


def stepped(model, params, xs, time_axis=1, **context):
    """The outputs and the last state, from a Python loop."""
    cell, state, ys = jc.as_cell(model), None, []
    for x in np.moveaxis(xs, time_axis, 0):
        y, state = cell(params, state, x, **context)
        ys.append(y)
    return np.stack(ys, time_axis), state


def assert_steps_alike(model, xs=XS, time_axis=1, **context):
    params = random_params(model)
    expected = model(params, None, xs, **context)
    assert_close(stepped(model, params, xs, time_axis, **context), expected, 1e-5)


def around(call):
    """A wrapper whose call is `call(layer, params, state, x)`."""

    class Around(jc.Wrapper):
        def __call__(self, params, state, x, **context):
            return call(self.layer, params, state, x)

    return Around


@dataclasses.dataclass(frozen=True)
class Highway(jc.Wrapper):
    share: float = 0.25

    def __call__(self, params, state, x, **context):
        y, state = jax.checkpoint(self.layer)(params, state, x, **context)
        return self.share * x + y / self.layer.cell.hidden_size, state


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fused", "parallel"])
def test_steps_give_the_outputs_state_and_derivatives_of_the_whole_sequence(way):
    core = jc.LSTMCell(2, 2, train_state=True) if way == "fused" else jc.MinGRUCell(2, 2)
    block = jc.Chain(norm=jc.RMSNorm(2), core=jc.Recurrence(core, **{way: True}), act=jax.nn.gelu)
    model = jc.Chain(
        conv=jc.Recurrence(jc.CausalConv(2, 2, 3)),
        block=jc.Residual(block),
        drop=jc.Dropout(0.5),
        head=jc.Dense(2, 1, activation=jnp.tanh),
    )
    cell, params, resets = jc.as_cell(model), random_params(model), np.eye(3, 4, 1, bool)

    def whole(params, xs):
        return model(params, None, xs, resets=resets)

    def by_step(params, xs):
        def step(state, given):
            return cell(params, jc.reset_state(cell, params, state, given[1]), given[0])[::-1]

        first = cell.init_state(params, xs[:, 0])
        state, ys = jax.lax.scan(step, first, (xs.swapaxes(0, 1), resets.T))
        return ys.swapaxes(0, 1), state

    def with_derivatives(run):
        results, pull = jax.vjp(run, params, XS)
        return results, pull(results), jax.jvp(run, (params, XS), (params, XS))[1]

    assert is_fused(whole, params, XS) == (way == "fused") and not is_fused(by_step, params, XS)
    got, expected = (jax.jit(with_derivatives, static_argnums=0)(run) for run in (by_step, whole))
    assert_close(got, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jc.MixedPrecision(jc.Chain(jc.Dense(2, 2), jc.Residual(RNN), jc.LayerNorm(2))),
        Highway(RNN),
        jc.Chain(RNN, jc.NeuralODE(jc.Dense(2, 2), method=jc.Euler(), fixed_steps=1)),
        jc.Chain(jc.Dense(2, 2), jax.nn.softmax),
    ],
    ids=["mixed precision", "a wrapper", "a neural ODE", "no state"],
)
def test_other_layers_step_alike(model):
    assert_steps_alike(model)


@pytest.mark.slow
def test_time_may_be_anywhere_and_a_function_ahead_may_change_the_rank():
    assert_steps_alike(RNN, XS[0], 0)
    assert_steps_alike(jc.Recurrence(GRU, time_major=True), XS, 0)
    assert_steps_alike(jc.Chain(lambda ids: jax.nn.one_hot(ids, 2), RNN), np.int32(XS[..., 0] > 0))
    assert_steps_alike(jc.Chain(lambda x: x.mean(-2), RNN), normal(3, 4, 5, 2))


@pytest.mark.slow
def test_it_is_a_cell_for_rollout_and_recurrence_and_takes_dt():
    model = jc.Chain(jc.Recurrence(Leaky(2, 3)), jc.Dense(3, 2))
    cell, by_hand = jc.as_cell(model), jc.Chain(Leaky(2, 3), jc.Dense(3, 2))
    params, given = random_params(model), {"times": np.array([0, 1, 1.5, 4]), "gain": 2.0}
    runs = (jc.rollout(each, params, None, XS[:, 0], steps=3, dt=0.5) for each in (cell, by_hand))
    assert_close(*runs)
    assert_close(jc.Recurrence(cell)(params, None, XS, **given), model(params, None, XS, **given))
    assert jc.as_cell(cell) is cell and jc.as_cell(by_hand) is by_hand
    assert pickle.loads(pickle.dumps(cell)) == cell == jc.as_cell(model)


@pytest.mark.slow
def test_the_output_of_the_last_step_is_that_of_the_steps_so_far():
    params = random_params(HEADED)
    assert_close(stepped(HEADED, params, XS), jc.Chain(RNN, *HEADED.layers[1:])(params, None, XS))


@pytest.mark.slow
def test_one_exported_step_serves_any_batch():
    model = jc.Chain(rnn=jc.Recurrence(jc.LSTMCell(2, 2), fused=True), out=jax.nn.softmax)
    cell, params = jc.as_cell(model), random_params(model)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), jnp.float32)
    state = jax.eval_shape(cell.init_state, params, x)
    served = jax.export.deserialize(jax.export.export(jax.jit(cell))(params, state, x).serialize())
    state = cell.init_state(params, XS[:, 0])
    for x in XS.swapaxes(0, 1):
        y, state = served.call(params, state, x)
    ys, last = model(params, None, XS)
    assert_close((y, state), (ys[:, -1], last), 1e-5)


APART = {
    "activations": lambda x: jax.nn.glu(jax.nn.relu(x)) + jax.nn.log_softmax(jax.nn.softplus(x)),
    "slices": lambda x: jnp.stack([x[..., -1], x[:, :, 0]], -1)[..., ::-1] + x[..., :1],
    "indices": lambda x: x[..., np.array([1, 0])].at[..., 0].set(1) + jnp.eye(2)[x.argmax(-1)],
    "along features": lambda x: jnp.sort(jnp.cumsum(jnp.roll(x, 1, -1), -1)) - x.var(-1)[..., None],
    "picks": lambda x: jnp.take_along_axis(x, jax.lax.top_k(x, 1)[1], -1),
    "heads": lambda x: jnp.einsum("...ij,jk", x.reshape(*x.shape[:-1], 2, 1), jnp.ones((1, 3))),
    "a loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x), x),
    "noise": lambda x, *, key: x + jax.random.normal(jax.random.split(key)[0], x.shape),
}
MIXING = {
    "cumsum": lambda x: jnp.cumsum(x, -2),
    "mean": lambda x: x - x.mean(-2, keepdims=True),
    "only with a batch": lambda x: jax.nn.softmax(x, 1),
    "only without": lambda x: jax.nn.softmax(x, 0),
    "only when large": lambda x: x / jnp.maximum(abs(x).max() / 1e9, 1),
    "only when long": lambda x: x[..., :1000, :],
    "shift": lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0)] * (x.ndim - 2) + [(1, -1, 0), (0, 0, 0)]),
    "roll": lambda x: jnp.roll(x, 1, -2),
    "flip": lambda x: x[..., ::-1, :],
    "sort": lambda x: jnp.sort(x, -2),
    "fft": lambda x: jnp.fft.fft(x, axis=-2).real,
    "position": lambda x: x + jnp.arange(x.shape[-2])[:, None],
    "length": lambda x: x / x.shape[-2],
    "first step": lambda x: x.at[..., 0, :].set(0),
    "last step": lambda x: x[..., -1, :],
    "attention": lambda x: x @ x.mT @ x,
    "shuffle": lambda x: x.mT.reshape(x.shape),
    "scan": lambda x: jax.lax.scan(lambda h, x: (h + x, h), jnp.zeros(2), x.reshape(-1, 2))[1],
    "in a loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jnp.cumsum(x, -2), x),
    "fixed noise": lambda x: x + jax.random.normal(KEY, x.shape),
}


@pytest.mark.parametrize("name", APART)
def test_a_function_that_keeps_steps_apart_is_taken(name):
    model = jc.Chain(RNN, APART[name])
    params = random_params(model)
    y, _ = jax.eval_shape(jc.as_cell(model), params, None, XS[:, 0], key=KEY)
    assert y.shape[1:] == jax.eval_shape(model, params, None, XS, key=KEY)[0].shape[2:]


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_steps_is_refused_by_name(name):
    def mixer(x):
        return MIXING[name](x)

    with pytest.raises(ValueError, match="as_cell: mixer cannot take one step at a time"):
        jc.as_cell(jc.Chain(RNN, jc.MixedPrecision(jc.Chain(jnp.tanh, mixer))))


def twice(layer, params, state, x):
    return layer(params, state, layer(params, state, x)[0])


def with_last_state(layer, params, state, x):
    ys, h = layer(params, state, x)
    return ys + h[..., None, :], h


class Flipped(jc.Recurrence):
    def __call__(self, params, state, xs, **context):
        return super().__call__(params, state, jnp.flip(xs, -2), **context)


LAST = jc.Recurrence(GRU, return_sequence=False)
HEADED = jc.Chain(LAST, jc.Dense(2, 2), jax.nn.softmax)


def test_a_recurrence_over_a_batch_of_last_outputs_is_refused():
    with pytest.raises(ValueError, match="as_cell: .*Recurrence"):
        jax.eval_shape(
            jc.as_cell(model := jc.Chain(LAST, RNN)), random_params(model), None, XS[:, 0]
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jc.Chain(RNN, jc.Bidirectional(GRU)), r"Bidirectional\(GRUCell.* looks ahead"),
        (jc.Residual(jc.Recurrence(GRU, reverse=True)), r"reverse=True\) .* looks ahead"),
        (around(lambda f, p, h, x: f(p, h, x[..., -1:, :]))(LAST), "Recurrence"),
        (around(lambda f, p, h, x: (x + f(p, h, x)[0][..., None, :], h))(HEADED), "the last step"),
        (jc.Chain(GRU, RNN), r"GRUCell\(2, 2\) .* outside any Recurrence"),
        (jc.Chain(RNN, jc.Dense(2, 2, activation=MIXING["cumsum"])), "Dense.* its cumsum may mix"),
        (jc.Chain(RNN, jnp.squeeze), "squeeze"),
        (jc.Chain(RNN, lambda x: x * len(range(x.shape[-2]))), "cannot tell whether <lambda>"),
        (Flipped(GRU), "Flipped.* its rev may mix"),
        (around(twice)(RNN), "Around.* each part of its state to one layer"),
        (around(with_last_state)(RNN), "Around.* reads or changes a state"),
        (around(lambda f, p, h, x: f(p, h / 2, x))(RNN), "Around.* its state"),
        (around(lambda f, p, h, x: f(p, None, x))(RNN), "Recurrence.* starts it anew"),
        (around(lambda f, p, h, x: (f(p, h, x)[0], h))(RNN), "Around.* its state is not just"),
        (around(lambda f, p, h, x: (x * f(p, h, x)[0].sum(), h))(LAST), "Around.* the last step"),
    ],
)
def test_what_looks_ahead_or_loses_its_state_is_refused_by_name(model, message):
    with pytest.raises(ValueError, match=f"as_cell: .*{message}"):
        jc.as_cell(model)


def test_what_only_a_call_shows_is_refused_then():
    def call(model, **context):
        return jax.eval_shape(jc.as_cell(model), random_params(model), None, XS[:, 0], **context)

    with pytest.raises(ValueError, match="as_cell: <lambda> cannot .* its cumsum may mix"):
        call(jc.Chain(MIXING["cumsum"], RNN))
    with pytest.raises(ValueError, match="as_cell: <lambda> cannot .* its sort may mix"):
        call(jc.Chain(lambda x: x[..., None] * jnp.ones((1, 1, 1, 2)), RNN, MIXING["sort"]))
    one_mask = jc.Chain(jc.Dropout(0.5, broadcast_dims=(-2,)), RNN)
    assert call(one_mask)[0].shape == call(jc.Chain(jc.Dropout(0.5), RNN), key=KEY)[0].shape
    with pytest.raises(ValueError, match="as_cell: Dropout.* draws once for all steps"):
        call(one_mask, key=KEY)


def test_bad_input():
    cell, params = jc.as_cell(RNN), random_params(RNN)
    with pytest.raises(TypeError, match="as_cell: expected a layer, got <class"):
        jc.as_cell(jc.Recurrence)
    with pytest.raises(ValueError, match=r"expected x of shape \(\*batch, 2\), got \(2, 3\)"):
        cell(params, None, normal(2, 3))
    with pytest.raises(TypeError, match="got resets, which describes a sequence"):
        cell(params, None, XS[:, 0], resets=np.ones(3, bool))
