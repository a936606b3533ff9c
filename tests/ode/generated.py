"""Families of random problems whose derivatives are known without `jc.solve`.

A family is written in natural units, in which states and inputs are of order 1. A draw adds the
units that the solver sees. All of a draw is data, so a family compiles once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from scipy.integrate import solve_ivp

from jaxcells.testing.trial import quick_jit

SAVES = 21


class Family(NamedTuple):
    """`x` holds the inputs that are differentiated, and `c` the constants that are not."""

    f: Callable  # (t, y, x, c)
    start: Callable  # (x, c)
    reference: Callable  # (ts, x, c) -> values, first and second derivatives
    draw: Callable  # (rng, regime) -> ts, x, c
    mass: Any = None


class Draw(NamedTuple):
    ts: np.ndarray
    x: np.ndarray
    c: np.ndarray
    state_units: np.ndarray
    input_units: np.ndarray


def draw(family, regime, seed):
    rng = np.random.default_rng([seed, *regime.encode()])
    ts, x, c = (np.array(part, float) for part in family.draw(rng, regime))
    decades = 6 if "scaled" in regime else 0
    units = (10 ** rng.uniform(-decades, decades, n) for n in (len(family.start(x, c)), len(x)))
    return Draw(ts, x, c, *units)


def closed_form(solution):
    """The reference for `solution(t, x, c)`."""
    orders = solution, jax.jacfwd(solution, 1), jax.jacfwd(jax.jacfwd(solution, 1), 1)
    return quick_jit(jax.vmap(lambda *at: [order(*at) for order in orders], (0, None, None)))


def saves(rng, end):
    return np.concatenate([[0], np.sort(rng.uniform(0, end, SAVES - 2)), [end]])


def rate(rng, regime):
    return 10 ** rng.uniform(3, 5) if "stiff" in regime else rng.uniform(0.5, 2)


# A state u that follows a drive, which is linear in a and quadratic in b, beside a slow state w.


def _forced(t, y, x, c):
    (u, w), (_, _, k, a, b), (unit_rate, gain, omega, nu) = y, x, c
    drive = gain * a * jnp.cos(omega * t) + b**2 * jnp.cos(nu * t)
    return jnp.stack([unit_rate * k * (drive - u), -0.01 * w])


def _forced_solution(t, x, c):
    (u, w, k, a, b), (unit_rate, gain, omega, nu) = x, c
    k = unit_rate * k

    def response(omega):
        wave = k * jnp.cos(omega * t) + omega * jnp.sin(omega * t)
        return k * (wave - k * jnp.exp(-k * t)) / (k**2 + omega**2)

    u = u * jnp.exp(-k * t) + gain * a * response(omega) + b**2 * response(nu)
    return jnp.stack([u, w * jnp.exp(-0.01 * t)])


def _draw_forced(rng, regime):
    u, w, k, a, b = rng.uniform(0.5, 1.5, 5)
    if "rest" in regime:
        u = a = b = 0
    if "large" in regime:
        w *= 1e5
    gain = "quadratic" not in regime  # Without it, no first derivative feels the drive.
    return saves(rng, 10), [u, w, k, a, b], [rate(rng, regime), gain, *rng.uniform(3, 7, 2)]


FORCED = Family(_forced, lambda x, c: x[:2], closed_form(_forced_solution), _draw_forced)


# Two logistic equations z' = r z (1 - z / K), coupled by a change of variables.

MIX = np.array([[1.0, 0.5], [-0.25, 1.0]])


def _logistic(t, y, x, c):
    z = np.linalg.inv(MIX) @ y
    return MIX @ (c * x[2] * z * (1 - z / x[3]))


def _logistic_solution(t, x, c):
    return MIX @ (x[3] / (1 + (x[3] / x[:2] - 1) * jnp.exp(-c * x[2] * t)))


def _draw_logistic(rng, regime):
    r, capacity = rng.uniform(0.5, 1.5, 2)
    z = capacity * (np.ones(2) if "rest" in regime else rng.uniform(0.1, 2, 2))
    return saves(rng, 5), [*z, r, capacity], [1, rate(rng, regime)]


LOGISTIC = Family(
    _logistic, lambda x, c: MIX @ x[:2], closed_form(_logistic_solution), _draw_logistic
)


# An index-1 DAE, manufactured so that u decays and the algebraic v equals `_target`.


def _target(t, u, x, c):
    return u**2 / 2 + x[2] * jnp.sin(c[0] * t) + x[3] ** 2 * jnp.sin(c[1] * t)


def _dae(t, y, x, c):
    (u, v), target = y, _target(t, y[0], x, c)
    return jnp.stack([v - target - x[1] * u, target + target**3 / 10 - v - v**3 / 10])


def _dae_solution(t, x, c):
    u = x[0] * jnp.exp(-x[1] * t)
    return jnp.stack([u, _target(t, u, x, c)])


def _draw_dae(rng, regime):
    x = rng.uniform(0.5, 1.5, 4)
    x[2:] *= "rest" not in regime
    return saves(rng, 6), x, rng.uniform(3, 7, 2)


DAE = Family(
    _dae,
    lambda x, c: _dae_solution(0.0, x, c),
    closed_form(_dae_solution),
    _draw_dae,
    np.diag([1.0, 0]),
)


# A smooth pulse into u, and then a long quiet decay. The solve sees the pulse because w, which u
# does not depend on, keeps its steps short at that time.


def _pulse(t, y, x, c):
    centre, width = c
    pulse = jnp.exp(-(((t - centre) / width) ** 2)) / width
    return jnp.stack([x[1] * pulse - 0.1 * y[0], -y[1] / width])


def _pulse_solution(t, x, c):
    centre, width = c
    shift = 0.05 * width
    area = erf((t - centre) / width - shift) + erf(centre / width + shift)
    dose = np.sqrt(np.pi) / 2 * jnp.exp(0.1 * centre + shift**2) * area
    return jnp.stack([(x[0] + x[1] * dose) * jnp.exp(-0.1 * t), jnp.exp(-t / width)])


def _draw_pulse(rng, regime):
    width = rng.uniform(0.03, 0.06)
    return [0, 10], [0, rng.uniform(0.5, 1.5)], [rng.uniform(5, 6) * width, width]


PULSE = Family(_pulse, lambda x, c: jnp.stack([x[0], 1]), closed_form(_pulse_solution), _draw_pulse)


# Van der Pol's oscillator, u' = v, ε v' = (1 - u²) v - p u, through two of its jumps.


def _oscillator(t, y, x, c):
    u, v = y
    return jnp.stack([v, ((1 - u**2) * v - x[2] * u) / c[0]])


def _oscillator_reference(ts, x, c, rtol=1e-13):
    """SciPy on the first and second variational equations of z = (u, v, p)."""

    def slope(t, flat):
        (u, v, p), first, second = flat[:3], flat[3:12].reshape(3, 3), flat[12:].reshape(3, 9)
        gradient = np.array([-2 * u * v - p, 1 - u**2, -u]) / c[0]
        hessian = np.array([[-2 * v, -2 * u, -1], [-2 * u, 0, 0], [-1, 0, 0]]) / c[0]
        out = np.zeros(39)
        out[:2] = v, ((1 - u**2) * v - p * u) / c[0]
        out[3:6], out[6:9] = first[1], gradient @ first
        out[12:21], out[21:30] = second[1], gradient @ second + (first.T @ hessian @ first).ravel()
        return out

    start = np.concatenate([x, np.eye(3).ravel(), np.zeros(27)])
    flat = solve_ivp(slope, ts[[0, -1]], start, "DOP853", ts, rtol=rtol, atol=rtol).y.T
    parts = np.split(flat, [3, 12], 1)
    return [part.reshape(len(ts), *[3] * (order + 1))[:, :2] for order, part in enumerate(parts)]


def _draw_oscillator(rng, regime):
    p = rng.uniform(0.9, 1.1)
    # Half a period lasts about 0.81 / p. Within a jump a tiny error in time is a large one in the
    # state, so the saves lie on the slow branches.
    times = 0.83 * (np.arange(SAVES - 1) % 3) + rng.uniform(0.1, 0.5, SAVES - 1)
    epsilon = {"mild": 1e-2, "sharp": 1e-3}[regime] * rng.uniform(0.5, 1)
    return np.append(0, np.sort(times)) / p, [2, rng.uniform(-1, 0), p], [epsilon]


OSCILLATOR = Family(_oscillator, lambda x, c: x[:2], _oscillator_reference, _draw_oscillator)
