"""What the Mambas and DeltaNet share: a short convolution, then a memory linear in itself."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.causal_conv import convolved, taps_of_sequence, taps_of_step
from jaxcells.core.cell import Breaks, Cell
from jaxcells.core.checks import name_of
from jaxcells.core.placement import at_least_float32, real_dtype, select, widened
from jaxcells.core.types import DType, Params, PyTree, State


class Mixer(Cell):
    """Project, convolve, update and read a memory, and project again.

    A subclass writes each stage for one step, and the memory's also for a whole sequence. All but
    the projections are computed in float32 or wider.
    """

    _state_type: ClassVar[Any]  # a NamedTuple of the convolution's past inputs and the memory

    def step(self, params: Params, state: State, x: Array) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        past, memory = at_least_float32(state)
        newest, bypass = self._project(params, x)
        taps, past = taps_of_step(past, newest)
        u = self._convolve(params, taps)
        memory, read = self._advance(params, memory, self._drive(params, u, bypass))
        return self._output(params, read, u, bypass), self._state_type(past, memory)

    def _sequence_form(
        self, params: Params, state: State, xs: Array, breaks: Breaks
    ) -> tuple[Array, State]:
        def each_step(stage: Any, *args: PyTree) -> PyTree:
            return jax.vmap(functools.partial(stage, params))(*args)

        past, memory = at_least_float32(state)
        first_past, first_memory = at_least_float32(breaks.initial or (None, None))
        newest, bypass = each_step(self._project, xs)
        taps, past = taps_of_sequence(past, newest, breaks._replace(initial=first_past))
        u = each_step(self._convolve, taps)
        drives = each_step(self._drive, u, bypass)
        if breaks.keep is not None:
            drives = select(breaks.keep, drives, jax.tree.map(jnp.zeros_like, drives))
        memory, reads = self._advance_all(params, memory, drives, breaks.reset, first_memory)
        return each_step(self._output, reads, u, bypass), self._state_type(past, memory)

    def _convolve(self, params: Params, taps: Sequence[Array]) -> Array:
        """SiLU of the short convolution, given its inputs from the oldest to the newest."""
        conv = self._conv(params)
        return jax.nn.silu(convolved(conv, taps) if conv else taps[-1])

    @abstractmethod
    def _project(self, params: Params, x: Array) -> tuple[Array, PyTree]:
        """The input of the convolution, and what bypasses it."""

    @abstractmethod
    def _conv(self, params: Params) -> Params:
        """The params of the convolution; empty if there is none."""

    @abstractmethod
    def _drive(self, params: Params, u: Array, bypass: PyTree) -> PyTree:
        """What the memory is given. All zeros must leave it as it is."""

    @abstractmethod
    def _advance(self, params: Params, memory: Array, drive: Any) -> tuple[Array, Array]:
        """The new memory, and what is read from it."""

    @abstractmethod
    def _advance_all(
        self, params: Params, memory: Array, drives: Any, reset: Array | None, initial: Any
    ) -> tuple[Array, Array]:
        """The last memory and all that is read, as if by `_advance` at each step."""

    @abstractmethod
    def _output(self, params: Params, read: Array, u: Array, bypass: PyTree) -> Array:
        """The output of the cell."""


def linear(layer: Params, x: Array) -> Array:
    """`weight @ x + bias`. The product is in the weight's dtype, and is then widened."""
    product = at_least_float32(x.astype(layer["weight"].dtype) @ layer["weight"].T)
    return product + at_least_float32(layer["bias"]) if "bias" in layer else product


def draw_dt_bias(
    key: Array, size: int, dtype: DType, low: float, high: float, floor: float
) -> Array:
    """A bias whose softplus is log-uniform from `low` to `high`, and at least `floor`."""
    log = jax.random.uniform(key, (size,), real_dtype(widened(dtype)), *map(math.log, (low, high)))
    dt = jnp.maximum(jnp.exp(log), float(floor))
    return (dt + jnp.log(-jnp.expm1(-dt))).astype(dtype)


def check_whole(owner: object, name: str, factor: float, size: int) -> None:
    """Require that a factor makes a whole number of a size."""
    if not math.isclose(factor * size, round(factor * size)):
        raise ValueError(
            f"{name_of(owner)}: expected {name} times {size} to be an integer, got {name}={factor}."
        )
