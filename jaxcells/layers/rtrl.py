"""Real-time recurrent learning."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.failed import without_derivatives_unless
from jaxcells._jax.tangents import plus_tangent_of
from jaxcells._jax.values import is_inexact
from jaxcells.core.calling import check_given, checked_context, compiled, context_for
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description, is_trained
from jaxcells.core.layer import Component, Layer
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import cast, common_dtype, place, real_dtype, vary, varying_axes
from jaxcells.core.serving import serialisable
from jaxcells.core.stateful import check_state
from jaxcells.core.types import Params, PyTree, Shape, State
from jaxcells.core.wrapper import Wrapper
from jaxcells.layers.checks import check_cell, check_offline
from jaxcells.layers.sensitivity import jacobians, merged, reaching
from jaxcells.linalg.coordinates import Coordinates

_FIRST_ORDER = (
    "RTRL: got a derivative of a derivative in the params; expected only the first, which is all "
    "that the state carries. Differentiate a Recurrence of the cell itself instead."
)


@serialisable
class RTRLState(NamedTuple):
    """The state of an `RTRL`. Every array begins with the batch axes.

    Attributes:
        inner: The state of the cell.
        sensitivity: S = ∂inner/∂params, nested like the params. Each array is `(N, *param.shape)`,
            for the N rows of `state_jacobian`, or None for params that do not reach the state. For
            complex params, δ moves the state by Re(S δ).
        counted: N zeros. Under a derivative, their tangent is the part of that of `inner` which S
            accounts for.
        checksum: Of the params at the last step, to tell whether they differ at the next.

    Example:
        >>> _, state = jc.setup(jax.random.key(0), jc.RTRL(jc.LSTMCell(2, 4)))
        >>> isinstance(state, jc.RTRLState), state.inner.h.shape, state.sensitivity["bias_hh"].shape
        (True, (4,), (8, 16))
    """

    inner: State
    sensitivity: Params
    counted: Array
    checksum: Array


@dataclasses.dataclass(frozen=True, repr=False)
class RTRL(Wrapper):
    """A cell whose state also carries its derivative in the params (Williams and Zipser 1989).

        S′ = (∂state′/∂state) S + ∂state′/∂params

    It has the cell's params, outputs and keywords. Its state is an `RTRLState`; a call may also
    start from a state of the cell itself, which has no history. `grad` or `jvp` of one step in the
    params is exact through all earlier steps, and none of them is kept. For N numbers in the state
    and P params that reach it, a sample takes N·P numbers and N²·P operations.

    - A derivative in the params is for one change of them at all steps so far: S·δparams replaces
      what earlier steps contribute, so several steps under one `grad` count nothing twice. Such a
      `grad` keeps S for each step. If the params were updated on the way, S sums Jacobians at the
      old params, as in all online learning. If they differ between steps under one derivative, it
      is NaN.
    - Derivatives in inputs, keywords and the first state are the cell's own, for the steps that
      are inside the differentiated function. Earlier ones are constants, so whatever is learned
      and makes the input belongs inside the `RTRL`. A layer with params ahead of one is refused.
    - A second derivative in the params is a `TypeError`, and the derivative of S is NaN.
    - Samples must not mix, as they do in batch normalisation; S is then NaN.
    - To draw what the cell would, a batch through a `Zoneout` or a `Dropout` with a `key` costs
      the square of its size. `jax.vmap` over the samples, with a key for each, does not.

    Args:
        cell: A cell, or a chain of cells and stateless layers.

    Example:
        >>> model, xs = jc.RTRL(jc.GRUCell(2, 4)), jnp.ones((6, 2))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> _, state = jc.Recurrence(model)(params, state, xs[:5])
        >>> online = jax.grad(lambda p: model(p, state, xs[5])[0].sum())(params)
        >>> whole = jax.grad(lambda p: jc.Recurrence(model.cell)(p, None, xs)[1].sum())(params)
        >>> np.allclose(online["weight_hh"], whole["weight_hh"], atol=1e-6)
        True
    """

    layer: Layer = dataclasses.field(init=False)
    cell: Layer

    def __post_init__(self) -> None:
        check_cell(self, self.cell)
        check_offline(self, self.cell, "One around the whole cell is enough.")
        object.__setattr__(self, "layer", self.cell)

    def init_state(self, params: Params, x: PyTree = None) -> RTRLState:
        """The cell's initial state, with its derivative in the params."""
        return self._initial(params) if x is None else self._start(params, None, x)

    def __call__(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, RTRLState]:
        """Return the cell's output, and the new state."""
        check_given(self, params, x)
        context = context_for(self.cell, checked_context(self, context))
        if state is None and not self._inherits("init_state"):
            state = self.init_state(params, x)
        return self._step(params, state, x, **context)

    @compiled
    def _step(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, RTRLState]:
        def advance(params: Params, state: State, x: PyTree, **context: PyTree) -> State:
            return self.cell(params, state, x, **context)[1]

        state = self._start(params, state, x, **context)
        y, inner = self.cell(params, state.inner, x, **context)
        in_state, in_params = jacobians(self.cell, advance, params, state.inner, x, context)

        def carried(old: Array, direct: Array) -> Array:
            rank = in_state.ndim - 2
            axes = ((rank + 1,), (rank,)), (tuple(range(rank)),) * 2
            moved = jax.lax.dot_general(in_state.astype(old.dtype), old, axes, precision="highest")
            return moved + direct.astype(old.dtype)

        old = state.sensitivity
        new = jax.tree.map(carried, jax.lax.stop_gradient(old), in_params)
        arrays = {name: v for name, v in context.items() if not isinstance(v, bool | str)}
        causes = params, state.inner, x, arrays, jax.tree.map(jnp.sum, old)
        return y, _state_of(params, inner, _not_differentiable(new, causes), state.checksum)

    @compiled
    def _start(self, params: Params, state: State, x: PyTree, **context: PyTree) -> RTRLState:
        """The state that a call starts from, with S·δparams in the tangent of the cell's."""
        start, samples = self.cell._description.start, self._description.input.samples(x)
        fresh = not isinstance(state, RTRLState)
        given = state if fresh else state.inner
        inner = start(params, given, x, **context)
        like = self._one_sample(params, inner, samples.shape)
        if fresh:

            def first(params: Params, state: State, x: PyTree, **context: PyTree) -> State:
                return start(params, _parts_given(given, state), x, **context)

            found = jacobians(self.cell, first, params, inner, x, context)[1]
            state = like._replace(sensitivity=_not_differentiable(found, (params, x)))
        rest = state._replace(inner=None)
        check_state(self, rest, like, samples.shape, f"the batch axes {samples.shape}")
        rest = jax.tree.map(lambda a, b: place(a.astype(b.dtype), b.shape, samples), rest, like)
        inner, rest = vary((inner, rest), varying_axes((params, inner, rest)))
        checksum = vary(place(like.checksum, (), samples), varying_axes(rest))
        if fresh:  # With no history, the cell's state brings all of its tangent itself.
            return _state_of(params, inner, rest.sensitivity, checksum)

        # tangent − counted + S·δparams. After steps under this same derivative the last two cancel.
        # After steps outside it the first two are 0, or else a change of the first state.
        [counted] = without_derivatives_unless([rest.checksum == checksum], [rest.counted], ())
        state = _state_of(params, inner, rest.sensitivity, checksum)
        coordinates = Coordinates(inner, samples.ndim)

        def replaced(leaf: Array, old: Array, new: Array) -> Array:
            if not is_inexact(leaf):
                return leaf
            return plus_tangent_of(leaf - old, new, message=_FIRST_ORDER)

        changes = (coordinates.at(part) for part in (counted, state.counted))
        return state._replace(inner=jax.tree.map(replaced, inner, *changes))

    @compiled
    def _initial(self, params: Params, *, without_input: bool = False) -> RTRLState:
        """One sample's initial state, by `init_state` or `Description.start_without_input`."""
        make = self.cell._description.start_without_input if without_input else self.cell.init_state
        inner, fixed = make(params), jax.lax.stop_gradient(params)
        like = self._one_sample(params, inner, ())

        def flat(moving: Params) -> Array:
            return Coordinates(inner, 0).vector(make(merged(moving, fixed)))

        found = _not_differentiable(jax.jacrev(flat)(reaching(self.cell, fixed)), params)
        found = jax.tree.map(lambda a, b: a.astype(b.dtype), found, like.sensitivity)
        return _state_of(params, inner, found, like.checksum)

    def _one_sample(self, params: Params, inner: State, batch: Shape) -> RTRLState:
        """One sample's state, without the cell's and with S = 0, if the batch's fits in memory."""
        sample = jax.eval_shape(self.cell.init_state, params)
        if not any(map(is_inexact, jax.tree.leaves(sample))):
            raise TypeError(
                f"{name_of(self)}: expected a cell with a floating state, got {self.cell!r}."
            )
        size, dtype = Coordinates(sample, 0).size, real_dtype(common_dtype(inner))
        moving = reaching(self.cell, params)
        zeros = jax.tree.map(lambda a: jnp.zeros((size, *a.shape), a.dtype), cast(moving, dtype))
        parts = jax.tree.leaves(zeros)
        count = sum(part.size for part in jax.tree.leaves(moving))
        held = math.prod(batch) * sum(part.size * part.dtype.itemsize for part in parts)
        needed = [(part.shape, part.dtype) for part in parts] + [((size, size), dtype)]
        check_fits(
            [jax.ShapeDtypeStruct(batch + shape, dtype) for shape, dtype in needed],
            f"the sensitivity of {size} states to {count} params, for the batch axes {batch}, is "
            f"{held // 2**20} MiB. A step with it",
            "Use a smaller cell or batch, or backpropagate through a Recurrence.",
            owner=name_of(self),
        )
        return RTRLState(None, zeros, jnp.zeros(size, dtype), _checksum(moving))

    @property
    def _inner(self) -> list[Component]:
        return [self.cell]

    def _described(self, inner: list[Description]) -> Description:
        usual = dataclasses.replace(super()._described(inner), online=True)
        if not self._inherits("init_state"):
            return usual

        def start(params: Params, state: State, x: PyTree, **context: PyTree) -> RTRLState:
            return self._start(params, state, x, **context_for(self.cell, context))

        return dataclasses.replace(
            usual,
            start=start,
            start_without_input=functools.partial(self._initial, without_input=True),
            trained=is_trained(usual.trained),
        )


def _state_of(params: Params, inner: State, sensitivity: Params, checksum: Array) -> RTRLState:
    """The state with these parts, in which the tangent of `counted` is S·δparams."""
    batch, dtype = checksum.shape, real_dtype(common_dtype(inner))
    zeros = place(jnp.zeros((), dtype), (Coordinates(inner, len(batch)).size,), checksum)

    def term(param: Array, part: Array | None) -> Array | None:
        if part is None:
            return None
        return jnp.tensordot(part, param.astype(part.dtype), param.ndim, precision="highest").real

    terms = jax.tree.leaves(jax.tree.map(term, params, jax.lax.stop_gradient(sensitivity)))
    product = sum((part.astype(dtype) for part in terms), zeros)
    zeros = vary(zeros, varying_axes(product))
    counted = plus_tangent_of(zeros, product, message=_FIRST_ORDER)
    return RTRLState(inner, sensitivity, counted, checksum)


def _not_differentiable(sensitivity: Params, causes: PyTree) -> Params:
    """`sensitivity`, with a NaN derivative in all that it was computed from."""
    zero = vary(jnp.zeros((), jnp.float32), varying_axes(causes))
    [zero] = without_derivatives_unless([jnp.array(False)], [zero], causes)
    return jax.tree.map(lambda part: part + zero.astype(part.dtype), sensitivity)


def _parts_given(given: State, state: State) -> State:
    """`state`, with None for each part of a container's state that `given` leaves out."""
    if isinstance(given, dict):
        return {name: _parts_given(given.get(name), part) for name, part in state.items()}
    return None if given is None else state


def _checksum(params: Params) -> Array:
    """A sum of integers, which unlike one of floats is the same in any order."""
    total = jnp.zeros((), jnp.uint32)
    for leaf in jax.tree.leaves(jax.lax.stop_gradient(params)):
        for part in (leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,):
            bits = jax.lax.bitcast_convert_type(part.astype(jnp.float32).ravel(), jnp.uint32)
            odd = 2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1
            # The shift keeps two changes of sign from cancelling.
            total = np.uint32(31) * total + ((bits ^ (bits >> 16)) * odd).sum(dtype=jnp.uint32)
    return total
