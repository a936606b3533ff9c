"""Ways of writing a subclass that must all mean the same."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params


class Equations:
    """A plain mixin, written for one sample."""

    input_size = 1

    def init(self, key, dtype=jnp.float32):
        return {}

    def init_state(self, params):
        return jnp.ones(1)

    def derivative(self, params, state, x):
        return x.sum() - state


class Mixed(Equations, jc.Field):
    pass


class Extended(Mixed):
    pass


@pytest.mark.parametrize("kind", [Mixed, Extended])
def test_methods_from_a_mixin_are_mapped(kind):
    x = np.float32([[0], [1], [2]])
    assert_close(kind().init_state({}, x), np.ones((3, 1)))
    assert_close(kind().derivative({}, None, x), x - 1)


def test_init_may_ask_for_the_state():
    class Sized(jc.Cell):
        input_size = 2

        def init(self, key, dtype):
            return {"w": self.init_state({}).astype(dtype) + 3}

        def init_state(self, params):
            return jnp.zeros(2)

        def step(self, params, state, x):
            return params["w"] * x, state

    params, state = jc.setup(jax.random.key(0), Sized())
    assert_close(Sized()(params, state, np.ones(2))[0], np.full(2, 3))
    with pytest.raises(ValueError, match=r"expected params \['w'\], got \[\]"):
        Sized().init_state({})


class Scaled(jc.RNNCell):
    def __init__(self, option, read):
        super().__init__(2, 2)
        self.option, self.read = option, read

    def step(self, params, state, x):
        return self.read(self.option) * x, state


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


def first(option):
    return option[0]


def scale(option):
    return option.scale


def set_first(option):
    option[0] = 3.0


def set_scale(option):
    option.scale = 3.0


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: [2.0], first, set_first),
        (lambda: {0: 2.0}, first, set_first),
        (lambda: np.float32([2]), first, set_first),
        (lambda: [[2.0]], lambda option: option[0][0], lambda option: set_first(option[0])),
        (lambda: types.SimpleNamespace(scale=2.0), scale, set_scale),
        (lambda: Slotted(2.0), scale, set_scale),
        (lambda: functools.partial(first, [2.0]), lambda f: f(), lambda f: set_first(f.args[0])),
    ],
    ids=["list", "dict", "array", "nested", "unhashable object", "hashable object", "partial"],
)
def test_an_option_that_changes_in_place_is_never_stale(make, read, change):
    option = make()
    rnn = jc.Recurrence(Scaled(option, read))
    params, xs = random_params(rnn), normal(3, 2)
    assert_close(rnn(params, None, xs)[0], 2 * xs)
    change(option)
    assert_close(rnn(params, None, xs)[0], 3 * xs)


def test_an_option_that_stays_as_it_is_compiles_once_even_if_it_holds_itself():
    option, traced = [2.0], []
    option.append(option)
    cell = Scaled(option, lambda option: traced.append(1) or option[0])
    for _ in range(2):
        cell(random_params(cell), None, normal(2))
    assert len(traced) == 1


def test_the_post_init_of_a_mixin_still_runs():
    class Checked:
        def __post_init__(self):
            raise ValueError("checked")

    @dataclasses.dataclass(frozen=True)
    class Both(Mixed, Checked):
        size: int = 1

    with pytest.raises(ValueError, match="checked"):
        Both()


def test_a_class_attribute_overrides_any_option():
    class Backwards(jc.Recurrence):
        reverse = True

    class Half(jc.MixedPrecision):
        dtype = jnp.float16

    dense = jc.Dense(2, 2)
    assert (Half(dense).dtype, Half(dense, jnp.bfloat16).dtype) == (jnp.float16, jnp.bfloat16)

    class Bare(jc.GRUCell):
        use_bias = False

    params, xs = random_params(Bare(2, 2)), normal(3, 2)
    assert sorted(params) == ["weight_hh", "weight_ih"] and Bare(2, 2, use_bias=True).use_bias
    forwards = jc.Recurrence(jc.GRUCell(2, 2, use_bias=False))(params, None, xs[::-1])[0]
    assert_close(Backwards(Bare(2, 2))(params, None, xs)[0], forwards[::-1])
