"""The solvers in JAX, and the settings that each may try."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import jaxcells as jc
from benchmarks.stiff.problems import Form, Problem

OURS = "jaxcells"
CHECKPOINTS = 1024  # Enough that Diffrax's gradient seldom has to take a step twice.
FORWARD_INPUTS = 64  # The most for which a peer tries a gradient in forward mode.


class Result(NamedTuple):
    """The saved states or a gradient, whether the solve succeeded, and the steps tried or NaN."""

    value: Any
    ok: Any
    steps: Any
    by_method: Any = None  # our `stats.by_method`


@dataclasses.dataclass(frozen=True, eq=False)
class Solver:
    """A method, as `solve(problem, reverse, y0, args, rtol, **setting)`.

    `reverse` says whether reverse mode will be used, as it is for a gradient unless `forward` is
    set. The values in `grid` are traced, so that one compilation serves every setting. A solver on
    the `host` is instead `solve(problem, weights, rtol, **setting)`, which prepares a call.
    `weights` are the loss's, or None for one solve.
    """

    library: str
    name: str
    solve: Callable[..., Result]
    grid: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    host: bool = False
    forward: bool = False

    def settings(self) -> list[dict[str, Any]]:
        """Every combination of the values in the grid."""
        combinations = itertools.product(*self.grid.values())
        return [dict(zip(self.grid, values, strict=True)) for values in combinations]


def _jaxcells(
    problem: Problem, reverse: bool, y0: Any, args: Any, rtol: Any, **options: Any
) -> Result:
    form = problem.native(y0, args) if problem.native else Form(problem.f, y0, args)
    # The default is told the pattern only of a line, and Rodas5P by name that of any grid.
    told = problem.grid and (problem.grid.ndim == 1 or options.get("method") == jc.Rodas5P())
    solution = jc.solve(
        form.f,
        form.y0,
        np.append(0.0, problem.times),
        form.args,
        rtol=rtol,
        atol=problem.scale * rtol,
        max_steps=problem.max_steps,
        jac_sparsity=problem.grid.sparsity if told else None,
        **options,
    )
    saved, stats = jnp.concatenate(jax.tree.leaves(solution.ys), 1)[1:].ravel(), solution.stats
    return Result(saved, solution.ok, stats.accepted + stats.rejected, stats.by_method)


def _diffrax_default(problem: Problem, reverse: bool, y0: Any, args: Any, rtol: Any) -> Result:
    controller = diffrax.PIDController(rtol, problem.scale * rtol)
    return _diffrax(problem, y0, args, solver=diffrax.Kvaerno5(), stepsize_controller=controller)


def _diffrax_tuned(
    method: Any,
    root_finder: Any,
    problem: Problem,
    reverse: bool,
    y0: Any,
    args: Any,
    rtol: Any,
    pi: tuple[Any, Any],
    slack: Any = None,
) -> Result:
    """With a PI controller, and any root finder `slack` times looser than the steps."""
    atol = problem.scale * rtol
    options = {"root_finder": root_finder(slack * rtol, slack * atol)} if root_finder else {}
    # ForwardMode gives plain `lax.while_loop`s, with nothing kept for a gradient.
    adjoint = diffrax.RecursiveCheckpointAdjoint(CHECKPOINTS) if reverse else diffrax.ForwardMode()
    controller = diffrax.PIDController(rtol, atol, pcoeff=pi[0], icoeff=pi[1])
    return _diffrax(
        problem, y0, args, solver=method(**options), stepsize_controller=controller, adjoint=adjoint
    )


def _diffrax(problem: Problem, y0: Any, args: Any, **options: Any) -> Result:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(problem.f),
        t0=0.0,
        t1=problem.end,
        dt0=None,
        y0=y0,
        args=args,
        max_steps=problem.max_steps,
        saveat=diffrax.SaveAt(ts=problem.times) if problem.saves > 1 else diffrax.SaveAt(t1=True),
        throw=False,
        **options,
    )
    ok = solution.result == diffrax.RESULTS.successful
    return Result(solution.ys.ravel(), ok, solution.stats["num_steps"])


def _tinydiffeq(
    problem: Problem,
    reverse: bool,
    y0: Any,
    args: Any,
    rtol: Any,
    pi: tuple[Any, Any],
    dt0: Any,
    max_steps: int | None = None,
) -> Result:
    import tinydiffeq  # Here, so that a comparison without it does not need it.

    # The default smallest step grows with the end time, and is too long for ROBER.
    controller = tinydiffeq.PIController(rtol, problem.scale * rtol, *pi, dt_min=1e-20)
    solution = tinydiffeq.solve_ode(
        lambda y, t, _, p: problem.f(t, y, p),
        tinydiffeq.Rodas5P() if problem.stiff else tinydiffeq.Tsit5(),
        0.0,
        problem.end,
        y0,
        p=args,
        dt_0=dt0,
        save_at=tinydiffeq.SaveAt(ts=jnp.asarray(problem.times)) if problem.saves > 1 else None,
        controller=controller,
        max_steps=max_steps or problem.max_steps,
        adaptive_loop="bounded" if reverse else "forward",
    )
    return Result(solution.xs.ravel(), solution.ok, solution.num_steps)


def gradient_ways(solver: Solver, problem: Problem, steps: Sequence[float]) -> list[Solver]:
    """A JAX peer's ways to a gradient, the likely winner first. One solve took so many `steps`."""
    ways = [solver]
    if solver.library == "tinydiffeq":  # Its reverse mode pays for every step that is allowed.
        limits = {min(2 ** math.ceil(math.log2(3 * n)), problem.max_steps) for n in steps}
        ways = [
            dataclasses.replace(
                solver,
                name=f"{solver.name}, max_steps={limit}",
                solve=functools.partial(solver.solve, max_steps=limit),
            )
            for limit in sorted(limits)
        ]
    if sum(part.size for part in (problem.y0, *problem.args)) <= FORWARD_INPUTS:
        ways.insert(0, dataclasses.replace(solver, name=f"{solver.name}, forward", forward=True))
    return ways


_PI = ((0.0, 1.0), (0.3, 0.6), (0.4, 0.3))


def _kvaerno(method: Any, root_finder: Any, slack: Sequence[float], pi: Sequence[Any]) -> Solver:
    name = f"{method.__name__} + {root_finder.__name__}"
    solve = functools.partial(_diffrax_tuned, method, root_finder)
    return Solver("diffrax", name, solve, {"slack": slack, "pi": pi})


DEFAULT = Solver(OURS, "default", _jaxcells)
# Each counts as a library, so that a race times them all.
TSIT5, ROCK4, RODAS5P = SINGLE = tuple(
    Solver(method.__name__, "alone", functools.partial(_jaxcells, method=method()))
    for method in (jc.Tsit5, jc.ROCK4, jc.Rodas5P)
)
KVAERNO5 = Solver("diffrax", "Kvaerno5", _diffrax_default)

# The likely winners of a library come first, so that the sweeps of the rest can stop early.
STIFF = (
    DEFAULT,
    Solver("tinydiffeq", "Rodas5P", _tinydiffeq, {"pi": _PI, "dt0": (1e-6, 1e-4, 1e-2)}),
    _kvaerno(diffrax.Kvaerno5, diffrax.VeryChord, (1e3, 1e2, 1e4, 1.0), _PI[:2]),
    _kvaerno(diffrax.Kvaerno5, optimistix.Chord, (1e2, 1.0, 1e3), _PI[:2]),
    _kvaerno(diffrax.Kvaerno3, diffrax.VeryChord, (1e3, 10.0), _PI[:2]),
    _kvaerno(diffrax.Kvaerno3, optimistix.Chord, (1e2, 1.0), _PI[:2]),
    KVAERNO5,
)
NON_STIFF = (
    DEFAULT,
    Solver("diffrax", "Tsit5", functools.partial(_diffrax_tuned, diffrax.Tsit5, None), {"pi": _PI}),
    Solver("tinydiffeq", "Tsit5", _tinydiffeq, {"pi": _PI, "dt0": (1e-2, 0.3)}),
)
