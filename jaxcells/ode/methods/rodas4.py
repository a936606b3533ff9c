"""Rodas4. The coefficients are those listed in SciML's OrdinaryDiffEq.jl."""

import dataclasses

from jaxcells.ode.methods.rosenbrock import Rosenbrock, Tableau

# The last stages, and then the solution, each add the newest stage to this combination.
_LAST = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)


@dataclasses.dataclass(frozen=True)
class Rodas4(Rosenbrock):
    """A stiffly accurate method of order 4, with dense output of order 3.

    Hairer and Wanner (1996), Solving Ordinary Differential Equations II.

    Example:
        >>> def f(t, y, args):  # du/dt = −u and 0 = u + v − 1
        ...     return jnp.stack([-y[0], y[0] + y[1] - 1])
        >>> y0, mass = jnp.array([1.0, 0.0]), np.array([1.0, 0.0])
        >>> print(jc.solve(f, y0, [0, 1], method=jc.Rodas4(), mass_matrix=mass).ys[-1])
        [0.368 0.632]
    """

    order = 4
    error_order = 4
    dense_rows = 2
    tableau = Tableau(
        gamma=0.25,
        A=(
            (1.544,),
            (0.9466785280815826, 0.2557011698983284),
            (3.314825187068521, 2.896124015972201, 0.9986419139977817),
            _LAST,
            (*_LAST, 1.0),
        ),
        C=(
            (-5.6688,),
            (-2.430093356833875, -0.2063599157091915),
            (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
            (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
            (
                8.083246795921522,
                -7.981132988064893,
                -31.52159432874371,
                16.31930543123136,
                -6.058818238834054,
            ),
        ),
        c=(0.0, 0.386, 0.21, 0.63, 1.0, 1.0),
        d=(0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0),
        b=(*_LAST, 1.0, 1.0),
        error=(0.0, 0.0, 0.0, 0.0, 0.0, 1.0),
        dense=(
            (
                10.12623508344586,
                -7.487995877610167,
                -34.80091861555747,
                -7.992771707568823,
                1.025137723295662,
                0.0,
            ),
            (
                -0.6762803392801253,
                6.087714651680015,
                16.43084320892478,
                24.76722511418386,
                -6.594389125716872,
                0.0,
            ),
        ),
    )
