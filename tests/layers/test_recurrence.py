"""Sequences with lengths and time stamps, against a float64 loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import Leaky, assert_close, leaky, normal, random_params

# The batch has the hidden size, so that a `dt` applied along the units would go unnoticed by shape.
CELL = Leaky(2, 3)
RNN = jc.Recurrence(CELL)
PARAMS, XS, START = random_params(CELL), normal(3, 4, 2), normal(3, 3, seed=1)
LENGTHS = np.array([4, 2, 0])
PADDING = np.arange(4) >= LENGTHS[:, None]
TIMES = np.array([[0.5, 1, 1, 3], [1, 1.25, 2, 4], [0.25, 2, 3, 3.5]])


def loop(dts, lengths=(4, 4, 4)):
    ys, states = np.zeros((3, 4, 3)), START.astype(float)
    for sample, length in enumerate(lengths):
        for k in range(length):
            dt = np.broadcast_to(dts, (3, 4))[sample, k]
            ys[sample, k] = states[sample] = leaky(PARAMS, states[sample], XS[sample, k], dt)
    return ys, states


def gaps(times, t0):
    return np.diff(times, prepend=np.broadcast_to(t0, 3)[:, None])


def test_dt_is_one_or_the_samples_own():
    assert_close(RNN(PARAMS, START, XS), loop(1))
    dt = np.array([0.1, 1, 3])
    assert_close(RNN(PARAMS, START, XS, dt=dt), loop(dt[:, None]))


def test_padding_holds_the_state_and_outputs_zeros():
    xs = np.where(PADDING[..., None], np.nan, XS)
    ys, state = jax.device_get(RNN(PARAMS, START, xs, lengths=LENGTHS))
    assert_close((ys, state), loop(1, LENGTHS))
    assert not ys[PADDING].any()
    np.testing.assert_array_equal(state[2], START[2])


def test_the_last_output_is_that_of_the_last_kept_step():
    rnn, (ys, state) = jc.Recurrence(CELL, return_sequence=False), loop(1, LENGTHS)
    last = np.stack([ys[0, 3], ys[1, 1], np.zeros(3)])
    assert_close(rnn(PARAMS, START, XS, lengths=LENGTHS), (last, state))
    assert_close(rnn(PARAMS, START, XS)[0], loop(1)[0][:, -1])


def test_an_empty_sequence_returns_the_starting_state():
    result = RNN(PARAMS, START, XS[:, :0], lengths=0 * LENGTHS, times=TIMES[:, :0])
    assert_close(result, (np.zeros((3, 0, 3)), START))


@pytest.mark.slow
def test_nan_padding_reaches_no_gradient():
    @jax.jit
    def gradients(fill):
        def loss(params, state, xs, times, t0):
            ys, state = RNN(params, state, xs, lengths=LENGTHS, times=times, t0=t0)
            return ys.sum() + state.sum()

        xs, times = jnp.where(PADDING[..., None], fill, XS), jnp.where(PADDING, fill, TIMES)
        return jax.grad(loss, range(5))(PARAMS, START, xs, times, 0.0)

    clean = jax.device_get(gradients(0.0))
    for fill in (np.nan, np.inf):
        assert_close(gradients(fill), clean, 0)
    assert not clean[2][PADDING].any()
    assert not clean[3][PADDING].any()
    above, below = (sum(map(np.sum, loop(gaps(TIMES, t0), LENGTHS))) for t0 in (1e-6, -1e-6))
    assert clean[4] == pytest.approx((above - below) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("times", "t0"),
    [(TIMES, None), (TIMES, -1.0), (TIMES, np.array([0.5, 0, -2])), (TIMES[0], 0.0)],
    ids=["first stamp", "scalar t0", "own t0", "shared stamps"],
)
def test_dt_is_the_gap_between_stamps(times, t0):
    full = np.broadcast_to(times, (3, 4))
    expected = loop(gaps(full, full[:, 0] if t0 is None else t0))
    assert_close(RNN(PARAMS, START, XS, times=times, t0=t0), expected)


def test_epoch_seconds_keep_their_fractions():
    epoch = 1.7e9 + 0.123
    times = epoch + 0.37 * TIMES
    assert_close(RNN(PARAMS, START, XS, times=times, t0=epoch), loop(gaps(times, epoch)))
    closed_over = jax.jit(lambda xs: RNN(PARAMS, START, xs, times=times, t0=epoch))
    assert_close(closed_over(XS), loop(gaps(times, epoch)))


@pytest.mark.parametrize(("convert", "epoch"), [(np.asarray, 2**40), (jnp.asarray, 1_700_000_000)])
def test_whole_epoch_seconds(convert, epoch):
    times = epoch + (4 * TIMES).astype(int)
    result = RNN(PARAMS, START, XS, times=convert(times), t0=epoch)
    assert_close(result, loop(gaps(times, epoch)))


@pytest.mark.slow
def test_time_major_and_unbatched_layouts():
    ys, state = loop(gaps(TIMES, 0), LENGTHS)
    rnn = jc.Recurrence(CELL, time_major=True, checkpoint=True)
    result = rnn(PARAMS, START, XS.swapaxes(0, 1), lengths=LENGTHS, times=TIMES.T, t0=0)
    assert_close(result, (ys.swapaxes(0, 1), state))
    result = RNN(PARAMS, START[1], XS[1], lengths=2, times=TIMES[1].tolist(), t0=0)
    assert_close(result, (ys[1], state[1]))


@jax.jit
def traced(lengths, times, t0):
    return RNN(PARAMS, START, XS, lengths=lengths, times=times, t0=t0)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("lengths", 1, 7, "lengths from 0 to T = 4, got 0 to 7"),
        ("lengths", 1, -1, "lengths from 0 to T = 4, got -1 to 4"),
        ("times", (1, 1), 0.5, r"never decrease.*sample at \(1,\)"),
        ("times", (1, 1), np.nan, r"finite.*sample at \(1,\)"),
        ("times", (1, 1), np.inf, r"finite.*sample at \(1,\)"),
        ("t0", 1, 1.5, r"t0 at or before the first.*sample at \(1,\)"),
    ],
)
def test_bad_values_raise_if_concrete_and_spoil_one_sample_if_traced(name, index, value, message):
    context = {"lengths": LENGTHS.copy(), "times": TIMES.copy(), "t0": np.zeros(3)}
    context[name][index] = value
    for given in (context, jax.device_put(context)):
        with pytest.raises(ValueError, match=f"Recurrence: .*{message}"):
            RNN(PARAMS, START, XS, **given)
    results = jax.device_get(traced(**context))
    for result, expected in zip(results, loop(gaps(TIMES, 0), LENGTHS), strict=True):
        assert np.isnan(result[1]).all()
        assert_close(result[::2], expected[::2])


@jax.jit
def slopes(context, counted):
    """Of the counted samples' sum, in the params and in the times, in both modes."""

    def loss(params, times):
        ys, state = RNN(params, START, XS, **context | {"times": times})
        return jnp.where(counted, ys.sum((1, 2)) + state.sum(1), 0).sum()

    return [mode(loss, (0, 1))(PARAMS, context["times"]) for mode in (jax.grad, jax.jacfwd)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"), [("lengths", 7), ("lengths", -1), ("times", -TIMES[1]), ("times", np.nan)]
)
def test_a_spoilt_sample_has_nan_derivatives_unless_it_is_masked_out(name, value):
    context, others = {"lengths": np.array([4, 4, 3]), "times": TIMES.copy()}, np.arange(3) != 1
    expected = jax.device_get(slopes(context, others))
    context[name][1] = value
    assert_close(slopes(context, others), expected)
    for of_params, of_times in slopes(context, ~others):
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(of_params))
        assert name != "times" or np.isnan(of_times[1]).all()


@pytest.mark.parametrize(
    ("xs", "context", "error", "message"),
    [
        (XS[0, 0], {}, ValueError, r"xs of shape \(\*batch, T, 2\), got \(2,\)"),
        (XS[..., :1], {}, ValueError, r"xs of shape \(\*batch, T, 2\), got \(3, 4, 1\)"),
        (XS, {"lengths": 2}, ValueError, r"lengths of shape \(3,\), got \(\)"),
        (XS, {"lengths": np.ones(3)}, TypeError, "lengths to be integers, got float64"),
        (XS, {"times": TIMES.T}, ValueError, r"times of shape \(4,\) or \(3, 4\), got \(4, 3\)"),
        (XS, {"times": TIMES, "t0": np.ones(4)}, ValueError, r"t0 of shape \(\) or \(3,\)"),
        (XS, {"times": TIMES, "dt": 1.0}, ValueError, "both dt and times"),
        (XS, {"t0": 0.0}, ValueError, "t0 without times"),
        (XS, {"dt": TIMES}, ValueError, r"dt of shape \(\) or \(3,\), got \(3, 4\)"),
        (XS, {"length": LENGTHS}, TypeError, "keyword 'length', but takes only .*lengths"),
    ],
)
def test_bad_arguments(xs, context, error, message):
    with pytest.raises(error, match=message):
        RNN(PARAMS, START, xs, **context)


def test_times_need_a_timed_cell():
    rnn = jc.Recurrence(jc.GRUCell(2, 3))
    with pytest.raises(TypeError, match="got the keyword 'times'"):
        rnn(random_params(rnn), None, XS, times=TIMES)


@pytest.mark.parametrize("cell", [jc.LSTMCell, jnp.tanh, RNN])
def test_only_a_cell_can_recur(cell):
    with pytest.raises(TypeError, match="Recurrence: expected a cell"):
        jc.Recurrence(cell)


def test_bad_stamps_that_a_jitted_function_closes_over_raise():
    for times in (-TIMES, jnp.asarray(-TIMES)):
        with pytest.raises(ValueError, match="never decrease"):
            jax.jit(lambda xs, times=times: RNN(PARAMS, START, xs, times=times))(XS)


def test_vmap_equals_a_batch():
    def one(state, xs, length):
        return RNN(PARAMS, state, xs, lengths=length, times=TIMES[0], t0=0)

    assert_close(jax.jit(jax.vmap(one))(START, XS, LENGTHS), loop(gaps(TIMES[[0] * 3], 0), LENGTHS))
