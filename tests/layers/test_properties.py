"""Seeded random masks, lengths, resets and stamps, against a loop over each sample."""

import jax
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params
from tests.layers.reference import Probe, call_batch_first, random_case, travel

ALL = "lengths mask resets times"


def flags(options):
    return {name: name != "return_sequence" for name in options.split()}


def expected(rnn, params, start, xs, context, keep):
    ys, states = [], []
    for i in np.ndindex(keep.shape[:-1]):
        steps = np.flatnonzero(keep[i])[:: -1 if rnn.reverse else 1]
        resets = np.flatnonzero(context["resets"][i]) if "resets" in context else ()
        times = context["times"][i] if "times" in context else None
        every, last, h = travel(params, start[i], xs[i], times, steps, resets)
        ys.append(every if rnn.return_sequence else last)
        states.append(h)
    return tuple(np.reshape(a, keep.shape[:-1] + a[0].shape) for a in (ys, states))


@pytest.mark.parametrize(
    ("batch", "keywords", "options"),
    [
        ((), ALL, ""),
        ((), "mask", "reverse time_major return_sequence checkpoint"),
        ((5,), "lengths resets", "reverse checkpoint"),
        ((5,), ALL, "time_major return_sequence"),
        ((3,), "resets", "reverse return_sequence"),
        ((5, 3), "lengths mask times", "reverse time_major"),
        ((2, 5), "mask resets", "checkpoint"),
        ((2, 3), "lengths", "return_sequence"),
    ],
    ids=str,
)
def test_recurrence_equals_a_loop(batch, keywords, options):
    rnn = jc.Recurrence(Probe(), **flags(options))
    params, run = random_params(rnn), jax.jit(rnn)
    for seed in range(30):
        xs, context, keep = random_case(seed, batch, keywords)
        start = normal(*batch, 3, seed=seed)
        result = call_batch_first(run, rnn, params, start, xs, context)
        assert_close(result, expected(rnn, params, start, xs, context, keep))


@pytest.mark.parametrize("options", ["", "reverse checkpoint return_sequence"])
def test_gradients_equal_differences_of_the_loop(options):
    rnn = jc.Recurrence(Probe(), **flags(options))

    def loss(arguments, context):
        return sum((result**2).sum() for result in rnn(*arguments, **context))

    gradient = jax.jit(jax.grad(loss))
    for seed in range(10):
        xs, context, keep = random_case(seed, (3,), "lengths mask resets")
        arguments, rng = (random_params(rnn), normal(3, 3), xs), np.random.default_rng(seed)
        leaves, structure = jax.tree.flatten(arguments)
        direction = [rng.normal(size=leaf.shape) for leaf in leaves]
        losses = []
        for step in (1e-6, -1e-6):
            moved = [a + step * d for a, d in zip(leaves, direction, strict=True)]
            results = expected(rnn, *structure.unflatten(moved), context, keep)
            losses.append(sum((result**2).sum() for result in results))
        found = jax.device_get(gradient(arguments, context))
        slope = sum(np.vdot(g, d) for g, d in zip(jax.tree.leaves(found), direction, strict=True))
        assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-4, abs=1e-4)
        assert not found[2][~keep].any()


@pytest.mark.parametrize(
    ("batch", "keywords", "merge", "options"),
    [
        ((5,), ALL, "concat", ""),
        ((), "resets", "sum", "checkpoint"),
        ((2, 5), "mask resets", "mean", "time_major return_sequence"),
    ],
    ids=str,
)
def test_bidirectional_equals_a_loop_over_each_episode(batch, keywords, merge, options):
    layer = jc.Bidirectional(Probe(), merge=merge, **flags(options))
    params, run = random_params(layer), jax.jit(layer)
    forward, backward = params["forward"], params["backward"]
    for seed in range(30):
        xs, context, keep = random_case(seed, batch, keywords)
        start = {"forward": normal(*batch, 3), "backward": normal(*batch, 3, seed=1)}
        ys, state = jax.device_get(call_batch_first(run, layer, params, start, xs, context))
        for i in np.ndindex(batch):
            steps, resets = np.flatnonzero(keep[i]), context["resets"][i]
            data = xs[i], context["times"][i] if "times" in context else None
            ahead = travel(forward, start["forward"][i], *data, steps, np.flatnonzero(resets))
            behind, h = travel(backward, start["backward"][i], *data, []), start["backward"][i]
            for episode in np.split(steps, np.flatnonzero(resets[steps]))[::-1]:
                if len(episode):
                    every, *rest = travel(backward, h, *data, episode[::-1])
                    behind, h = (behind[0] + every, *rest), backward["start"]
            a, b = (result[0 if layer.return_sequence else 1] for result in (ahead, behind))
            merged = {"concat": np.concatenate([a, b], -1), "sum": a + b, "mean": (a + b) / 2}
            assert_close(ys[i], merged[merge])
            assert_close((state["forward"][i], state["backward"][i]), (ahead[2], behind[2]))
