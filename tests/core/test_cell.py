"""What the base class does for a cell: broadcasting, context and checks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import Leaky, assert_close, leaky, normal, random_params

LEAKY, LSTM = Leaky(2, 3), jc.LSTMCell(2, 3)


class Plain(jc.Cell):
    """Not a dataclass. Its step is the function that it is given."""

    input_size = 2

    def __init__(self, function):
        self.function = function

    def init(self, key, dtype=jnp.float32):
        return {}

    def init_state(self, params, x=None):
        return jnp.zeros(2)

    def step(self, params, state, x, *, key=None):
        return self.function(state, x, key)


@pytest.mark.slow
def test_a_users_cell_is_broadcast_over_any_batch_axes():
    params, state = jc.setup(jax.random.key(0), LEAKY)
    assert_close(state, np.ones(3))
    for batch in [(), (3,), (2, 3), (0,)]:
        x = normal(*batch, 2)
        expected = leaky(jax.device_get(params), 1, x, 1)
        assert_close(LEAKY(params, state, x), (expected, expected))
    assert_close(LEAKY.init_state(params, normal(2, 3, 2)), np.ones((2, 3, 3)))


def test_no_state_means_the_initial_state():
    params, x = random_params(LEAKY), normal(3, 2)
    assert_close(LEAKY(params, None, x)[1], leaky(params, 1, x, 1))


@pytest.mark.parametrize("dt", [0.5, 2, np.array([0.1, 1, 3]), [0.1, 1, 3]], ids=str)
def test_dt_goes_along_the_batch_when_that_has_the_hidden_size(dt):
    params, x = random_params(LEAKY), normal(3, 2)
    assert_close(LEAKY(params, None, x, dt=dt, gain=2.0)[0], leaky(params, 1, x, dt, 2))


@pytest.mark.parametrize("dt", [np.ones(3), np.ones((4, 1)), np.ones(1)], ids=np.shape)
def test_dt_of_another_shape_is_refused(dt):
    with pytest.raises(ValueError, match=r"Leaky: expected dt of shape \(\) or \(4,\), got"):
        LEAKY(random_params(LEAKY), None, normal(4, 2), dt=dt)


@pytest.mark.parametrize("dt", [1j, "1", True])
def test_dt_must_be_real(dt):
    with pytest.raises(TypeError, match="Leaky: expected dt to be real numbers"):
        LEAKY(random_params(LEAKY), None, normal(2), dt=dt)


def test_only_key_may_go_unused():
    params, x = random_params(LEAKY), normal(3, 2)
    assert_close(LEAKY(params, None, x, key=jax.random.key(0)), LEAKY(params, None, x))
    with pytest.raises(TypeError, match="keyword 'gian', but takes only dt, gain"):
        LEAKY(params, None, x, gian=2)
    with pytest.raises(TypeError, match=r"LSTMCell\(2, 3\) got the keyword 'dt', but takes no"):
        LSTM(random_params(LSTM), None, x, dt=1.0)


def test_each_sample_and_step_has_its_own_key():
    rnn = jc.Recurrence(Plain(lambda h, x, key: (jax.random.key_data(key), h)))
    ys, _ = rnn({}, None, normal(2, 3, 2), key=jax.random.key(0))
    assert len(np.unique(np.reshape(ys, (6, 2)), axis=0)) == 6


def test_a_plain_class_is_compared_by_its_attributes():
    assert len({Plain(max), Plain(max), Plain(min)}) == 2
    assert repr(Plain(max)) == "Plain(max)"


def test_a_cell_that_cannot_be_hashed_is_told_why():
    @dataclasses.dataclass
    class Mutable(Plain):
        size: int = 2

    with pytest.raises(TypeError, match=r"Mutable: expected a hashable layer.*frozen=True"):
        Mutable()({}, None, normal(2))


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda h, x, key: h, TypeError, r"Plain.step: expected it to return \(y, state\)"),
        (lambda h, x, key: (h, h[:1]), ValueError, r"state shaped \(2,\), got \(1,\)"),
        (lambda h, x, key: (h, h * 1j), TypeError, "dtype float32.*got complex64"),
    ],
)
def test_the_result_of_a_step_is_checked(step, error, message):
    with pytest.raises(error, match=message):
        Plain(step)({}, None, normal(2))


@pytest.mark.parametrize(
    ("state", "x", "error", "message"),
    [
        (None, normal(4, 5), ValueError, r"x of shape \(\*batch, 2\), got \(4, 5\)"),
        (None, np.float32(1), ValueError, r"x of shape \(\*batch, 2\), got \(\)"),
        (None, [1.0, 2.0], TypeError, "x must be an array, got list"),
        ((normal(3), normal(3)), normal(2), TypeError, r"LSTMState\(h, c\), got a plain tuple"),
        (normal(3), normal(2), TypeError, r"LSTMState\(h, c\), got an array"),
        (jc.LSTMState(normal(3), normal(1)), normal(2), ValueError, r"state.c .*got \(1,\)"),
        (jc.LSTMState(normal(5, 3), normal(3)), normal(4, 2), ValueError, r"\(4, 3\).*\(5, 3\)"),
        (jc.LSTMState(normal(4, 3), normal(3)), normal(2), ValueError, r"state.h .*got \(4, 3\)"),
    ],
)
def test_bad_arguments_name_the_layer_what_came_and_what_was_expected(state, x, error, message):
    with pytest.raises(error, match=f"LSTMCell: .*{message}"):
        LSTM(random_params(LSTM), state, x)


def test_params_of_another_layer_are_refused():
    with pytest.raises(ValueError, match=r"LSTMCell: .*'bias_hh'\] of shape \(12,\), got \(9,\)"):
        LSTM(random_params(jc.GRUCell(2, 3)), None, normal(2))
    with pytest.raises(ValueError, match=r"LSTMCell: expected params \['bias_hh'"):
        LSTM(random_params(jc.LSTMCell(2, 3, use_bias=False)), None, normal(2))
    with pytest.raises(ValueError, match=r"order of arguments is \(params, state, x\)"):
        LSTM(None, random_params(LSTM), normal(2))
