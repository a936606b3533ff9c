"""`solve_sde`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells._jax.failed import without_derivatives_unless
from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.checks import check_choice, check_flag, name_of
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import filled_unless, real_dtype, vary, varying_axes
from jaxcells.core.types import PyTree
from jaxcells.linalg.factor import check_dense_fits
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.methods.classical import Heun
from jaxcells.ode.noise.equation import SDE, Coefficient, NoisyMethod, trace_sde
from jaxcells.ode.noise.grid import Blocks, starts_and_sizes, step_ends
from jaxcells.ode.noise.integrate import Draws, Point, Scheme, integrate
from jaxcells.ode.noise.normals import seed_of
from jaxcells.ode.problem import Problem
from jaxcells.ode.results import Saves
from jaxcells.ode.setup import Inputs, working_dtype
from jaxcells.ode.solution import Solution, Stats, as_state, facts_of
from jaxcells.ode.solve import DEFAULTS, refuse_options
from jaxcells.ode.status import Cause, Reason, explanation, growth, status_of
from jaxcells.ode.throwing import raised_unless
from jaxcells.ode.times import Times, elapsed_times, from_start, may_be_coarse, too_coarse


def solve_sde(
    drift: Coefficient,
    diffusion: Coefficient,
    y0: PyTree,
    ts: ArrayLike | Sequence[float],
    args: PyTree = None,
    *,
    key: Array,
    calculus: Literal["ito", "stratonovich"],
    dt: ArrayLike | None = None,
    steps: int | None = None,
    noise: Literal["diagonal", "general"] = "diagonal",
    method: NoisyMethod = Heun(),  # noqa: B008 (it is immutable)
    t0: ArrayLike | None = None,
    throw: bool | None = None,
    **unsupported: object,
) -> Solution:
    """Solve dy = drift(t, y, args) dt + diffusion(t, y, args) dW for one path, by equal steps.

    `vmap` over keys gives many. Derivatives are those of the steps with their normal numbers held,
    with respect to `y0`, `ts`, `args` and whatever the functions close over.

    Args:
        drift: It returns a pytree like `y0`.
        diffusion: See `noise`.
        y0: A pytree of real or complex arrays. It fixes the dtype of the result.
        ts: The times to save at. They increase, and may repeat, and end in NaN as padding.
        args: Passed to both functions.
        key: It fixes the path, for these steps.
        calculus: How the equation is meant, "ito" or "stratonovich". Every method solves that one.
        dt: The longest step. It needs `dt`, `t0` and `ts` to be concrete.
        steps: In place of `dt`, the number of steps between saves.
        noise: "diagonal" for a diffusion like `y0`, with a real noise of its own in each entry;
            "general" if each leaf has one more axis, the last, over the noises that they share.
        method: `Heun()`, `Euler()` or, for a stiff drift, `Trapezoid()`.
        t0: The time of `y0`. Default: `ts[0]`.
        throw: As for `solve`.
        **unsupported: The other options of `solve` are refused.

    Returns:
        A `Solution`, whose `brownian` is W at `ts`: shaped like `ys`, or with general noise
        `(len(ts), noises)`. What a failure cut off is NaN, and so are its derivatives.

    Raises:
        SolveError: If the path is not finite, the status is concrete and `throw` is not false.

    Example:
        >>> drift, diffusion = lambda t, y, _: 0 * y, lambda t, y, _: y
        >>> key = jax.random.key(0)
        >>> sol = jc.solve_sde(drift, diffusion, 1.0, [0, 1], key=key, dt=1e-3, calculus="ito")
        >>> np.allclose(sol.ys, jnp.exp(sol.brownian - sol.ts / 2), rtol=0.01)
        True
    """
    refuse_options("solve_sde", unsupported)
    check_options("solve_sde", calculus, noise, method, throw)
    options.check_signature("solve_sde", "drift", drift)
    options.check_signature("solve_sde", "diffusion", diffusion)
    _check_key(key)
    y0, given = options.as_state("solve_sde", y0), options.as_times("solve_sde", "ts", ts)
    t0 = options.as_start("solve_sde", t0)
    layout, dtype = Layout.of(y0), working_dtype(y0)
    ends, (stamps, padded) = step_ends(t0, given, dt, steps, dtype), from_start(t0, given)
    times = elapsed_times(stamps, None, dtype, {}, t0)
    if method.implicit:
        check_dense_fits(layout.size, dtype, "Trapezoid() needs it whole.")

    with jax.default_matmul_precision("highest"):
        axes = varying_axes((y0, times, key))
        sde, constants = trace_sde(
            drift, diffusion, args, layout, dtype, axes, noise, calculus, method
        )
        scheme = Scheme(sde, blocks := Blocks.of(ends))
        kept = jax.ShapeDtypeStruct((len(ends) + blocks.length, layout.size + sde.noises), dtype)
        check_fits(kept, "the saves and a block of steps", "Shorten ts or y0.", "solve_sde")
        saves = Saves.of(given, stamps, padded, dtype)
        inputs = Inputs(y0, constants, None, DEFAULTS["rtol"], None, None, None)
        static = scheme, noise, may_be_coarse(times)
        with jax.disable_jit(False):  # The functions have been traced.
            solution = _solve(static, saves, inputs, times, key, ends)
    return raised_unless(solution.ok, solution, throw, explanation, facts_of(solution))


def check_options(owner: object, calculus: str, noise: str, method: object, throw: object) -> None:
    """Check the options that `SDECell` takes too."""
    check_choice(owner, "calculus", calculus, ("ito", "stratonovich"))
    check_choice(owner, "noise", noise, ("diagonal", "general"))
    if not isinstance(method, NoisyMethod):
        raise TypeError(
            f"{name_of(owner)}: expected method Euler(), Heun() or Trapezoid(), got {method!r}."
        )
    if throw is not None:
        check_flag(owner, throw=throw)


def _check_key(key: Array) -> None:
    dtype, shape = getattr(key, "dtype", type(key).__name__), np.shape(key)
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and len(shape) == 1):
        raise TypeError(
            f"solve_sde: expected one key, such as jax.random.key(0), got {dtype} of shape "
            f"{shape}. For several paths, vmap over their keys."
        )


@functools.partial(jax.jit, static_argnums=0)
def _solve(static: tuple[Scheme, str, bool], *arrays: PyTree) -> Solution:
    return with_auto_axes(functools.partial(_solution, *static), *arrays)


def _solution(
    scheme: Scheme,
    noise: str,
    checks_time: bool,
    saves: Saves,
    inputs: Inputs,
    times: Times,
    key: Array,
    ends: Array,
) -> Solution:
    sde, axes = scheme.sde, varying_axes((key, inputs, times))
    problem = inputs._replace(y0=vary(inputs.y0, axes)).problem("solve_sde", sde.drift, times)
    refusal = _refusal(sde, jax.lax.stop_gradient(problem), checks_time)
    valid = refusal == Reason.RUNNING.value

    # From here on, row 0 is the start.
    counts = jnp.pad(ends, (1, 0))[: len(saves.padded)]
    wanted = jnp.where(saves.padded, 0, counts).max()
    run = integrate(scheme, problem, Draws(seed_of(key), ends, jnp.where(valid, wanted, 0)))
    ok = valid & (run.taken == wanted) & jnp.isfinite(problem.y0).all()
    reason = jnp.where(ok, Reason.DONE.value, jnp.where(valid, Reason.NOISY_STEP.value, refusal))
    start = Point(problem.y0, jnp.zeros_like(run.saved.w[0]))
    rows = Point(*(jnp.vstack(both)[: len(counts)] for both in zip(start, run.saved, strict=True)))
    y_end = jnp.where(ok, rows.y[(~saves.padded).sum() - 1], jax.lax.stop_gradient(run.last))
    t_end = problem.time(starts_and_sizes(problem.saves, ends, run.taken)[0])

    reached = valid & (counts <= run.taken)
    rows = filled_unless(reached & ~saves.padded, rows, jnp.nan)
    rows, sound = jax.tree.map(
        lambda a: a[-len(saves.ts) :], (rows, reached | (valid & saves.padded))
    )
    rows, (t_end, y_end) = without_derivatives_unless(
        [sound, ok], [rows, (jnp.where(ok, saves.last, t_end), y_end)], problem
    )

    dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(inputs.y0))
    real = dataclasses.replace(sde.layout, complex=(False,) * len(dtypes))
    brownian = (
        rows.w if noise == "general" else as_state(real, tuple(map(real_dtype, dtypes)), rows.w)
    )
    evaluations = run.taken * (1 + isinstance(sde.method, Heun))
    return Solution(
        saves.ts,
        as_state(sde.layout, dtypes, rows.y),
        status_of(reason),
        Stats(run.taken, 0 * run.taken, evaluations, {type(sde.method).__name__: run.taken}),
        (),
        t_end,
        as_state(sde.layout, dtypes, y_end),
        _cause=Cause(reason, growth(problem.y0, run.last), ok & sde.method.implicit),
        brownian=brownian,
    )


def _refusal(sde: SDE, problem: Problem, checks_time: bool) -> Array:
    """The `Reason` why these times will not do, or `RUNNING`."""
    drift, diffusion = (part.bind(problem.constants).rhs for part in (sde.drift, sde.diffusion))

    def both(t: Array, y: Array) -> Array:
        return jnp.concatenate([drift(t, y), diffusion(t, y).ravel()])

    reason = jnp.where(problem.direction < 0, Reason.BACKWARD_NOISE.value, Reason.RUNNING.value)
    if checks_time and "t" in sde.drift.rhs.traits.result | sde.diffusion.rhs.traits.result:
        coarse = too_coarse(problem._replace(atol=problem.atol[0]), both)
        reason = jnp.where(coarse, Reason.COARSE_TIMES.value, reason)
    return jnp.where(problem.refusal == Reason.RUNNING.value, reason, problem.refusal)
