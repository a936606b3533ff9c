"""Preparing a stepper for the derivatives that are being taken."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxcells.ode.problem import Problem


def differentiated(stepper: Any, perturbed: Sequence[Problem]) -> Any:
    """The stepper for some derivatives. Each of `perturbed` flags the inputs of one."""
    flags = union(perturbed)
    constants = [i for i, flag in enumerate(flags.constants) if flag]
    equation = stepper.equation.differentiated(constants, flags.origin or flags.breakpoints)
    return dataclasses.replace(stepper, equation=equation)


def union(perturbed: Sequence[Problem]) -> Problem:
    """The inputs that any of the derivatives is with respect to."""
    return jax.tree.map(lambda *each: any(each), *perturbed)


def warn_of_omissions(stepper: Any, perturbed: Sequence[Problem]) -> None:
    """Say what these derivatives leave out, if f is not smooth."""
    flags, equation = union(perturbed), differentiated(stepper, perturbed).equation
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
