"""Layers around others, ours and a user's: nothing that they are given gets lost."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcells as jc

KEY = jax.random.key(0)
XS = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32)
LENGTHS = np.array([5, 2, 0])
KEEP = np.arange(5) < LENGTHS[:, None]
GRU = jc.GRUCell(2, 2)


class ByWrapper(jc.Wrapper):
    def __call__(self, params, state, x, **context):
        y, state = self.layer(params, state, x, **context)
        return x + y, state


@dataclasses.dataclass(frozen=True)
class ByHand(jc.Layer):
    layer: jc.Layer

    def init(self, key, dtype=jnp.float32):
        return self.layer.init(key, dtype)

    def init_state(self, params, x=None):
        return self.layer.init_state(params, x)

    __call__ = ByWrapper.__call__


class Spy(jc.Layer):
    """It outputs the names of the keywords that it gets."""

    def init(self, key, dtype=jnp.float32):
        return {}

    def __call__(self, params, state, x, **context):
        return sorted(context), state


KINDS = pytest.mark.parametrize("skip", [jc.Residual, ByWrapper, ByHand])


def run(layer, xs=XS, **context):
    return layer(*jc.setup(KEY, layer), xs, **context)[0]


@KINDS
def test_padding_resets_and_the_key_reach_a_sequence_layer(skip):
    inner = jc.Chain(jc.Recurrence(GRU, reverse=True), jc.Dropout(0.5))
    params, _ = jc.setup(KEY, inner)
    given = {"lengths": LENGTHS, "resets": XS[..., 0] > 0.5}
    xs = np.where(KEEP[..., None], XS, np.nan)
    ys, _ = jc.Chain(skip(inner))({"layer_0": params}, None, xs, key=KEY, **given)
    expected, _ = inner(params, None, xs, key=jax.random.fold_in(KEY, 0), **given)
    assert_allclose(ys, np.where(KEEP[..., None], XS + expected, 0), atol=1e-6)


@KINDS
def test_around_a_timed_cell_it_is_a_timed_cell(skip):
    cell, times = jc.CfCCell(2, 2), np.array([0.0, 1, 3, 3.5, 7])
    expected = run(jc.Recurrence(cell), times=times)
    assert_allclose(run(jc.Recurrence(skip(cell)), times=times), XS + expected, atol=1e-6)
    with pytest.raises(ValueError, match="expected dt to be 0 or more"):
        run(jc.Recurrence(skip(cell)), dt=-1.0)
    with pytest.raises(ValueError, match="got times without t0"):
        run(jc.Recurrence(skip(jc.ODECell(jc.CTRNN(2, 2)))), times=times)


@KINDS
def test_a_trained_state_is_not_copied(skip):
    assert jc.setup(KEY, skip(jc.GRUCell(2, 2, train_state=True)))[1] is None


@KINDS
def test_a_state_that_depends_on_the_input_cannot_be_reset_without_one(skip):
    class Primed(jc.RNNCell):
        def init_state(self, params, x=None):
            return jnp.zeros(2) if x is None else x

    cell = skip(Primed(2, 2))
    with pytest.raises(ValueError, match="depends on the input"):
        jc.reset_state(cell, jc.setup(KEY, cell)[0], XS[:, 0], np.ones(3, bool))


@KINDS
def test_what_nothing_takes_is_refused(skip):
    with pytest.raises(TypeError, match="keyword 'goal', but takes only lengths, mask, resets"):
        run(jc.Chain(skip(jc.Recurrence(GRU))), goal=1.0)
    with pytest.raises(TypeError, match="expected a cell, got the sequence layer"):
        jc.Recurrence(skip(jc.Recurrence(GRU)))


def test_a_context_with_no_layer_behind_it_gets_every_keyword_but_a_misspelt_one():
    model = jc.Chain(jc.Recurrence(GRU), Spy())
    assert run(model, lengths=LENGTHS, key=KEY, goal=1, mask=None) == ["goal", "key", "lengths"]
    with pytest.raises(TypeError, match="keyword 'lenghts'; expected 'lengths'"):
        run(model, lenghts=LENGTHS)


def test_a_context_gets_its_own_names_and_those_of_its_layers_alone():
    @dataclasses.dataclass(frozen=True)
    class Holding(Spy):
        layers: tuple

        def __call__(self, params, state, x, gain=None, *, goal=None, **context):
            return (gain, goal, sorted(context)), state

    model = jc.Chain(jc.Recurrence(GRU), Holding((jc.Dense(2, 2), jc.Dropout(0.1))))
    assert run(model, lengths=LENGTHS, key=KEY, goal=1, gain=2) == (2, 1, ["key"])


def test_a_step_with_a_context_gets_the_keywords():
    class Steered(jc.RNNCell):
        def step(self, params, h, x, **context):
            return context["goal"] + context["dt"], h

    ys = run(jc.Recurrence(Steered(2, 2)), goal=10.0, times=np.arange(5.0) ** 2)
    assert_array_equal(ys[0], [10, 11, 13, 15, 17])


def test_a_function_gets_the_lengths_that_it_names():
    def mean(ys, *, lengths=None):
        return lengths

    assert_array_equal(run(jc.Chain(jc.Recurrence(GRU), mean), lengths=LENGTHS), LENGTHS)


def test_a_layer_that_would_keep_a_keyword_from_its_own_layer_is_refused():
    class Deaf(jc.Wrapper):
        def __call__(self, params, state, x):
            return self.layer(params, state, x)

    model = jc.Chain(jc.Recurrence(GRU), Deaf(jc.Recurrence(GRU)))
    assert run(model, key=KEY).shape == XS.shape
    with pytest.raises(TypeError, match="'lengths', which a layer inside it takes"):
        run(model, lengths=LENGTHS)
    with pytest.raises(TypeError, match="'key', which a layer inside it takes"):
        run(jc.Recurrence(Deaf(jc.Chain(GRU, jc.Dropout(0.5)))), key=KEY)


def test_a_wrapper_may_have_params_and_a_state_of_its_own():
    class Summed(jc.Wrapper):
        def init(self, key, dtype=jnp.float32):
            return {"layer": self.layer.init(key, dtype), "gain": jnp.full((), 3, dtype)}

        def init_state(self, params, x=None):
            return self.layer.init_state(params["layer"], x), jnp.zeros(2)

        def __call__(self, params, state, x, **context):
            y, inner = self.layer(params["layer"], state[0], x, **context)
            total = state[1] + params["gain"] * y
            return total, (inner, total)

    with jax.numpy_rank_promotion("allow"):
        ys = run(jc.Recurrence(Summed(GRU)))
    assert_allclose(ys, 3 * np.cumsum(run(jc.Recurrence(GRU)), 1), atol=1e-5)


def test_a_residual_around_a_feed_forward_layer_and_a_function():
    params, _ = jc.setup(KEY, dense := jc.Dense(2, 2))
    expected = XS + XS @ np.asarray(params["weight"]).T + np.asarray(params["bias"])
    assert_allclose(run(jc.Residual(dense)), expected, atol=1e-6)
    assert_allclose(run(jc.Residual(jnp.sin)), XS + np.sin(XS), atol=1e-6)


def test_a_residual_broadcasts_nothing():
    with pytest.raises(ValueError, match=r"shaped like its input, \(3, 3, 2\), got \(3, 2\)"):
        run(jc.Residual(jc.Recurrence(GRU, return_sequence=False)), XS[:, :3])
    with pytest.raises(ValueError, match=r"got \(3, 5, 1\)"):
        run(jc.Residual(jc.Dense(2, 1)))


@pytest.mark.slow
@KINDS
def test_nan_in_the_padding_reaches_no_gradient(skip):
    block = skip(jc.Chain(jc.Dense(2, 2), jc.Recurrence(GRU, time_major=True)))
    model = jc.Chain(jc.Dense(2, 2), block, jc.Dense(2, 1))
    params, _ = jc.setup(KEY, model)

    @jax.jit
    @jax.grad
    def gradient(params, xs):
        ys, _ = model(params, None, xs.swapaxes(0, 1), lengths=LENGTHS)
        return jnp.where(KEEP.T, ys[..., 0], 0).sum()

    padded = gradient(params, np.where(KEEP[..., None], XS, np.nan))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), padded, gradient(params, XS))
