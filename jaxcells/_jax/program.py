"""A user's function, traced once, with everything that it closes over made an argument.

That lets derivatives reach closed-over values. And because programs compare by their operations,
a function that is rebuilt on every call, such as a lambda, is still compiled only once, while a
function whose globals have changed is never mistaken for its former self.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxcells._jax.fingerprint import fingerprint
from jaxcells._jax.jaxprs import Interpreter, Rule, opened, primitives
from jaxcells._jax.knots import Knots, knots_of
from jaxcells._jax.meshes import on_this_mesh
from jaxcells._jax.traits import Traits
from jaxcells._jax.values import PyTree, explicit_mesh


class Program:
    """`function(args, t, y)` as `program(constants, t, y)`."""

    def __init__(
        self, function: Callable[..., PyTree], args: list[Array], t: Any, y: Any, pool: list[Any]
    ) -> None:
        """Trace `function`, adding its arguments and closed-over arrays to `pool`, once each."""
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(args, t, y)
        self.structure: Any = jax.tree.structure(shapes)
        self.explicit = explicit_mesh((closed.consts, args)) is not None
        self.uses = tuple(_position(pool, value) for value in (*closed.consts, *args))
        self._jaxpr = opened(closed)
        if hasattr(self._jaxpr, "with_consts"):  # Newer jaxprs would keep tracers alive.
            self._jaxpr = self._jaxpr.with_consts(())
        self._key = fingerprint(self._jaxpr), self.structure, self.uses, self.explicit
        self._hash = hash(self._key)

    @functools.cached_property
    def traits(self) -> Traits:
        """What the function does with `t` and `y`."""
        return Traits.of(self._jaxpr)

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        """The names of the primitives that it uses."""
        return primitives(self._jaxpr)

    def knots(self, constants: Sequence[Array]) -> Knots:
        """The times at which it passes a knot of a path."""
        return knots_of(self._jaxpr, [constants[index] for index in self.uses])

    def __call__(
        self,
        constants: Sequence[Array],
        t: Array,
        y: Array,
        rules: Mapping[str, Rule] | None = None,
    ) -> PyTree:
        """Evaluate the function, with `rules` in place of the primitives of those names."""
        values = [*(constants[index] for index in self.uses), t, y]
        rules = {name: rule for name, rule in (rules or {}).items() if name in self.primitives}
        return self.structure.unflatten(self._evaluate(frozenset(rules.items()), *values))

    # A solve evaluates the function in many places. This way JAX traces and differentiates it once.
    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _evaluate(self, rules: frozenset[tuple[str, Rule]], *values: Array) -> list[Array]:
        interpreter = (on_this_mesh if self.explicit else Interpreter)(dict(rules))
        return interpreter.evaluate(self._jaxpr, *values)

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
