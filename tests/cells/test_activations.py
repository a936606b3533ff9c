"""`activation` and `gate_activation` of the LSTM and the GRU."""

import dataclasses
import inspect
import pickle
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxcells as jc
from jaxcells.cells.gated import equations_of
from tests.conformance.cases.classic import gru

X, H = np.float32([0.3, -1]), np.float32([0.5, -0.2, 0.9])
OPTIONS = {"activation": jax.nn.soft_sign, "gate_activation": jax.nn.hard_sigmoid}
KINDS = [jc.LSTMCell, jc.GRUCell]


def params_of(cell):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(cell.init, jax.random.key(0))
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)


def program(cell):
    params = params_of(cell)
    return str(jax.make_jaxpr(cell.step)(params, jax.eval_shape(cell.init_state, params), X))


@pytest.mark.parametrize("kind", KINDS)
def test_they_are_options_like_any_other(kind):
    cell = kind(2, 3, **OPTIONS)
    assert (cell.activation, cell.gate_activation) == tuple(OPTIONS.values())
    assert repr(cell).endswith("(2, 3, activation=soft_sign, gate_activation=hard_sigmoid)")
    assert pickle.loads(pickle.dumps(cell)) == cell != kind(2, 3)
    changed = dataclasses.replace(cell, hidden_size=4, activation=jnp.tanh)
    assert changed == kind(2, 4, gate_activation=jax.nn.hard_sigmoid)
    assert inspect.signature(kind).parameters["activation"].default is jnp.tanh
    with pytest.raises(TypeError, match="Cell: gate_activation must be a function, got 'relu'"):
        kind(2, 3, gate_activation="relu")
    with pytest.raises(AttributeError, match="no attribute 'activations'"):
        _ = cell.activations


def test_a_function_of_all_units_sees_one_gate_at_a_time():
    cell = jc.GRUCell(2, 3, reset_after=False, gate_activation=jax.nn.softmax)
    params = params_of(cell)
    expected = gru(params, H, X, reset_after=False, gate=lambda a: softmax(a, -1))
    assert_allclose(cell(params, H, X), expected, atol=1e-6)


def test_the_closed_form_jacobian_follows():
    cell = jc.GRUCell(2, 3, **OPTIONS)
    params = params_of(cell)
    assert not isinstance(equations_of(cell), str)
    expected = jax.jit(jax.jacfwd(lambda h: cell(params, h, X)[1]))(H)
    assert_allclose(jc.state_jacobian(cell, params, H, X), expected, atol=1e-6)


@pytest.mark.slow
def test_the_fused_kernel_follows(compiler):
    cell = jc.LSTMCell(2, 3, **OPTIONS)
    params, xs = params_of(cell), np.sin(np.arange(20, dtype=np.float32)).reshape(2, 5, 2)

    def results(fused):
        layer = jc.Recurrence(cell, fused=fused)
        loss = jax.value_and_grad(lambda p: (layer(p, None, xs)[0] ** 2).sum())
        return jax.tree.leaves(jax.jit(loss)(params))

    for got, expected in zip(results(True), results(False), strict=True):
        assert_allclose(got, expected, atol=1e-5)


def overriding(kind):
    """Subclasses whose `activation` is the sine, in every spelling."""

    class Method(kind):
        def activation(self, y):
            return jnp.sin(y)

    class Property(kind):
        @property
        def activation(self):
            return jnp.sin

    class Attribute(kind):
        activation = jnp.sin

    class Lambda(kind):
        activation = lambda y: jnp.sin(y)  # noqa: E731

    class Annotated(kind):
        activation: Callable = jnp.sin

    class Mixin:
        activation = staticmethod(jnp.sin)

    class Mixed(Mixin, kind):
        pass

    class WithInit(Method):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)

    @dataclasses.dataclass(frozen=True)
    class Decorated(Method):
        gain: float = 1.0

    @dataclasses.dataclass(frozen=True)
    class Field(kind):
        activation: Callable = jnp.sin

    @dataclasses.dataclass(frozen=True)
    class Declared(kind):
        activation: Callable = dataclasses.field(default=jnp.sin, kw_only=True)

    plain = Property, Method, Attribute, Lambda, Annotated, Mixed, WithInit
    return *plain, Declared, Decorated, Field


@pytest.mark.parametrize("kind", [*KINDS, jc.RNNCell])
def test_an_override_is_the_new_default_and_a_keyword_beats_it(kind):
    computed, *others = overriding(kind)
    expected = program(kind(2, 3, activation=jnp.sin))
    assert program(computed(2, 3)) == expected != program(kind(2, 3))
    with pytest.raises(TypeError, match="got activation, which it computes in a property"):
        computed(2, 3, activation=jnp.tanh)
    for own in others:
        cell = own(2, 3)
        assert program(cell) == expected and own.__name__ in repr(cell)
        assert cell == own(2, 3) == dataclasses.replace(own(2, 4), hidden_size=3)
        assert hash(cell) == hash(own(2, 3))
        for given in (jnp.cos, jnp.tanh):
            assert own(2, 3, activation=given).activation is given
            assert own(2, 3, activation=given) != cell
    assert "gain" in inspect.signature(others[-2]).parameters


@pytest.mark.parametrize("kind", KINDS)
def test_any_other_subclass_takes_them(kind):
    @dataclasses.dataclass(frozen=True)
    class Decorated(kind):
        gain: float = 1.0

    class Plain(Decorated):
        pass

    for cell in Plain(2, 3, **OPTIONS), Decorated(2, 3, 2.0, **OPTIONS):
        assert program(cell) == program(kind(2, 3, **OPTIONS)) != program(kind(2, 3))


@pytest.mark.parametrize("kind", [jc.GRUDCell, jc.GRUODE])
def test_their_relatives_refuse_them(kind):
    with pytest.raises(TypeError, match="activation"):
        kind(2, 3, activation=jax.nn.relu)
