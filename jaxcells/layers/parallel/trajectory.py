"""The states of a whole sequence as one array of real vectors, `(T, *batch, N)`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax import loops
from jaxcells.core.cell import closed_form_diagonal
from jaxcells.core.placement import select
from jaxcells.core.types import State
from jaxcells.layers.scan import scan
from jaxcells.layers.steps import Steps, Sweep
from jaxcells.linalg.coordinates import Coordinates


class Trajectory:
    """The equations that the states must satisfy: each is the step from the one before."""

    def __init__(self, sweep: Sweep, state: State, steps: Steps) -> None:
        self.sweep, self.steps = sweep, steps
        self.length, *batch = sweep.axes(steps)
        coordinates = Coordinates(state, len(batch))
        self.vector, self.state, self.size = coordinates.vector, coordinates.at, coordinates.size
        self.first = self.vector(state)

    def advance(self, vector: Array, step: Steps) -> Array:
        """One step."""
        return self.vector(self.sweep.step(self.state(vector), step)[0])

    def previous(self, vectors: Array) -> Array:
        """The state before each step."""
        return jnp.concatenate([self.first[None], vectors[:-1]])

    def residual(self, vectors: Array) -> Array:
        """Zero at the solution."""
        return vectors - jax.vmap(self.advance)(self.previous(vectors), self.steps)

    def sequential(self) -> Array:
        """The solution by the ordinary scan, whose very rounding a chaotic sequence depends on."""
        sweep = dataclasses.replace(self.sweep, outputs_state=True)
        _, states = scan(sweep, self.state(self.first), self.steps, reverse=False, checkpoint=False)
        return jax.vmap(self.vector)(states)

    def sequential_tangent(self, vectors: Array, forcing: Array) -> Array:
        """Solve (∂residual at `vectors`) v = `forcing`, step by step."""

        def one(change: Array, inputs: tuple[Array, Steps, Array]) -> tuple[Array, Array]:
            vector, step, push = inputs
            change = jax.jvp(lambda v: self.advance(v, step), (vector,), (change,))[1] + push
            return change, change

        inputs = self.previous(vectors), self.steps, forcing
        return loops.scan(one, jnp.zeros_like(forcing[0]), inputs)[1]

    def jacobians(self, vectors: Array, diagonal: bool) -> Array:
        """Each step's Jacobian, or only its diagonal."""
        return jax.vmap(self._diagonal if diagonal else self._matrix)(
            self.previous(vectors), self.steps
        )

    def _column(self, vector: Array, step: Steps, index: Array) -> Array:
        # The samples of a batch are independent, so one product serves them all.
        unit = jnp.zeros_like(vector) + self._is(index, vector).astype(vector.dtype)
        return jax.jvp(lambda v: self.advance(v, step), (vector,), (unit,))[1]

    def _is(self, index: Array, vector: Array) -> Array:
        return jax.lax.broadcast_to_rank(jnp.arange(self.size) == index, vector.ndim)

    def _matrix(self, vector: Array, step: Steps) -> Array:
        columns = jax.vmap(self._column, (None, None, 0), vector.ndim)
        return columns(vector, step, jnp.arange(self.size))

    def _diagonal(self, vector: Array, step: Steps) -> Array:
        before = self.sweep.before(self.state(vector), step)
        closed = closed_form_diagonal(self.sweep.cell, self.sweep.params, before, step.x)
        if closed is None:

            def add(index: Array, total: Array) -> Array:
                return total + self._is(index, vector) * self._column(vector, step, index)

            return jax.lax.fori_loop(0, self.size, add, jnp.zeros_like(vector))
        if step.reset is not None:
            closed = select(step.reset, jnp.zeros_like(closed), closed)
        return closed if step.keep is None else select(step.keep, closed, jnp.ones_like(closed))
