"""Preparing a driver for the derivatives that are being taken."""

import dataclasses
import warnings
from collections.abc import Sequence

import jax

from jaxcells.ode.autodiff.probe import Probe
from jaxcells.ode.autodiff.tape import Tape
from jaxcells.ode.driver import Driver
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Report
from jaxcells.ode.step import Values


def solve_with_probe(
    driver: Driver,
    problem: Problem,
    perturbed: Sequence[Problem],
    tape: Tape | None = None,
    kept: int = 0,
) -> tuple[Values, Report, Tape | None]:
    """Solve in steps that suit the derivatives too. Each of `perturbed` flags the inputs of one.

    The tape gets the sensitivities to `kept` entries: none, or all that have a probe.
    """
    degree, in_time = driver.method.dense_rows + 1, sum(each.breakpoints for each in perturbed)
    if in_time > degree:
        raise ValueError(
            f"solve: got a derivative of order {in_time} in ts or stops; expected at most "
            f"{degree}, the order of the dense output of {driver.method!r}. Use a method of "
            "higher order, or fixed_steps."
        )
    equation = differentiated(driver, perturbed).equation.for_probe()
    probe = Probe.of(problem, union(perturbed), len(perturbed), equation)
    probe = probe and dataclasses.replace(probe, kept=kept)
    return dataclasses.replace(driver, equation=equation).solve(problem, probe, tape)


def differentiated(driver: Driver, perturbed: Sequence[Problem]) -> Driver:
    """The driver for some derivatives. Each of `perturbed` flags the inputs of one."""
    flags = union(perturbed)
    constants = [i for i, flag in enumerate(flags.constants) if flag]
    equation = driver.equation.differentiated(constants, bool(flags.origin or flags.breakpoints))
    return dataclasses.replace(driver, equation=equation)


def union(perturbed: Sequence[Problem]) -> Problem:
    """The inputs that any of the derivatives is with respect to."""
    return jax.tree.map(lambda *each: any(each), *perturbed)


def warn_of_omissions(driver: Driver, perturbed: Sequence[Problem]) -> None:
    """Say what these derivatives leave out, if f is not smooth."""
    flags, equation = union(perturbed), differentiated(driver, perturbed).equation
    if flags.stops is not None and flags.breakpoints:
        # What happens at times that move is taken to be declared.
        equation = dataclasses.replace(equation, moving=frozenset("y"))
    if len(perturbed) == 1 and equation.rhs.traits.jump and (hidden := equation.switches.hidden):
        warnings.warn(
            f"solve: f has a switch inside {' and '.join(hidden)}, where it cannot be followed. If "
            "f jumps there, derivatives leave out the change in the time of that jump. Write it "
            "with jnp.where or lax.cond outside any long loop, or declare an Event.",
            stacklevel=2,
        )
    if len(perturbed) == 2 and not equation.switches.smooth:
        warnings.warn(
            "solve: f has a kink or a jump (such as relu, abs, maximum or where). If the solution "
            "crosses one, second and higher derivatives leave out the change in the time of that "
            "crossing, and are wrong. Use a smooth function, or differences of first derivatives.",
            stacklevel=2,
        )
