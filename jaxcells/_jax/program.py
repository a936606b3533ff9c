"""A user's function, traced once, with everything that it closes over made an argument.

That lets derivatives reach closed-over values. And because programs compare by their operations,
a function that is rebuilt on every call, such as a lambda, is still compiled only once, while a
function whose globals have changed is never mistaken for its former self.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxcells._jax.meshes import evaluate_here
from jaxcells._jax.values import PyTree, explicit_mesh


class Program:
    """`function(args, t, y)` as `program(constants, t, y)`."""

    def __init__(
        self, function: Callable[..., PyTree], args: list[Array], t: Any, y: Any, pool: list[Any]
    ) -> None:
        """Trace `function`, adding its arguments and closed-over arrays to `pool`, once each."""
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(args, t, y)
        self.jaxpr = closed.jaxpr
        self.structure: Any = jax.tree.structure(shapes)
        self.captured = len(closed.consts)
        self.explicit = explicit_mesh((closed.consts, args)) is not None
        self.uses = tuple(_position(pool, value) for value in (*closed.consts, *args))
        if hasattr(self.jaxpr, "with_consts"):  # Newer jaxprs would keep tracers alive.
            self.jaxpr, self.captured = self.jaxpr.with_consts(()), 0
        self._key = _fingerprint(self.jaxpr), self.structure, self.uses, self.explicit
        self._hash = hash(self._key)

    def __call__(self, constants: Sequence[Array], t: Array, y: Array) -> PyTree:
        values = [constants[index] for index in self.uses]
        captured, args = values[: self.captured], values[self.captured :]
        evaluate: Any = evaluate_here if self.explicit else jax.core.eval_jaxpr
        return self.structure.unflatten(evaluate(self.jaxpr, captured, *args, t, y))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


def _position(pool: list[Any], value: Any) -> int:
    for index, member in enumerate(pool):
        if member is value:
            return index
    pool.append(value)
    return len(pool) - 1


def _fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal for two jaxprs only if they compute the same thing. In doubt, unequal."""
    names: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, names.setdefault(var, len(names))

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    equations = tuple(
        (
            eqn.primitive,
            tuple(map(atom, (*eqn.invars, *eqn.outvars))),
            tuple((name, _parameter(value)) for name, value in sorted(eqn.params.items())),
        )
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(atom, jaxpr.outvars))


def _parameter(value: Any) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr) and not getattr(value, "consts", ()):
        return _fingerprint(getattr(value, "jaxpr", value))  # type: ignore[arg-type]
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    try:
        hash(value)
    except TypeError:
        return object()
    return value
