"""`Auto`: which methods a solve may take, in turn."""

import dataclasses
from typing import ClassVar

from jaxcells.core.types import DType
from jaxcells.ode.control import costs
from jaxcells.ode.equation import Equation
from jaxcells.ode.methods.base import Method
from jaxcells.ode.methods.rock4 import ROCK4
from jaxcells.ode.methods.rodas5p import Rodas5P
from jaxcells.ode.methods.tsit5 import Tsit5

# ROCK4 is compiled only from this many states on. A smaller system has a cheap Jacobian, and is
# seldom a grid; with a higher limit, short lines would take twice the time.
_LARGE = 150


@dataclasses.dataclass(frozen=True)
class Auto:
    """The default method: Tsit5 while that is cheapest, then ROCK4, then Rodas5P.

    It weighs what a step of each would cost against how far it would get, and never goes back.
    ROCK4 is only for a large system. Rodas5P is left out if its Jacobian would not fit in memory,
    or if f has a `custom_vjp`; otherwise a solve that fails starts afresh with Rodas5P alone. With
    a `mass_matrix` or `fixed_steps`, it is Rodas5P throughout.

    Example:
        >>> def relax(t, y, k):
        ...     return k * (jnp.cos(t) - y)
        >>> for k in (1.0, 1e5):
        ...     steps = jc.solve(relax, 1.0, [0, 2], k, method=jc.Auto()).stats.by_method
        ...     print(steps["Tsit5"] > 0, steps["Rodas5P"] > 0)
        True False
        True True
    """

    implicit: ClassVar[bool] = True  # in that it may use the Jacobian
    adaptive: ClassVar[bool] = True

    def methods(self, equation: Equation, size: int, dtype: DType) -> tuple[Method, ...]:
        """That of each phase, for a state of this size."""
        stiff = equation.has_jacobian and costs.jacobians_fit(equation, size, dtype)
        return Tsit5(), *[ROCK4()] * (size >= _LARGE), *[Rodas5P()] * stiff
