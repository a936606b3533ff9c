"""Euler, Heun and RK4, which have no error estimate."""

import dataclasses

from jaxcells.ode.methods.explicit import Explicit, Tableau


@dataclasses.dataclass(frozen=True)
class Euler(Explicit):
    """The explicit Euler method, of order 1, with linear dense output. It needs `fixed_steps`.

    In `solve_sde` it is the Euler-Maruyama method.

    Example:
        >>> sol = jc.solve(lambda t, y, _: -y, 1.0, [0, 1], method=jc.Euler(), fixed_steps=2)
        >>> print(sol.ys)  # (1 − 1/2)²
        [1.   0.25]
    """

    order = 1
    tableau = Tableau(A=(), c=(), b=(1.0,), dense=())


@dataclasses.dataclass(frozen=True)
class Heun(Explicit):
    """The explicit trapezoidal rule, and the default of `solve_sde`.

    In `solve` it needs `fixed_steps`, and has order 2, as its dense output has.

    Example:
        >>> sol = jc.solve(lambda t, y, _: -y, 1.0, [0, 1], method=jc.Heun(), fixed_steps=1)
        >>> print(sol.ys)  # 1 − 1 + 1/2
        [1.  0.5]
    """

    order = 2
    tableau = Tableau(A=((1.0,),), c=(1.0,), b=(1 / 2, 1 / 2), dense=((1 / 2, -1 / 2),))


@dataclasses.dataclass(frozen=True)
class RK4(Explicit):
    """The classical Runge-Kutta method: order 4, with dense output of order 3.

    It needs `fixed_steps`.

    Example:
        >>> sol = jc.solve(lambda t, y, k: -k * y, 1.0, [0, 1], 1.0, method=jc.RK4(), fixed_steps=1)
        >>> print(sol.ys)  # 1 − 1 + 1/2 − 1/6 + 1/24
        [1.    0.375]
    """

    order = 4
    tableau = Tableau(
        A=((1 / 2,), (0, 1 / 2), (0, 0, 1.0)),
        c=(1 / 2, 1 / 2, 1.0),
        b=(1 / 6, 1 / 3, 1 / 3, 1 / 6),
        # Hairer, Nørsett and Wanner, II.6.
        dense=((5 / 6, -1 / 3, -1 / 3, -1 / 6), (-2 / 3, 2 / 3, 2 / 3, -2 / 3)),
    )
