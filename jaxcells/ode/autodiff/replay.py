"""The derivative of a solve: that of taking the steps on its tape again.

First derivatives run loops of exactly the recorded length. JAX cannot differentiate those in
reverse, so higher derivatives go through a bounded loop that skips its unused part.

Each step is mapped over the batch *before* it is differentiated. The gradient of a shared weight
is then one matrix product, where mapping the finished gradient would make one for each member.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Linear, LinearMap
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import PyTree, Shape
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.problem import Problem, Stepper, Tape, Values


@dataclasses.dataclass(frozen=True)
class Replay:
    """The steps of a tape, as a function of the leaves of the problem at `perturbed`."""

    stepper: Stepper
    batch: Batch
    perturbed: tuple[int, ...]
    saved: Shape | None

    def tangent(self, leaves: Arrays, tape: Tape, tangents: Arrays) -> Arrays:
        """The tangents of the stepper's values. Reverse mode transposes this."""
        fixed, structure = jax.tree.flatten((list(leaves), tape))

        def flat(method: Callable[..., PyTree], **options: Any) -> Any:
            def function(fixed: Arrays, linear: Arrays) -> Arrays:
                run = _Run(self, *jax.tree.unflatten(structure, fixed))
                return jax.tree.leaves(method(run, list(linear), **options))

            return function

        forward = LinearMap(flat(_Run.push, bounded=False), flat(_Run.push, bounded=True))
        backward = LinearMap(flat(_Run.pull), flat(_Run.pull_bounded))
        return Linear(forward, backward, len(fixed))(*fixed, *tangents)


class _Run:
    """A replay with its arrays."""

    def __init__(self, replay: Replay, leaves: list[Array], tape: Tape) -> None:
        self.replay, self.batch, self.tape = replay, replay.batch, tape
        problem = self.batch.healthy(self.batch.structure.unflatten(leaves), tape.steps > 0)
        self.leaves = jax.tree.leaves(problem)
        self.inputs = [self.leaves[i] for i in replay.perturbed]
        self.count = unvmap_max(tape.steps.max(initial=0))
        # Inside shard_map, the gradient of a closed-over value is summed across devices at each
        # step, so they must all take the same number.
        self.axes = varying_axes(leaves)
        if shared := {axis for value in self.inputs for axis in self.axes - varying_axes(value)}:
            self.count = lax.pmax(self.count, tuple(sorted(shared)))

    def problem(self, inputs: list[Array]) -> Problem:
        perturbed = dict(zip(self.replay.perturbed, inputs, strict=True))
        return self.batch.structure.unflatten(replaced(self.leaves, perturbed))

    def start(self, inputs: list[Array]) -> Values:
        def one(problem: Problem) -> Values:
            shape = self.replay.saved
            return Values(problem.y0, None if shape is None else jnp.zeros(shape, problem.y0.dtype))

        return vary(self.batch.map(one)(self.problem(inputs)), self.axes)

    def retake(self, inputs: list[Array], index: Array, values: Values) -> Values:
        step = self.batch.map(self.replay.stepper.retake, 0, None, 0)
        return step(self.problem(inputs), self.tape, index, values)

    def values(self, inputs: list[Array], bounded: bool) -> Values:
        body = functools.partial(self.retake, inputs)
        if not bounded:
            return lax.fori_loop(jnp.int32(0), self.count, body, self.start(inputs))
        sizes = self.tape.states.shape[-2], self.replay.stepper.chunk
        return _bounded_loop(body, self.count, sizes, self.start(inputs))

    def push(self, tangents: list[Array], bounded: bool) -> Values:
        return jax.jvp(lambda inputs: self.values(inputs, bounded), (self.inputs,), (tangents,))[1]

    def pull_bounded(self, cotangents: list[Array]) -> list[Array]:
        pullback = jax.vjp(lambda inputs: self.values(inputs, True), self.inputs)[1]
        return pullback(_as_values(cotangents))[0]

    def pull(self, cotangents: list[Array]) -> list[Array]:
        """Go back through the chunks; in each, recompute the states and go back through them."""
        given, chunk, zero = _as_values(cotangents), self.replay.stepper.chunk, jnp.int32(0)
        blank, from_start = jax.vjp(self.start, self.inputs)

        def undo_step(index: Array, y: Array, carry: PyTree) -> PyTree:
            def step(inputs: list[Array], y: Array) -> Values:
                return self.retake(inputs, index, blank._replace(y=y))

            cotangent, total = carry
            part, cotangent = jax.vjp(step, self.inputs, y)[1](given._replace(y=cotangent))
            return cotangent, jax.tree.map(jnp.add, total, part)

        def undo_chunk(number: Array, carry: PyTree) -> PyTree:
            first = number * chunk
            y = lax.dynamic_index_in_dim(self.tape.states, number, -2, keepdims=False)
            if chunk == 1:
                return undo_step(first, y, carry)
            last = jnp.minimum(chunk, self.count - first) - 1

            def redo(i: Array, states: Array) -> Array:
                y = self.retake(self.inputs, first + i, blank._replace(y=states[i])).y
                return lax.dynamic_update_index_in_dim(states, y, i + 1, 0)

            states = lax.fori_loop(zero, last, redo, jnp.broadcast_to(y, (chunk, *y.shape)))
            return lax.fori_loop(
                zero, last + 1, lambda i, c: undo_step(first + last - i, states[last - i], c), carry
            )

        chunks = (self.count + chunk - 1) // chunk
        carry = given.y, jax.tree.map(jnp.zeros_like, self.inputs)
        cotangent, total = lax.fori_loop(
            zero, chunks, lambda i, c: undo_chunk(chunks - 1 - i, c), carry
        )
        return jax.tree.map(jnp.add, total, from_start(given._replace(y=cotangent))[0])


def _as_values(leaves: list[Array]) -> Values:
    return Values(leaves[0], leaves[1] if len(leaves) > 1 else None)


def _bounded_loop(
    body: Callable[[Array, PyTree], PyTree], count: Array, sizes: tuple[int, int], carry: PyTree
) -> PyTree:
    """`fori_loop(0, count, ...)` for `count ≤ sizes[0]·sizes[1]`, as transposable scans."""

    def scan(function: Callable[[Array, PyTree], PyTree], indices: Array, carry: PyTree) -> PyTree:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def turn(carry: PyTree, index: Array) -> tuple[PyTree, None]:
            return lax.cond(index < count, function, lambda _, carry: carry, index, carry), None

        return lax.scan(turn, carry, indices)[0]

    chunks, chunk = sizes

    def whole_chunk(first: Array, carry: PyTree) -> PyTree:
        return scan(body, first + jnp.arange(chunk, dtype=jnp.int32), carry)

    firsts = chunk * jnp.arange(chunks, dtype=jnp.int32)
    return scan(body if chunk == 1 else whole_chunk, firsts, carry)
