"""Problems of the Test Set for IVP Solvers (Mazzia and Magherini, University of Bari).

The equations are restated, and the reference values are as published. Each right-hand side takes
NumPy and JAX vectors alike, and returns a list.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Published(NamedTuple):
    """M y′ = rhs(t, y, constants) from t = 0, and the published y(end).

    `scale` is the size below which a component's error counts as absolute.
    """

    rhs: Callable[[Any, Any, Any], list[Any]]
    constants: Sequence[float]
    y0: Sequence[float]
    end: float
    scale: float
    reference: Sequence[float]
    mass: np.ndarray | None = None


def rober(t, y, constants):
    """Robertson's chemical kinetics."""
    y1, y2, y3 = y
    k1, k2, k3 = constants
    return [-k1 * y1 + k3 * y2 * y3, k1 * y1 - k2 * y2**2 - k3 * y2 * y3, k2 * y2**2]


def hires(t, y, constants):
    """The response of a plant to light."""
    y1, y2, y3, y4, y5, y6, y7, y8 = y
    return [
        -1.71 * y1 + 0.43 * y2 + 8.32 * y3 + 0.0007,
        1.71 * y1 - 8.75 * y2,
        -10.03 * y3 + 0.43 * y4 + 0.035 * y5,
        8.32 * y2 + 1.71 * y3 - 1.12 * y4,
        -1.745 * y5 + 0.43 * y6 + 0.43 * y7,
        -280 * y6 * y8 + 0.69 * y4 + 1.71 * y5 - 0.43 * y6 + 0.69 * y7,
        280 * y6 * y8 - 1.81 * y7,
        -280 * y6 * y8 + 1.81 * y7,
    ]


def vdpol(t, y, constants):
    """Van der Pol's oscillator."""
    y1, y2 = y
    (eps,) = constants
    return [y2, ((1 - y1**2) * y2 - y1) / eps]


_POLLU_REACTANTS = (
    [0], [1, 3], [4, 1], [6], [6], [6, 5], [8], [8, 5], [10, 1], [10, 0], [12], [9, 1], [13],
    [0, 5], [2], [3], [3], [15], [15], [16, 5], [18], [18], [0, 3], [18, 0], [19],
)  # fmt: skip


class _MassAction:
    """The rates of reactions, each computed anew whenever it is indexed."""

    def __init__(self, reactants, y, constants):
        self.reactants, self.y, self.constants = reactants, y, constants

    def __getitem__(self, index):
        return math.prod((self.y[i] for i in self.reactants[index]), start=self.constants[index])


def pollu(t, y, constants):
    """The chemistry of air pollution."""
    return _pollu_balances(list(_MassAction(_POLLU_REACTANTS, y, constants)))


def pollu_inline(t, y, constants):
    """`pollu` as model exporters write it, with each rate repeated wherever it is used."""
    return _pollu_balances(_MassAction(_POLLU_REACTANTS, y, constants))


def _pollu_balances(r):
    return [
        -r[0] - r[9] + r[10] + r[11] - r[13] + r[1] + r[21] - r[22] - r[23] + r[24] + r[2] + r[8],
        r[0] - r[11] - r[1] + r[20] - r[2] - r[8],
        r[0] - r[14] + r[16] + r[18] + r[21],
        r[14] - r[15] - r[16] - r[1] - r[22],
        r[12] + r[19] - r[2] + 2 * r[3] + r[5] + r[6],
        -r[13] + 2 * r[17] - r[19] + r[2] - r[5] - r[7],
        r[12] - r[3] - r[4] - r[5],
        r[3] + r[4] + r[5] + r[6],
        -r[6] - r[7],
        -r[11] + r[6] + r[8],
        -r[9] + r[10] + r[7] - r[8],
        r[8],
        r[9] - r[10],
        r[11] - r[12],
        r[13],
        r[15] - r[17] - r[18],
        -r[19],
        r[19],
        -r[20] - r[21] + r[22] - r[23] + r[24],
        r[23] - r[24],
    ]


def chemakzo(t, y, constants):
    """The Akzo Nobel reactor, a DAE of index 1. It is NaN where y2 < 0."""
    y1, y2, y3, y4, y5, y6 = y
    k1, k2, k3, k4, K, kla, Ks, p, H = constants
    r1 = k1 * y1**4 * y2**0.5
    r2 = k2 * y3 * y4
    r3 = k2 / K * y1 * y5
    r4 = k3 * y1 * y4**2
    r5 = k4 * y6**2 * y2**0.5
    Fin = kla * (p / H - y2)
    return [
        -2 * r1 + r2 - r3 - r4,
        -0.5 * r1 - r4 - 0.5 * r5 + Fin,
        r1 - r2 + r3,
        -r2 + r3 - 2 * r4,
        r2 - r3 + r5,
        Ks * y1 * y4 - y6,
    ]


def orego(t, y, constants):
    """The Oregonator, a model of the Belousov–Zhabotinsky reaction."""
    y1, y2, y3 = y
    s, q, w = constants
    return [s * (y2 + y1 * (1 - y2 - q * y1)), (y3 - (1 + y1) * y2) / s, w * (y1 - y3)]


def e5(t, y, constants):
    """A pyrolysis whose rate constants span 19 orders of magnitude."""
    y1, y2, y3, y4 = y
    a, b, c, m = constants
    of_y2, of_y4 = a * y1 - m * c * y2 * y3, b * y1 * y3 - c * y4
    return [-a * y1 - b * y1 * y3, of_y2, of_y2 - of_y4, of_y4]


def transamp(t, y, constants):
    """A two-stage transistor amplifier: the currents at its eight nodes, a DAE of index 1."""
    supply, thermal, alpha, beta, r0, r = constants
    xp = y.__array_namespace__()
    first, second = (beta * xp.expm1((y[i] - y[i + 1]) / thermal) for i in (1, 4))
    return [
        (y[0] - 0.1 * xp.sin(200 * np.pi * t)) / r0,
        (2 * y[1] - supply) / r + (1 - alpha) * first,
        y[2] / r - first,
        (y[3] - supply) / r + alpha * first,
        (2 * y[4] - supply) / r + (1 - alpha) * second,
        y[5] / r - second,
        (y[6] - supply) / r + alpha * second,
        y[7] / r,
    ]


def _transamp_mass():
    """Capacitors of 1 to 5 µF, each between two nodes or from one node to the ground."""
    node = np.eye(8)
    across = np.array([node[0] - node[1], node[2], node[3] - node[4], node[5], node[6] - node[7]])
    return -across.T @ np.diag(1e-6 * np.arange(1, 6)) @ across


PUBLISHED = {
    "ROBER": Published(
        rober,
        constants=(0.04, 30000000.0, 10000.0),
        y0=(1.0, 0.0, 0.0),
        end=1e11,
        scale=1e-10,
        reference=(2.083340149701255e-08, 8.333360770334713e-14, 0.999999979166505),
    ),
    "HIRES": Published(
        hires,
        constants=(),
        y0=(1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0057),
        end=321.8122,
        scale=0.001,
        reference=(
            0.0007371312573325668,
            0.0001442485726316185,
            5.888729740967575e-05,
            0.001175651343283149,
            0.002386356198831331,
            0.006238968252742796,
            0.002849998395185769,
            0.002850001604814231,
        ),
    ),
    "VDPOL": Published(
        vdpol,
        constants=(1e-06,),
        y0=(2.0, 0.0),
        end=2,
        scale=1,
        reference=(1.706167732170483, -0.8928097010247975),
    ),
    "POLLU": Published(
        pollu,
        constants=(
            0.35,
            26.6,
            12300.0,
            0.00086,
            0.00082,
            15000.0,
            0.00013,
            24000.0,
            16500.0,
            9000.0,
            0.022,
            12000.0,
            1.88,
            16300.0,
            4800000.0,
            0.00035,
            0.0175,
            100000000.0,
            444000000000.0,
            1240.0,
            2.1,
            5.78,
            0.0474,
            1780.0,
            3.12,
        ),
        y0=(
            0.0,
            0.2,
            0.0,
            0.04,
            0.0,
            0.0,
            0.1,
            0.3,
            0.01,
            0.0,
            0.0,
            0.0,
            0.0,
            0.0,
            0.0,
            0.0,
            0.007,
            0.0,
            0.0,
            0.0,
        ),
        end=60,
        scale=1e-06,
        reference=(
            0.05646255480022769,
            0.1342484130422339,
            4.139734331099427e-09,
            0.005523140207484359,
            2.018977262302196e-07,
            1.464541863493966e-07,
            0.07784249118997964,
            0.3245075353396018,
            0.007494013383880406,
            1.622293157301561e-08,
            1.135863833257075e-08,
            0.002230505975721359,
            0.000208716288279863,
            1.396921016840158e-05,
            0.008964884856898295,
            4.352846369330103e-18,
            0.006899219696263405,
            0.0001007803037365946,
            1.772146513969984e-06,
            5.682943292316392e-05,
        ),
    ),
    "CHEMAKZO": Published(
        chemakzo,
        constants=(18.7, 0.58, 0.09, 0.42, 34.4, 3.3, 115.83, 0.9, 737.0),
        y0=(0.444, 0.00123, 0.0, 0.007, 0.0, 0.35999964),
        end=180,
        scale=0.001,
        reference=(
            0.1150794920661702,
            0.001203831471567715,
            0.1611562887407974,
            0.0003656156421249283,
            0.01708010885264404,
            0.004873531310307455,
        ),
        mass=np.diag([1.0, 1, 1, 1, 1, 0]),
    ),
    "OREGO": Published(
        orego,
        constants=(77.27, 8.375e-6, 0.161),
        y0=(1.0, 2.0, 3.0),
        end=360,
        scale=1,
        reference=(1.000814870318523, 1228.178521549917, 132.0554942846706),
    ),
    # Hairer and Wanner's value at t = 1e7. At the Test Set's own end, 1e13, two components have
    # vanished, and the published values of the other two, which must be equal, share two digits.
    "E5": Published(
        e5,
        constants=(7.89e-10, 1.1e7, 1.13e3, 1e6),
        y0=(1.76e-3, 0.0, 0.0, 0.0),
        end=1e7,
        scale=1e-20,
        reference=(
            4.715033363040163e-10,
            1.818889586080702e-14,
            1.818881237678673e-14,
            8.348402029632169e-20,
        ),
    ),
    "TRANSAMP": Published(
        transamp,
        constants=(6.0, 0.026, 0.99, 1e-6, 1000.0, 9000.0),
        y0=(0.0, 3.0, 3.0, 6.0, 3.0, 3.0, 6.0, 0.0),
        end=0.2,
        scale=1,
        reference=(
            -0.005562145012262709,
            3.006522471903042,
            2.849958788608128,
            2.926422536206241,
            2.704617865010554,
            2.761837778393145,
            4.770927631616772,
            1.236995868091548,
        ),
        mass=_transamp_mass(),
    ),
}
