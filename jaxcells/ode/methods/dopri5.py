"""Dopri5."""

import dataclasses

from jaxcells.ode.methods.explicit import Explicit, Tableau, hermite

_B = (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
# Shampine (1986), Some practical Runge-Kutta formulas, Math. Comp. 46.
_D = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)


@dataclasses.dataclass(frozen=True)
class Dopri5(Explicit):
    """The explicit method of SciPy's `RK45`: order 5, with dense output of order 4.

    Dormand and Prince (1980), A family of embedded Runge-Kutta formulae, J. Comput. Appl. Math. 6.

    Example:
        >>> print(jc.solve(lambda t, y, k: -k * y, 1.0, [0, 1, 2], 1.0, method=jc.Dopri5()).ys)
        [1.    0.368 0.135]
    """

    order = 5
    error_order = 5
    tableau = Tableau(
        A=(
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
            _B,
        ),
        c=(1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0),
        b=_B,
        dense=(*hermite(_B), _D),
        error=(71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
        nested=True,
    )
