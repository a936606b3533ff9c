"""The inputs in which a steady state has no derivative, since a change of them never settles.

That is so on an equilibrium that is not stable, and for a change that breaks a conservation law.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells.linalg.factor import as_dense
from jaxcells.ode.problem import Problem
from jaxcells.ode.settling import rest
from jaxcells.ode.settling.flow import Flow
from jaxcells.ode.settling.search import Search
from jaxcells.ode.system import System

# Beyond so many states the eigenvalues cost more than the search, so a power iteration stands in.
_EIGENVALUES_UP_TO = 1024
# A rate within so many roundings of the fastest is taken for the 0 of a conservation law.
_ROUNDINGS = 100


def instability(flow: Flow, problem: Problem, found: Search) -> tuple[Array, Array]:
    """Whether the state is not stable; and the extinct entries, if they alone make it so.

    An extinct entry is 0 from start to end, and no change of the others would revive it.
    """
    system, t, y = flow.system(problem), found.t, found.y
    if len(y) > _EIGENVALUES_UP_TO:
        return _amplifies(system, problem, found), jnp.zeros_like(y, bool)
    jacobian = system.jacobian(t, y).matrix()
    rates = as_dense(jacobian)
    if (mass := system.mass) is not None:
        rates = jax.vmap(lambda column: mass.rate(jacobian, column, 0 * y), 1, 1)(rates)
    rates = jnp.where(jnp.isfinite(rates), rates, 0)
    extinct = (y == 0) & (found.peak == 0) & (not flow.is_driven)
    others = jnp.where(extinct[:, None] | extinct[None], 0, rates)
    unstable, others_unstable = jax.vmap(_has_lasting_mode)(jnp.stack([rates, others]))
    revived = (extinct[:, None] & ~extinct[None] & (rates != 0)).any()
    return unstable, extinct & unstable & ~others_unstable & ~revived


def _has_lasting_mode(matrix: Array) -> Array:
    """Whether a solution of y′ = `matrix` y grows exponentially, or oscillates with no damping."""
    values, noise = jnp.linalg.eigvals(matrix), _ROUNDINGS * jnp.finfo(matrix.dtype).eps
    zero = noise * jnp.abs(values).max()
    undamped = (jnp.abs(values.imag) > zero) & (jnp.abs(values.real) <= noise * jnp.abs(values))
    return ((values.real > zero) | undamped).any()


def _amplifies(system: System, problem: Problem, found: Search) -> Array:
    """Whether trapezoidal steps of some size keep amplifying a perturbation.

    They amplify just the modes that grow, and most where the step is about the mode's time scale.
    """
    t, y, outlook = found.t, found.y, found.outlook
    scale = problem.tolerance(y)
    fastest = jnp.abs(rest.responses(system, t, y, scale) / scale[None]).max()
    longest = jnp.minimum(outlook.longest_exact, 4 * jnp.maximum(outlook.slowest, t))

    def at_size(last: tuple[Array, Array]) -> tuple[Array, Array]:
        solver = system.solver(t, y, last[0])

        def steps(v: Array, _: None) -> tuple[Array, Array]:
            v = lax.fori_loop(0, 128, lambda _, v: 2 * solver(0 * v, v) - v, v)
            return v, jnp.abs(v / scale).max()

        half, whole = lax.scan(steps, scale * rest.patterns(y)[-1], length=2)[1]
        return last[0] / 4, ~(whole < 100 * half)

    start = longest, jnp.zeros_like(longest, bool)
    return lax.while_loop(lambda last: ~last[1] & (last[0] * fastest > 0.25), at_size, start)[1]


def without_derivative(
    flow: Flow, problem: Problem, found: Search, extinct: Array, constants: Leaves
) -> Leaves:
    """For some constants, by position, the entries that revive the `extinct`, or make a leak."""
    t, y, outlook = found.t, found.y, found.outlook

    def gradients(y: Array) -> Callable[[Array], Leaves]:
        def f(given: Leaves) -> Array:
            return flow.equation.bind(replaced(problem.constants, given)).rhs(t, y)

        pull = jax.vjp(f, constants)[1]
        return lambda weights: jax.tree.map(jnp.abs, pull(weights)[0])

    # Many implicit steps leave only what is conserved, so their transpose weighs the entries of f
    # by how fast they change a conserved quantity, in tolerances.
    solver, size = flow.system(problem).solver(t, y, outlook.longest_exact), outlook.longest_exact
    patterns = rest.patterns(y)

    def conserved(f: Array) -> Array:
        change = lax.fori_loop(0, 6, lambda _, v: solver(0 * y, v), solver(f, 0 * y))
        return (patterns[0] * change / problem.tolerance(y)).sum() / size

    weights, at_rest = jax.grad(conserved)(0 * y), gradients(y)
    leaks, terms = at_rest(weights), jax.vmap(at_rest)(weights[None] * patterns)
    places = jnp.stack([problem.y0, (problem.y0 + y) / 2, y])
    revivals = jax.vmap(lambda y: gradients(y)(jnp.where(extinct, patterns[-1], 0)))(places)

    def flagged(value: Array, leak: Array, terms: Array, revival: Array) -> Array:
        # A leak is more than the rounding of terms that cancel, and shows within the time t.
        leaking = (leak > terms.max(0) / 100) & (leak * t * jnp.maximum(jnp.abs(value), 1) > 10)
        # Each entry of a matrix of rates is a leak, though the rates that it was built of are not.
        leaking &= (size >= 4 * outlook.slowest) & (value.ndim < 2)
        return leaking | (extinct.any() & (revival != 0).any(0))

    return jax.tree.map(flagged, constants, leaks, terms, revivals)
