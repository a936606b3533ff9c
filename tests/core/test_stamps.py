"""Time stamps too coarse for their gaps are refused, and no others are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

EPOCH, STEPS = 1.7e9, np.arange(4)


class Gaps(jc.Cell):
    input_size = 1

    def init(self, key, dtype=jnp.float32):
        return {}

    def init_state(self, params):
        return jnp.zeros(())

    def step(self, params, state, x, *, dt):
        return dt, state


def gaps(times, reverse=False, **context):
    xs = np.zeros((*np.shape(times), 1), np.float32)
    return jc.Recurrence(Gaps(), reverse=reverse)({}, None, xs, times=times, **context)[0]


traced_gaps = jax.jit(gaps, static_argnames="reverse")


@pytest.mark.parametrize(
    ("times", "context"),
    [
        (np.float32(EPOCH + 5 * STEPS), {}),  # The spacing is 128, so every gap is 0.
        (np.float32(EPOCH + 99 * 128 * STEPS), {"reverse": True}),
        (np.float32(EPOCH + 86400 * np.array([0, 1, 1, 2])), {}),
        (np.float32(1e6 + 0.5625 * STEPS), {}),  # 9 spacings of 1/16
        (np.float32(1e6 + 0.1 * STEPS), {"t0": 0.0}),
        (np.float32(EPOCH + 86400 * STEPS), {"t0": np.float32(EPOCH - 5)}),
        (np.int32(EPOCH + 5 * STEPS), {"t0": np.float32(EPOCH - 500)}),
        (np.float16(100 + 0.1 * STEPS), {}),
        (np.asarray(255 + STEPS, jnp.bfloat16), {}),
    ],
)
@pytest.mark.slow(newest=True)
def test_coarse_stamps_raise_if_concrete_and_are_nan_if_traced(times, context):
    with pytest.raises(ValueError, match=rf"got {times.dtype} times.* too coarse"):
        gaps(times, **context)
    assert np.isnan(traced_gaps(times, **context)).all()


@pytest.mark.parametrize(
    "times",
    [
        np.float32(EPOCH + 100 * 128 * STEPS),
        np.float32(1e6 + 0.625 * STEPS),
        np.float32(2**24 - 4 + STEPS),
        np.float32([1e-5, 1, 1e5, 1e11]),  # Each gap is judged by its own stamps.
        np.float32([0.1, 0.1, 0.1, 0.1]),
        np.float32([0.1, 0.1, 0.2, 0.2]),
        np.asarray(250 + STEPS, jnp.bfloat16),
        np.int32(EPOCH + STEPS),
        EPOCH + 0.001 * STEPS,
    ],
)
def test_stamps_with_enough_digits(times):
    assert_allclose(gaps(times)[1:], np.diff(times.astype(float)), 1e-6)


def test_only_a_samples_own_gaps_count():
    times = np.float32(EPOCH + 12800 * np.array([[0, 1, 1, 2]] * 3))
    mask, resets = np.ones((3, 4), bool), np.zeros((3, 4), bool)
    mask[0, 2], resets[1, 2] = False, True
    found = traced_gaps(times, mask=mask, resets=resets)
    assert_allclose(found, [[0, 12800, 0, 12800]] * 2 + [[np.nan] * 4])
