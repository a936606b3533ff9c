"""A cell in a closed loop."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax import loops
from jaxcells.core.batch_axes import told_batch
from jaxcells.core.calling import check_given, checked_context, context_for, sequence_key_for
from jaxcells.core.checks import check_array, check_callable, check_count, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import key_for_each, over_samples
from jaxcells.core.placement import place, select, vary, varying_axes
from jaxcells.core.types import Params, PyTree, Shape, State
from jaxcells.layers.checks import check_cell

Carry: TypeAlias = tuple[State, PyTree]  # the state and the input of a step
Given: TypeAlias = tuple[Array | None, PyTree]  # a step's key and its entry of `xs`
Step: TypeAlias = Callable[[Carry, Given], tuple[Carry, PyTree]]


def rollout(
    cell: Layer,
    params: Params,
    state: State,
    x: PyTree,
    *,
    steps: int,
    feedback: Callable[..., tuple[PyTree, PyTree]] | None = None,
    xs: PyTree = None,
    until: Callable[[PyTree], Array] | None = None,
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
        xs: What is known ahead, such as covariates: `(*batch, steps, ...)`, or a pytree of such
            arrays. Step i is then followed by `feedback(y, key, xs[i])`, so `xs[i]` goes into the
            input of step i + 1.
        until: `until(out)` gives one boolean, for one sample. After the first `out` for which it
            holds, that sample's state is held and its outs are zero, and the rest of its `xs` is
            ignored, NaN included. The step that ends it is a whole one, feedback included, and the
            loop still takes all its steps.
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
        >>> tokens, _ = jc.rollout(
        ...     model, params, state, jnp.ones(2), steps=5, xs=jnp.arange(5, 10),
        ...     feedback=lambda logits, key, token: (logits, token), until=lambda token: token == 7,
        ... )
        >>> print(tokens)
        [5 6 7 0 0]
    """
    check_cell("rollout", cell)
    if not (isinstance(steps, Integral) and steps == 0):
        check_count("rollout", steps=steps)
    context = context_for(cell, checked_context(cell, sequence_key_for(cell, key, context)))
    cell._description.input.checked_axes("rollout", x)
    check_given(cell, params, x)
    if feedback is None and xs is not None:
        raise TypeError(
            "rollout: got xs without feedback; expected feedback(y, key, x) to read it."
        )
    feed: Callable[..., tuple[PyTree, PyTree]] = _echo if feedback is None else feedback
    check_callable("rollout", feedback=feed, **({} if until is None else {"until": until}))
    x = jax.tree.map(jnp.asarray, x)
    samples = cell._description.input.samples(x)
    xs, blank = _by_step(xs, samples, steps)

    def fed_back(y: PyTree, key: Array | None, entry: PyTree) -> tuple[PyTree, PyTree]:
        return _checked(feed(y, key) if xs is None else feed(y, key, entry))

    def step(carry: Carry, given: Given) -> tuple[Carry, PyTree]:
        own, keys, (key, entry) = {}, None, given
        if key is not None:
            own["key"], key = jax.random.split(key)
            keys = key_for_each(key, samples) if samples.ndim else key
        with told_batch(dict(enumerate(samples.shape))):
            y, state = cell(params, carry[0], carry[1], **context, **context_for(cell, own))
        x, out = over_samples(fed_back, samples, y, keys, entry)
        return (state, x), out

    # The loop carries an input, so the first must be of the type of those that are fed back.
    keys = None if key is None else jax.random.split(key, max(steps, 1))
    first = None if keys is None else keys[0], blank
    x = jax.tree.map(_promoted, x, _like(x, jax.eval_shape(step, (state, x), first)[0][1]))
    axes = varying_axes((params, state, x, key, xs))

    def body(carry: Carry, given: Given) -> tuple[Carry, PyTree]:
        (state, x), out = step(carry, given)
        x = jax.tree.map(lambda new, old: new.astype(old.dtype), x, carry[1])
        return vary((state, _placed(x, samples)), axes), out

    start = vary((cell._description.start(params, state, x, **context), _placed(x, samples)), axes)
    given = None if keys is None else keys[:steps], xs
    if until is None:
        (state, _), outs = loops.scan(body, start, given, length=steps)
    else:
        _check_batched(start[0], samples.shape)
        ended, blank = vary((_placed(jnp.zeros_like(samples), samples), blank), axes)
        loop = start[0], ended, start, blank
        (state, *_), outs = loops.scan(_holding(body, until), loop, given, length=steps)
    return jax.tree.map(lambda out: jnp.moveaxis(out, 0, samples.ndim), outs), state


def _holding(step: Step, until: Callable[[PyTree], Array]) -> Callable[..., PyTree]:
    """The body of a loop in which each sample ends when `until` says so.

    A sample that has ended takes its last step again and again, and the results are discarded.
    Were it to go on, it might leave the cell's domain or read padding, and its zero cotangent times
    that NaN would spoil the gradient of the params. So the loop carries each sample's state,
    whether it has ended, and what that step starts from: the carry, and the entry of `xs`.
    """

    def ends(out: PyTree, ended: Array) -> Array:
        return ended | _checked_verdict(until(out))

    def body(loop: tuple[State, Array, Carry, PyTree], given: Given) -> tuple[PyTree, PyTree]:
        (state, ended, carry, last_entry), (key, entry) = loop, given
        entry = select(ended, last_entry, entry)
        after, out = step(carry, (key, entry))
        state, kept = select(ended, (state, jax.tree.map(jnp.zeros_like, out)), (after[0], out))
        ended = over_samples(ends, ended, out, ended)
        return (state, ended, select(ended, carry, after), entry), kept

    return body


def _by_step(xs: PyTree, samples: Array, steps: int) -> tuple[PyTree, PyTree]:
    """`xs`, checked and with time first; and zeros in the place of one step's entry."""
    rank, leading = samples.ndim, (*samples.shape, steps)
    for path, leaf in jax.tree.leaves_with_path(xs):
        name = "xs" + jax.tree_util.keystr(path)
        check_array("rollout", name, leaf)
        if leaf.shape[: rank + 1] != leading:
            raise ValueError(
                f"rollout: expected {name} to begin with (*batch, steps) = {leading}, "
                f"got the shape {leaf.shape}."
            )
    xs = _placed(xs, samples)
    blank = jax.tree.map(lambda a: jnp.zeros(samples.shape + a.shape[rank + 1 :], a.dtype), xs)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, rank, 0), xs), _placed(blank, samples)


def _echo(y: PyTree, key: Array | None) -> tuple[PyTree, PyTree]:
    return y, y


def _checked(result: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    if type(result) is not tuple or len(result) != 2:
        raise TypeError(
            f"rollout: expected feedback to return (next_x, out), got {name_of(result)}."
        )
    return jax.tree.map(jnp.asarray, result)


def _checked_verdict(result: Array) -> Array:
    expected = "rollout: expected until to return one boolean, for one sample"
    if not isinstance(result, bool | np.generic | np.ndarray | Array):
        raise TypeError(f"{expected}, got {name_of(result)}.")
    result = jnp.asarray(result)
    if result.dtype != bool or result.shape:
        error = TypeError if result.dtype != bool else ValueError
        raise error(f"{expected}, got {result.dtype} of shape {result.shape}.")
    return result


def _check_batched(state: State, batch: Shape) -> None:
    for leaf in jax.tree.leaves(state):
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"rollout: until holds each sample's own state, so expected every part of it to "
                f"begin with the batch axes {batch}, got the shape {leaf.shape}."
            )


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
