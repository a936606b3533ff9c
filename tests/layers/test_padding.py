"""Padding in a chain reaches no value and no gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params
from tests.layers.reference import Probe

LENGTHS = np.array([3, 1, 0])
KEEP = np.arange(3) < LENGTHS[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "context", "keep", "fills"),
    [
        (
            [jc.LayerNorm(2), jc.Chain(jc.Dense(2, 2), jc.Recurrence(Probe(), time_major=True))],
            {"lengths": LENGTHS, "mask": ~np.eye(3, k=-1, dtype=bool)},
            KEEP.T & ~np.eye(3, k=-1, dtype=bool),
            [np.nan, np.inf, 3e38],
        ),
        (
            [jc.Dense(2, 2), jax.nn.gelu, jc.Bidirectional(Probe())],
            {"mask": KEEP[:, ::-1]},
            KEEP[:, ::-1],
            [np.nan, -np.inf],
        ),
        (
            # The reciprocal turns the zeros of the dropped steps into infinities.
            [jc.Recurrence(Probe()), jnp.reciprocal, jc.Dense(3, 2), jc.Recurrence(Probe())],
            {"lengths": LENGTHS},
            KEEP,
            [np.nan],
        ),
    ],
    ids=["layers ahead", "a function ahead", "between two"],
)
def test_padding_reaches_no_gradient(layers, context, keep, fills):
    chain, xs = jc.Chain(*layers), normal(3, 3, 2)
    params = random_params(chain)

    def by_hand(params, x):
        for i, layer in enumerate(layers):
            if isinstance(layer, jc.Layer):
                taken = {} if isinstance(layer, jc.Dense | jc.LayerNorm) else context
                x = layer(params[f"layer_{i}"], None, x, **taken)[0]
            else:
                x = layer(jnp.where(keep[..., None], x, 1))
        return (x**2).sum()

    def loss(params, xs):
        return (chain(params, None, xs, **context)[0] ** 2).sum()

    expected = jax.jit(jax.value_and_grad(by_hand, (0, 1)))(params, xs)
    run = jax.jit(jax.value_and_grad(loss, (0, 1)))
    for fill in fills:
        assert_close(run(params, np.where(keep[..., None], xs, fill)), expected, 1e-5)


def test_a_function_that_moves_steps_loses_no_data_and_a_kept_nan_shows():
    rnn = jc.Recurrence(Probe(), time_major=True)
    chain, params, xs = (
        jc.Chain(lambda x: x.swapaxes(0, 1), rnn),
        random_params(rnn),
        normal(3, 3, 2),
    )
    xs[0, 0] = np.nan
    ys, _ = chain({"layer_1": params}, None, xs, lengths=LENGTHS)
    np.testing.assert_array_equal(ys, rnn(params, None, xs.swapaxes(0, 1), lengths=LENGTHS)[0])
    assert np.isnan(np.asarray(ys)[:, 0]).all()


@pytest.mark.parametrize("context", [{"lengths": [1, 2]}, {"mask": KEEP[:2]}, {"lengths": 1}])
def test_a_wrong_shape_is_still_reported(context):
    chain = jc.Chain(jc.Dense(2, 2), jc.Recurrence(Probe()))
    with pytest.raises(ValueError, match="Recurrence: expected (lengths|mask) of shape"):
        jax.eval_shape(chain, random_params(chain), None, normal(3, 3, 2), **context)
