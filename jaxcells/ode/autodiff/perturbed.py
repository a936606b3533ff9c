"""Preparing a driver for the derivatives that are being taken."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxcells._jax.knots import JUMPS
from jaxcells._jax.switches import KINKS
from jaxcells.ode.autodiff.probe import Probe
from jaxcells.ode.autodiff.tape import Tape
from jaxcells.ode.control.adaptive import Adaptive
from jaxcells.ode.driver import Driver
from jaxcells.ode.loop import run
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
    equation = differentiated(driver, perturbed).equation.for_probe()
    probe = Probe.of(problem, union(perturbed), len(perturbed), equation)
    probe = probe and dataclasses.replace(probe, kept=kept)
    return run(dataclasses.replace(driver, equation=equation), problem, probe, tape)


def differentiated(driver: Driver, perturbed: Sequence[Problem]) -> Driver:
    """The driver for some derivatives. Each of `perturbed` flags the inputs of one."""
    flags = union(perturbed)
    constants = [i for i, flag in enumerate(flags.constants) if flag]
    equation = driver.equation.differentiated(constants, bool(flags.origin or flags.breakpoints))
    return dataclasses.replace(driver, equation=equation)


def union(perturbed: Sequence[Problem]) -> Problem:
    """The inputs that any of the derivatives is with respect to."""
    return jax.tree.map(lambda *each: any(each), *perturbed)


def to_higher_order(driver: Driver) -> Driver:
    """The driver for a derivative that is differentiated again, with respect to any input.

    Fixed steps do not shorten at a kink, so there the derivative stays that of the steps.
    """
    equation = driver.equation
    kinks = [KINKS] * isinstance(driver.control, Adaptive)
    moving = equation.moving.union("t", equation.rhs.uses, kinks)
    equation = dataclasses.replace(equation, moving=moving, higher_order=True)
    return dataclasses.replace(driver, equation=equation)


def check_switches(driver: Driver, perturbed: Sequence[Problem]) -> None:
    """Refuse these derivatives if f may switch where the solve cannot see it."""
    _check_degree(driver, perturbed)
    if driver.past:
        _check_echoes(driver, perturbed)
    flags, equation = union(perturbed), differentiated(driver, perturbed).equation
    # What happens at times that move is taken to be declared.
    declared = flags.stops is not None and flags.breakpoints and not driver.past
    moving = frozenset("y") if declared else equation.moving
    if names := equation.rhs.switches(moving).unfollowed:
        raise TypeError(
            f"{_owner(driver)}: got a derivative through {', '.join(names)}, where f may jump "
            "unseen; expected smooth operations, and jumps that are written with jnp.where or "
            "lax.cond outside any while_loop or long scan. Write it so, in a Python loop. If f "
            "does not jump there, as where an iteration tests for convergence, give that part a "
            "custom_jvp or use lax.custom_root."
        )
    second = len(perturbed) > 1 and isinstance(driver.control, Adaptive)
    if second and (names := equation.rhs.switches(moving | {KINKS}).unfollowed):
        raise TypeError(
            f"{_owner(driver)}: got a second derivative through {', '.join(names)}, where f has a "
            "kink that cannot be followed; expected relu, abs, maximum, max, sort or where, "
            "outside any scan or while_loop. Use these in a Python loop, or a smooth function, or "
            "differences of first derivatives."
        )


def _owner(driver: Driver) -> str:
    return "solve_dde" if driver.past else "solve"


def _check_echoes(driver: Driver, perturbed: Sequence[Problem]) -> None:
    """Refuse a derivative of a delay equation that needs a breaking point which steps pass over."""
    equation, order = differentiated(driver, perturbed).equation, len(perturbed)
    # With `JUMPS`, the knots of a path count as switches.
    if order > 1 and equation.rhs.switches(equation.moving | {JUMPS}).nodes:
        raise TypeError(
            "solve_dde: got a second derivative where f or the history jumps, or may; expected "
            "them to be continuous, with a kink written by relu, abs or maximum and not by where. "
            "Take differences of first derivatives instead."
        )
    if order > 2 and (
        "t" in equation.moving or equation.rhs.switches(equation.moving | {KINKS}).nodes
    ):
        raise TypeError(
            f"solve_dde: got a derivative of order {order} in the delays or ts, or through a kink; "
            "expected at most the second."
        )


def _check_degree(driver: Driver, perturbed: Sequence[Problem]) -> None:
    """Refuse to differentiate a step's polynomial in time more often than its degree allows."""
    method = min(reversed(driver.methods), key=lambda method: method.dense_order)
    # The time of an event moves with any input.
    events, degree = driver.equation.has_events, method.dense_order
    in_time = sum(events or each.breakpoints for each in perturbed)
    if in_time > degree and not driver.in_lockstep:
        where = "through an Event" if events else "in ts or stops"
        raise ValueError(
            f"{_owner(driver)}: got a derivative of order {in_time} {where}; "
            f"expected at most {degree}, the order of the dense output of {method!r}. Use "
            "a method of higher order, or fixed_steps with no events and without dense=True."
        )
