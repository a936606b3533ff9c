"""A cell in a closed loop."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax import loops
from jaxcells.core.batch_axes import told_batch
from jaxcells.core.calling import check_given, checked_context, context_for, sequence_key_for
from jaxcells.core.checks import check_callable, check_count, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import key_for_each, over_samples
from jaxcells.core.placement import place, vary, varying_axes
from jaxcells.core.types import Params, PyTree, State
from jaxcells.layers.checks import check_cell


def rollout(
    cell: Layer,
    params: Params,
    state: State,
    x: PyTree,
    *,
    steps: int,
    feedback: Callable[[PyTree, Array | None], tuple[PyTree, PyTree]] | None = None,
    key: Array | None = None,
    **context: Any,
) -> tuple[PyTree, State]:
    """Run a cell for so many steps, making each input from the output before it.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        params: Its params.
        state: The state to start from; None for the initial state.
        x: The first input, `(*batch, input_size)`.
        steps: How many steps to take.
        feedback: `feedback(y, key) -> (next_x, out)`, for one sample. Default: `(y, y)`. It is
            traced at every call, so put `jit` around a rollout that is repeated.
        key: From it, `feedback` gets a key for each sample and step; without it, None. A cell that
            takes a key gets others, so a `Dropout` in it is on.
        **context: Passed to the cell at every step.

    Returns:
        `(outs, state)`: every `out`, as `(*batch, steps, ...)`, and the state after the last step.

    Example:
        >>> model = jc.Chain(jc.GRUCell(2, 4), jc.Dense(4, 2))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> def greedy(logits, key):
        ...     return jax.nn.one_hot(logits.argmax(), 2), logits.argmax()
        >>> tokens, _ = jc.rollout(model, params, state, jnp.eye(2), steps=5, feedback=greedy)
        >>> print(tokens.shape, tokens.dtype)  # 5 tokens after each of 2 first inputs
        (2, 5) int32
    """
    check_cell("rollout", cell)
    if not (isinstance(steps, Integral) and steps == 0):
        check_count("rollout", steps=steps)
    context = context_for(cell, checked_context(cell, sequence_key_for(cell, key, context)))
    cell._description.input.checked_axes("rollout", x)
    check_given(cell, params, x)
    feedback = _echo if feedback is None else feedback
    check_callable("rollout", feedback=feedback)
    x = jax.tree.map(jnp.asarray, x)
    samples = cell._description.input.samples(x)

    def step(carry: tuple[State, PyTree], key: Array | None) -> tuple[tuple[State, PyTree], PyTree]:
        own, keys = {}, None
        if key is not None:
            own["key"], key = jax.random.split(key)
            keys = key_for_each(key, samples) if samples.ndim else key
        with told_batch(dict(enumerate(samples.shape))):
            y, state = cell(params, carry[0], carry[1], **context, **context_for(cell, own))
        x, out = over_samples(functools.partial(_checked, feedback), samples, y, keys)
        return (state, x), out

    # The loop carries an input, so the first must be of the type of those that are fed back.
    keys = None if key is None else jax.random.split(key, max(steps, 1))
    first = None if keys is None else keys[0]
    x = jax.tree.map(_promoted, x, _like(x, jax.eval_shape(step, (state, x), first)[0][1]))
    axes = varying_axes((params, state, x, key))

    def body(carry: tuple[State, PyTree], key: Array | None) -> tuple[tuple[State, PyTree], PyTree]:
        (state, x), out = step(carry, key)
        x = jax.tree.map(lambda new, old: new.astype(old.dtype), x, carry[1])
        return vary((state, _placed(x, samples)), axes), out

    start = vary((cell._description.start(params, state, x, **context), _placed(x, samples)), axes)
    (state, _), outs = loops.scan(body, start, None if keys is None else keys[:steps], length=steps)
    return jax.tree.map(lambda out: jnp.moveaxis(out, 0, samples.ndim), outs), state


def _echo(y: PyTree, key: Array | None) -> tuple[PyTree, PyTree]:
    return y, y


def _checked(feedback: Callable[..., Any], y: PyTree, key: Array | None) -> tuple[PyTree, PyTree]:
    result = feedback(y, key)
    if type(result) is not tuple or len(result) != 2:
        raise TypeError(
            f"rollout: expected feedback to return (next_x, out), got {name_of(result)}."
        )
    return jax.tree.map(jnp.asarray, result)


def _like(x: PyTree, fed_back: PyTree) -> PyTree:
    shapes = [jax.tree.map(lambda leaf: leaf.shape, tree) for tree in (x, fed_back)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"rollout: expected the next input to be shaped like x, {shapes[0]}, got {shapes[1]}. "
            "Give a feedback that makes an input of the cell's output."
        )
    return fed_back


def _promoted(first: Array, later: Any) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return first.astype(jnp.result_type(first, later.dtype))


def _placed(x: PyTree, samples: Array) -> PyTree:
    return jax.tree.map(lambda leaf: place(leaf, leaf.shape[samples.ndim :], samples), x)
