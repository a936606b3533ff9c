"""What a function of the time and the state does that a solver must allow for."""

from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxcells._jax.graph import Graph, Labels, at_any_depth
from jaxcells._jax.jaxprs import CUSTOM_RULES, name_of
from jaxcells._jax.kinds import is_jaxs_own, is_jump
from jaxcells._jax.slopes import OPAQUE, SINGULAR


class Traits(NamedTuple):
    """For each kind of operation, which of "t" and "y" reach one."""

    result: Labels
    jump: Labels  # a comparison, a rounding or the like
    singularity: Labels  # a finite function with an infinite slope, as sqrt at 0
    own_rule: Labels  # a derivative of the user's own, which need not be the true one
    custom_vjp: Labels
    one_way: Labels  # an operation that forward mode or reverse mode cannot pass

    @classmethod
    def of(cls, graph: Graph) -> "Traits":
        """The traits of a graph with inputs labelled "t" and "y"."""
        both, nodes = frozenset("ty"), list(at_any_depth(graph.nodes))

        def reaching(test: Callable[[JaxprEqn], bool]) -> Labels:
            return both & frozenset().union(*(n.reads for n in nodes if n.eqn and test(n.eqn)))

        return cls(
            both & frozenset().union(*(node.reads for node in graph.results)),
            reaching(is_jump),
            reaching(lambda eqn: name_of(eqn) in SINGULAR),
            reaching(_has_own_rule),
            reaching(lambda eqn: name_of(eqn) == "custom_vjp_call"),
            reaching(lambda eqn: name_of(eqn) in OPAQUE | {"custom_vjp_call", "while"}),
        )


def _has_own_rule(eqn: JaxprEqn) -> bool:
    name = name_of(eqn)
    return name == "stop_gradient" or (name in CUSTOM_RULES and not is_jaxs_own(eqn))
