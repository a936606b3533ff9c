"""The solvers compared, and the settings tried for each."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffrax
import jax
import optimistix

import jaxcells as jc
from benchmarks import timing
from benchmarks.stiff.problems import Form, Problem

MAX_STEPS = 16384
OURS = "jaxcells"


class Result(NamedTuple):
    """What every solver returns."""

    final: Any
    ok: Any
    steps: Any  # accepted and rejected


@dataclasses.dataclass(frozen=True)
class Solver:
    """One program of a library. Its tolerance and options are traced, so it compiles once.

    Attributes:
        solve: `solve(problem, form, rtol, **options)`.
        grid: The values to try for each option, in every combination.
    """

    library: str
    name: str
    solve: Callable[..., Result]
    grid: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)

    def settings(self) -> list[dict[str, Any]]:
        """Every combination of the options."""
        combinations = itertools.product(*self.grid.values())
        return [dict(zip(self.grid, values, strict=True)) for values in combinations]

    def compile(self, problem: Problem) -> tuple[Callable[..., Callable[[], Result]], float]:
        """A map from `(rtol, options)` to a call that solves, and the seconds spent compiling."""
        form = problem.native if self.library == OURS else problem.plain

        def run(y0: Any, args: Any, rtol: Any, options: dict[str, Any]) -> Result:
            return self.solve(problem, Form(form.f, y0, args), rtol, **options)

        def arguments(rtol: float, options: dict[str, Any]) -> tuple[Any, ...]:
            return jax.device_put((form.y0, form.args, rtol, options))

        compiled, seconds = timing.compile_timed(run, *arguments(1.0, self.settings()[0]))
        return lambda *setting: functools.partial(compiled, *arguments(*setting)), seconds


def jaxcells_default(problem: Problem, form: Form, rtol: Any) -> Result:
    """`jc.solve`, untuned."""
    solution = jc.solve(
        form.f,
        form.y0,
        (0.0, problem.end),
        form.args,
        rtol=rtol,
        atol=problem.scale * rtol,
        max_steps=MAX_STEPS,
    )
    final = jax.tree.map(lambda ys: ys[-1], solution.ys)
    return Result(final, solution.ok, solution.stats.accepted + solution.stats.rejected)


def kvaerno5_default(problem: Problem, form: Form, rtol: Any) -> Result:
    """`Kvaerno5()`, untuned."""
    controller = diffrax.PIDController(rtol, problem.scale * rtol)
    return _by_diffrax(problem, form, diffrax.Kvaerno5(), controller)


def kvaerno5_tuned(
    root_finder: Any, problem: Problem, form: Form, rtol: Any, slack: Any, pi: tuple[Any, Any]
) -> Result:
    """Kvaerno5 with a PI controller, and a root finder `slack` times looser than the steps."""
    atol = problem.scale * rtol
    method = diffrax.Kvaerno5(root_finder=root_finder(slack * rtol, slack * atol))
    controller = diffrax.PIDController(rtol, atol, pcoeff=pi[0], icoeff=pi[1])
    # ForwardMode gives plain `lax.while_loop`s, with nothing kept for a gradient.
    return _by_diffrax(problem, form, method, controller, adjoint=diffrax.ForwardMode())


def _by_diffrax(
    problem: Problem, form: Form, method: Any, controller: Any, **options: Any
) -> Result:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(form.f),
        method,
        t0=0.0,
        t1=problem.end,
        dt0=None,
        y0=form.y0,
        args=form.args,
        stepsize_controller=controller,
        max_steps=MAX_STEPS,
        throw=False,
        **options,
    )
    ok = solution.result == diffrax.RESULTS.successful
    return Result(solution.ys[-1], ok, solution.stats["num_steps"])


_PI = ((0.0, 1.0), (0.3, 0.6), (0.4, 0.3))

SOLVERS = (
    Solver(OURS, "Rodas5P", jaxcells_default),
    Solver("diffrax", "Kvaerno5", kvaerno5_default),
    Solver(
        "diffrax",
        "Kvaerno5 + Chord",
        functools.partial(kvaerno5_tuned, optimistix.Chord),
        {"slack": (1.0, 1e2, 1e3), "pi": _PI},
    ),
    Solver(
        "diffrax",
        "Kvaerno5 + VeryChord",
        functools.partial(kvaerno5_tuned, diffrax.VeryChord),
        {"slack": (1e2, 1e3, 1e4), "pi": _PI},
    ),
)
