"""The run that every check starts from: a few sequences, taken sample by sample in Python."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcells._jax.values import is_inexact
from jaxcells.core.inputs import InputSpec, Part
from jaxcells.core.layer import Layer, setup
from jaxcells.core.mapping import PerSample
from jaxcells.core.placement import widened
from jaxcells.core.types import Params, PyTree, State
from jaxcells.layers.recurrence import Recurrence
from jaxcells.testing.compare import checking, require_finite

BATCH, STEPS = 3, 4


def quick_jit(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit` for a program that runs only a few times, so is not worth optimising."""
    return jax.jit(function, compiler_options=_quick_options())


@functools.cache
def _quick_options() -> dict[str, Any]:
    """Options that shorten compilation, of those that this version of XLA has."""
    wanted = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    known = {}
    for name, value in wanted.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
            known[name] = value
    return known


def pick(tree: PyTree, index: Any) -> PyTree:
    """Index every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def result_of(pair: tuple[PyTree, State]) -> dict[str, PyTree]:
    """`(y, state)` with names, for messages."""
    y, state = pair
    return {"y": y, "state": state}


@dataclasses.dataclass(frozen=True)
class Trial:
    """A cell's float64 results, as NumPy arrays with the leading axes `(BATCH, STEPS)`.

    The states are ones that the cell reached itself, so they are valid whatever it requires.
    """

    cell: Layer
    tolerance: float
    drawn: Params  # as `setup` made them
    params: Params  # the same, moved so that none is zero
    xs: PyTree
    context: dict[str, Any]  # `dt`, for a timed cell, and each `PerSample`
    shared: dict[str, Any]  # the other keywords
    before: State
    after: State
    ys: PyTree

    @classmethod
    def of(cls, cell: Layer, tolerance: float, **given: Any) -> "Trial":
        """Run the cell. x64 must be on."""
        rng = np.random.default_rng(0)
        with checking(cell, "hash"):
            hash(cell)
        with checking(cell, "setup"):
            drawn = jax.device_get(setup(jax.random.key(0), cell, jnp.float64)[0])
            require_finite({"params": drawn})
            params = jax.tree.map(lambda leaf: _moved(rng, leaf), drawn)
            start = jax.device_get(cell.init_state(params))
        xs = InputSpec.of(cell, cell.input_size).map(functools.partial(_drawn, rng))  # type: ignore[attr-defined]
        context = (
            {"dt": rng.uniform(0.2, 1, (BATCH, STEPS))}
            if "dt" in cell._description.keywords.named
            else {}
        )
        marked = {name: value for name, value in given.items() if isinstance(value, PerSample)}
        shared = {name: value for name, value in given.items() if name not in marked}
        context |= jax.tree.map(_at_every_step, marked)

        def sequence(sample: int) -> PyTree:
            state, steps = start, []
            for step in range(STEPS):
                x, own = pick((xs, context), (sample, step))
                y, new = jax.device_get(cell(params, state, x, **own, **shared))
                require_finite({"y": y})
                steps.append((state, new, y))
                state = new
            return _stacked(steps)

        with checking(cell, "step"):
            results = _stacked([sequence(sample) for sample in range(BATCH)])
        return cls(cell, tolerance, drawn, params, xs, context, shared, *results)

    def call(self, params: Params, state: State, x: PyTree, context: dict[str, Any]) -> PyTree:
        """One step of the cell."""
        return self.cell(params, state, x, **context, **self.shared)

    def run(self, params: Params, state: State, xs: PyTree, context: dict[str, Any]) -> PyTree:
        """The same steps by `Recurrence`, given a context with the axes `(batch, T)`."""
        own = {name: pick(value, np.s_[:, 0]) for name, value in context.items() if name != "dt"}
        if "dt" in context:
            own |= {"times": jnp.cumsum(context["dt"], 1), "t0": 0.0}
        return Recurrence(self.cell)(params, state, xs, **own, **self.shared)

    def inputs(self, index: Any) -> tuple[State, PyTree, dict[str, Any]]:
        """The state, the input and the context at `[sample, step]`."""
        return pick((self.before, self.xs, self.context), index)

    def result(self, index: Any) -> dict[str, PyTree]:
        """The output and the new state at `[sample, step]`."""
        return result_of(pick((self.ys, self.after), index))


def _drawn(rng: np.random.Generator, part: Part) -> np.ndarray:
    shape: Any = (BATCH, STEPS, *part.shape)
    if part.dtype is None:
        return rng.normal(size=shape)
    return rng.integers(2, size=shape).astype(part.dtype)


def _at_every_step(leaf: Any) -> np.ndarray:
    leaf = np.asarray(leaf)
    if not leaf.ndim or not len(leaf):
        raise ValueError(f"check_cell: expected a PerSample with a batch axis, got {leaf.shape}.")
    leaf = leaf.astype(widened(leaf.dtype, np.float64)) if is_inexact(leaf) else leaf
    return np.repeat(leaf[np.arange(BATCH) % len(leaf), None], STEPS, 1)


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _moved(rng: np.random.Generator, leaf: Any) -> np.ndarray:
    """Zeros become positive. The rest shrink a little, so they keep their signs and bounds."""
    if not is_inexact(leaf):
        return leaf
    amount = rng.uniform(0.05, 0.3, leaf.shape)
    return np.where(leaf == 0, amount, leaf * (1 - amount / 2)).astype(leaf.dtype)
