"""A user's function, traced once, with everything that it closes over made an argument.

That lets derivatives reach closed-over values. And because programs compare by their operations,
a function that is rebuilt on every call, such as a lambda, is still compiled only once, while a
function whose globals have changed is never mistaken for its former self.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jaxcells._jax.elementwise import has_custom_rule, is_elementwise
from jaxcells._jax.fingerprint import fingerprint
from jaxcells._jax.graph import Graph, Labels
from jaxcells._jax.intervals import Interval
from jaxcells._jax.jaxprs import Interpreter, Rule, opened, primitives
from jaxcells._jax.kinds import is_lookup
from jaxcells._jax.knots import Lookup, knots_of, needs_levels
from jaxcells._jax.meshes import on_this_mesh
from jaxcells._jax.quotients import Blowup, Quotients
from jaxcells._jax.signs import signed
from jaxcells._jax.simplify import simplified
from jaxcells._jax.switches import Reading, Switches
from jaxcells._jax.timed import Ranging, Survey, TimeSwitches, is_rough_rule
from jaxcells._jax.traits import Traits
from jaxcells._jax.values import PyTree, explicit_mesh

Rules: TypeAlias = Mapping[str, Rule]
_Chosen: TypeAlias = Iterable[tuple[str, Rule]]  # the same, but hashable

# Every eager solve traces its function again, but need not read it again.
_graphs = weakref.WeakKeyDictionary["Program", dict[Hashable, Graph]]()


class Program:
    """`function(args, *inputs)` as `program(constants, *inputs)`. The last inputs are t and y."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        args: list[Array],
        inputs: Sequence[Array | jax.ShapeDtypeStruct],
        pool: list[Array],
    ) -> None:
        """Trace `function`, adding its arguments and closed-over arrays to `pool`, once each."""
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(args, *inputs)
        self.structure: Any = jax.tree.structure(shapes)
        self.explicit = explicit_mesh((closed.consts, args)) is not None
        self.uses = tuple(_position(pool, value) for value in (*closed.consts, *args))
        self._jaxpr = opened(closed)
        if hasattr(self._jaxpr, "with_consts"):  # Newer jaxprs would keep tracers alive.
            self._jaxpr = self._jaxpr.with_consts(())
        self._key = fingerprint(self._jaxpr), self.structure, self.uses, self.explicit
        self._hash = hash(self._key)

    @functools.cached_property
    def graph(self) -> Graph:
        """Its operations. The inputs are labelled by position in the pool, and then "t" and "y"."""
        return self._graph()

    def _graph(self, *opens: Callable[[JaxprEqn], bool]) -> Graph:
        known = _graphs.setdefault(self, {})
        if opens not in known:
            known[opens] = Graph(self._jaxpr, [*self.uses, "t", "y"], *opens)
        return known[opens]

    @functools.cached_property
    def time_switches(self) -> TimeSwitches | None:
        """The switches that depend on t alone, if there are any."""
        if "t" not in self.traits.result:
            return None
        return TimeSwitches(self._graph(is_rough_rule), frozenset("t"), frozenset("y")) or None

    @functools.cached_property
    def quotients(self) -> Quotients:
        """Those that may have a pole."""
        return Quotients(self._graph(is_rough_rule))

    @functools.partial(jax.jit, static_argnums=0)
    def denominators(self, constants: Sequence[Array], t: Array, y: Array) -> Array:
        """See `Quotients.denominators`."""
        values = [*(constants[index] for index in self.uses), t, y]
        return self.quotients.denominators(self._interpreter(()), values)

    def blowup(self, constants: Sequence[Array], t: Array, y: Array) -> Blowup:
        """See `Quotients.blowup`."""
        values = [*(constants[index] for index in self.uses), t, y]
        return self.quotients.blowup(self._interpreter(()), values)

    def survey(self, constants: Sequence[Array | None], start: Array, end: Array) -> Survey:
        """Those switches between two times. A constant that they do not read may be None."""
        assert self.time_switches is not None
        given = (constants[index] for index in self.uses)
        inputs = [None if value is None else Ranging.still(value) for value in given]
        t = Ranging(end, Interval(jax.lax.min(start, end), jax.lax.max(start, end)))
        return self.time_switches.survey(self._interpreter(()), [*inputs, t])

    @functools.cached_property
    def traits(self) -> Traits:
        """What the function does with `t` and `y`."""
        return Traits.of(self.graph)

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether entry i of its one result is sure to read no entry of y but entry i."""
        return is_elementwise(self._graph(has_custom_rule))

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        """The names of the primitives that it uses."""
        return primitives(self._jaxpr)

    @functools.cached_property
    def switches(self) -> Callable[[frozenset[Hashable]], Switches]:
        """The switches that some of "t", "y" and the constants, by position, can move."""
        plain = self.graph

        def of(moving: Labels) -> Switches:
            return Switches(
                self._graph(is_lookup) if needs_levels(plain, moving) else plain, moving
            )

        return functools.cache(of)

    def knots(self, constants: Sequence[Array]) -> tuple[list[Lookup], Labels]:
        """The times at which it passes a knot of a path; see `knots_of`."""
        return knots_of(self.graph, [constants[index] for index in self.uses])

    def __call__(self, constants: Sequence[Array], *inputs: Array, rules: Rules) -> PyTree:
        """Evaluate the function, with `rules` in place of the primitives of those names."""
        values = [*(constants[index] for index in self.uses), *inputs]
        return self.structure.unflatten(self._evaluate(self._needed(rules), *values))

    def read(
        self,
        moving: frozenset[Hashable],
        constants: Sequence[Array],
        t: Array,
        y: Array,
        forced: Any,
        rules: Rules,
    ) -> Reading:
        """Evaluate the function with its switches; see `Switches.read`."""
        values = [*(constants[index] for index in self.uses), t, y]
        return self._read(self._needed(rules), moving, values, forced)

    def signed(self, constants: Sequence[Array], t: Array, y: Array, rules: Rules) -> Array:
        """A real array with the signs of the function's result; see `signs`."""
        return self._signed(self._needed(rules), [*(constants[i] for i in self.uses), t, y])

    @functools.cached_property
    def _simplified(self) -> Jaxpr:
        """What is evaluated. The analyses read the function as it was written."""
        return simplified(self._jaxpr)

    def _needed(self, rules: Rules) -> _Chosen:
        return frozenset((name, rule) for name, rule in rules.items() if name in self.primitives)

    def _interpreter(self, rules: _Chosen) -> Interpreter:
        return (on_this_mesh if self.explicit else Interpreter)(dict(rules))

    # A solve evaluates the function in many places. This way JAX traces and differentiates it once.
    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _evaluate(self, rules: _Chosen, *values: Array) -> list[Array]:
        return self._interpreter(rules).evaluate(self._simplified, *values)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _read(self, rules: _Chosen, moving: Labels, values: list[Array], forced: Any) -> Reading:
        return self.switches(moving).read(self._interpreter(rules), values, forced)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _signed(self, rules: frozenset[tuple[str, Rule]], values: list[Array]) -> Array:
        return signed(self.graph, self._interpreter(rules), values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


def _position(pool: list[Array], value: Array) -> int:
    for index, member in enumerate(pool):
        if member is value:
            return index
    pool.append(value)
    return len(pool) - 1
