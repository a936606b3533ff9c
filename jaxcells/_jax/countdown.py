"""A recurrence of unknown length, whose gradient costs no more stages than it has taken.

A stage is `(left, state, memory) ↦ (state, memory)`, where `left` counts down to 0. It must be
linear in `memory`, with constant coefficients, so that the way back needs the states alone. And it
must change nothing while `left` is too large for it, as in a batch with a longer member.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells._jax.bounded import bounded_loop
from jaxcells._jax.jaxprs import Interpreter
from jaxcells._jax.operation import Arrays, Axes, Linear, LinearMap, Operation, Tangents

Pair: TypeAlias = tuple[Array, Array]
Stage: TypeAlias = Callable[[Array, Array, Array], Pair]

# The states that the way back holds at once. Their buffer is cleared on each use, which makes more
# costly; a longer recurrence is run again from its start for each such stretch.
_HELD = 32


def countdown(stage: Stage, count: Array, state: Array, memory: Array) -> Pair:
    """Take `count` stages, in a loop that has forward mode only."""
    return lax.fori_loop(
        jnp.int32(0), count, lambda i, pair: stage(count - 1 - i, *pair), (state, memory)
    )


def reversible_countdown(
    stage: Stage, count: Array, state: Array, memory: Array, most: int
) -> Pair:
    """`countdown` with every derivative, for a `count ≤ most` that is not batched."""
    traced = jax.make_jaxpr(stage)(count, state, memory)

    def closed(left: Array, state: Array, memory: Array, *constants: Array) -> Pair:
        state, memory = Interpreter({}).evaluate(traced, *constants, left, state, memory)
        return state, memory

    return _Countdown(closed, most)(count, state, memory, *traced.consts)


@dataclasses.dataclass(frozen=True, repr=False)
class _Countdown(Operation):
    """Its arguments are the count, the state, the memory, and the constants of the stage."""

    stage: Callable[..., Pair]
    most: int

    def run(self, *args: Array) -> Pair:
        return countdown(lambda *own: self.stage(*own, *args[3:]), *args[:3])

    def bounded(self, *args: Array) -> Pair:
        """`run`, in a way that JAX can transpose."""

        def turn(i: Array, pair: Pair) -> Pair:
            return self.stage(args[0] - 1 - i, *pair, *args[3:])

        return bounded_loop(turn, args[0], self.most, args[1:3])

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Pair, Arrays]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        count, state, *others = primals
        # Inside shard_map, each stage sums the gradient of a shared value across the devices.
        own = jax.typeof(state).manual_axis_type.varying
        shared = {x for i in given for x in own - jax.typeof(primals[i]).manual_axis_type.varying}
        if axes := tuple(sorted(shared)):
            count = lax.pcast(lax.pmax(count, axes), axes, to="varying")

        def at(run: Callable[..., Pair], args: Arrays, values: Leaves) -> list[Array]:
            return list(run(*replaced(args, values)))

        def push(run: Callable[..., Pair], args: Arrays, changes: Arrays) -> Arrays:
            inputs, moved = {i: args[i] for i in given}, dict(zip(given, changes, strict=True))
            return jax.jvp(functools.partial(at, run, args), (inputs,), (moved,))[1]

        def pull(args: Arrays, cotangents: Arrays) -> Arrays:
            inputs = {i: args[i] for i in given}
            pullback = jax.vjp(functools.partial(at, self.bounded, args), inputs)[1]
            return jax.tree.leaves(pullback(list(cotangents)))

        forward = LinearMap(*(functools.partial(push, run) for run in (self.run, self.bounded)))
        backward = LinearMap(functools.partial(self.undone, tuple(given)), pull)
        linear = Linear(forward, backward, len(primals))
        return self(*primals), linear(count, state, *others, *given.values())

    def undone(self, perturbed: tuple[int, ...], args: Arrays, cotangents: Arrays) -> Arrays:
        """The cotangents of the arguments at `perturbed`, from those of the results."""
        (count, *first), zero = args[:3], jnp.zeros_like(args[0])
        constants = {i: args[i] for i in perturbed if i >= 3}

        def stage(left: Array, pair: Pair, constants: Leaves) -> Pair:
            return self.stage(left, *pair, *replaced(args, constants)[3:])

        def hold(i: Array, carry: tuple[Pair, Array]) -> tuple[Pair, Array]:
            (pair, held), left = carry, count - 1 - i
            held = lax.dynamic_update_index_in_dim(
                held, pair[0], lax.rem(left, jnp.int32(_HELD)), 0
            )
            return stage(left, pair, constants), held

        def stretch(number: Array, carry: tuple[Array, Pair, Leaves]) -> tuple[Array, Pair, Leaves]:
            last = number * _HELD
            held = lax.fori_loop(zero, count - last, hold, (tuple(first), carry[0]))[1]

            def undo(i: Array, sums: tuple[Pair, Leaves]) -> tuple[Pair, Leaves]:
                pair = lax.dynamic_index_in_dim(held, i, 0, False), jnp.zeros_like(first[1])
                pullback = jax.vjp(functools.partial(stage, last + i), pair, constants)[1]
                of_pair, of_constants = pullback(sums[0])
                return of_pair, jax.tree.map(jnp.add, sums[1], of_constants)

            return held, *lax.fori_loop(zero, jnp.minimum(count - last, _HELD), undo, carry[1:])

        held = jnp.zeros_like(first[0], shape=(_HELD, *first[0].shape))
        carry = held, tuple(cotangents), jax.tree.map(jnp.zeros_like, constants)
        _, pair, totals = lax.fori_loop(zero, -(-count // _HELD), stretch, carry)
        return [totals[i] if i >= 3 else pair[i - 1] for i in perturbed]

    def vmap(self, args: Arrays, axes: Axes) -> Pair:
        model = next(arg for arg, axis in zip(args, axes, strict=True) if axis == 0)
        pair = jax.vmap(lambda _, *pair: pair, (0, *axes[1:3]))(model, *args[1:3])
        stage = jax.vmap(self.stage, (None, 0, 0, *axes[3:]))
        return dataclasses.replace(self, stage=stage)(args[0], *pair, *args[3:])
