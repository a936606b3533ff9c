"""Rosenbrock23."""

import dataclasses
import math

from jaxcells.ode.methods.rosenbrock import Rosenbrock, Tableau

_GAMMA = 1 / (2 + math.sqrt(2))
_E32 = 6 + math.sqrt(2)


@dataclasses.dataclass(frozen=True)
class Rosenbrock23(Rosenbrock):
    """An L-stable method of order 2, with dense output of order 2. For loose tolerances.

    Shampine and Reichelt (1997), The MATLAB ODE Suite, SIAM J. Sci. Comput. 18(1).

    Example:
        >>> method = jc.Rosenbrock23()
        >>> sol = jc.solve(lambda t, y, k: -k * y, 1.0, [0, 1], 1e6, method=method, fixed_steps=1)
        >>> print(abs(sol.ys[-1]) < 1e-4)  # Even one step of a million time constants damps y.
        True
    """

    order = 2
    error_order = 3
    dense_rows = 1
    # In terms of the paper's stages, ours are hγ times k₁, k₂ − k₁ and k₃ − e₃₂(k₂ − k₁) − 2k₁.
    tableau = Tableau(
        gamma=_GAMMA,
        A=((0.5 / _GAMMA,), (1 / _GAMMA, 1 / _GAMMA)),
        C=((-1 / _GAMMA,), (-2 / _GAMMA, -_E32 / _GAMMA)),
        c=(0.0, 0.5, 1.0),
        d=(_GAMMA, 0.0, -_GAMMA),
        b=(1 / _GAMMA, 1 / _GAMMA, 0.0),
        error=(1 / (6 * _GAMMA), (_E32 - 2) / (6 * _GAMMA), 1 / (6 * _GAMMA)),
        dense=((0.0, -1 / (_GAMMA * (1 - 2 * _GAMMA)), 0.0),),
    )
