"""The coefficients of ROCK4, and the weights that we add for its dense output and its error.

`rock4.npz` holds those of Abdulle (2002), as listed in SciML's OrdinaryDiffEq.jl (MIT). Each of its
`degrees` m has 2m − 1 entries of `recurrence` (μ₁, then μⱼ and κⱼ), and a row of `a`, `b` and
`b_embedded` for the finishing stages. The three degrees above 120 are left out: their stability
polynomials reach 0.998 to 1.008 near hλ = −8.4.
"""

import functools
from importlib import resources
from typing import NamedTuple

import numpy as np

FINISHING = 4  # the stages that follow the recurrence
# s stages are stable for −hλ up to GROWTH·s² − OFFSET. Abdulle's 0.353 is too much at 67 stages.
GROWTH, OFFSET = 0.35, 3.0
MOST_STAGES = 124

# The rooted trees up to order 4, in the order of `_slope`.
_ORDER = np.array([1, 2, 3, 3, 4, 4, 4, 4])
_DENSITY = np.array([1, 2, 3, 6, 4, 8, 12, 24])
_SYMMETRY = np.array([1, 1, 2, 1, 6, 1, 2, 1])
# Abdulle's estimate fades like 1/s² on a smooth solution, though the error does not. So from this
# degree on it is kept as it is. Later lets errors outgrow the tolerance; earlier costs steps.
_ESTIMATE_AS_AT = 5
# The least weight of f at the end, the only stage to see a jump in the last quarter of a step. More
# would shorten stiff steps, as that stage magnifies their errors by hρ.
_LEAST_END_WEIGHT = 0.003
# The estimate's factor. With 1, a turn and a half of a circle ends 8 tolerances off. More costs
# steps.
_CAUTION = 2.0


class Tables(NamedTuple):
    """A row for each degree, except in `recurrence`.

    Weights are of what the recurrence has added to y, and then of h·f at the finishing stages.
    """

    degrees: np.ndarray
    reaches: np.ndarray  # the largest stable −hλ
    starts: np.ndarray  # in `recurrence`
    recurrence: np.ndarray  # μ, κ and the node c of each stage, from a degree's last to its first
    nodes: np.ndarray  # of the finishing stages, and of the end
    a: np.ndarray  # a row for each of those, so that the last is b
    error: np.ndarray  # weights, with that of h·f at the end last
    dense: np.ndarray  # weights, for each row of `Step.dense`


@functools.cache
def tables() -> Tables:
    """The tables, which are read when they are first needed."""
    with (resources.files(__package__) / "rock4.npz").open("rb") as file:
        given = dict(np.load(file))
    degrees, count = given["degrees"], len(given["degrees"])
    a = np.zeros((count, FINISHING + 1, FINISHING))
    a[:, *np.tril_indices(FINISHING, -1)], a[:, -1] = given["a"], given["b"]
    parts = np.split(given["recurrence"], np.cumsum(2 * degrees - 1)[:-1])
    recurrences, nodes, series = zip(*map(_expanded, parts, a), strict=True)

    # Abdulle's estimate gives the recurrence no weight, and so misses a jump of f early in a step.
    # Ours keeps his weight of f at the end, and has the opposite terms of order 4. With that sign,
    # what the finishing stages and the end see of a stiff error does not cancel.
    error = np.pad(given["b"], ((0, 0), (1, 1))) - np.pad(given["b_embedded"], ((0, 0), (1, 0)))
    leading = np.einsum("dw,dwt->dt", error, series)[np.minimum(degrees, _ESTIMATE_AS_AT) - 1]
    for weights, terms, wanted in zip(error, series, -leading, strict=True):
        weights[-1] = min(weights[-1], -_LEAST_END_WEIGHT)
        weights[:-1] = _fitted(terms[:-1], wanted - weights[-1] * terms[-1])

    # In the form of `Step`, θᵖ has the coefficients −1 up to row p − 2. f at either end is no part
    # of the dense output: Hermite's cubic would magnify the stiff errors there by hρ.
    exact = -1.0 * (np.arange(3)[:, None] <= _ORDER - 2) / _DENSITY
    dense = np.array([_fitted(terms[:-1], exact) for terms in series])
    reaches = GROWTH * (degrees + FINISHING) ** 2 - OFFSET
    starts = np.cumsum(degrees, dtype=np.int32) - degrees
    recurrence = np.vstack(recurrences)
    return Tables(degrees, reaches, starts, recurrence, np.array(nodes), a, _CAUTION * error, dense)


def _expanded(entries: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One degree's `Tables.recurrence` and `nodes`; and the B-series of all that has a weight."""
    rows, total, last = [], np.zeros(len(_ORDER)), np.zeros(len(_ORDER))
    for mu, kappa in np.insert(entries, 1, 0).reshape(-1, 2):
        rows.append((mu, kappa, total[0]))
        last = mu * _slope(total) + kappa * last
        total = total + last
    slopes = np.zeros((FINISHING + 1, len(_ORDER)))
    for i, weights in enumerate(a):
        slopes[i] = _slope(total + weights @ slopes[:-1])
    return np.array(rows[::-1]), slopes[:, 1], np.vstack([total, slopes])


def _slope(increment: np.ndarray) -> np.ndarray:
    """The B-series of h·f(y + increment), from that of the increment."""
    c, ac, acc, aac = increment[:4]
    return np.array([1, c, c**2, ac, c**3, c * ac, acc, aac])


def _fitted(series: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Weights that combine the series into `wanted`: exactly to order 3, and nearly at 4."""
    low, high = series[:, _ORDER < 4], (series / _SYMMETRY)[:, _ORDER == 4]
    weights = wanted[..., _ORDER < 4] @ np.linalg.pinv(low)
    free = np.linalg.svd(low)[0][:, -1:].T  # Five weights under four conditions leave a line.
    missing = (wanted / _SYMMETRY)[..., _ORDER == 4] - weights @ high
    return weights + missing @ np.linalg.pinv(free @ high) @ free
