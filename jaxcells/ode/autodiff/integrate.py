"""A solve as one differentiable operation.

Undifferentiated, it runs the stepper and nothing else. Differentiated, it also carries a probe and
records a tape of the accepted steps, and the derivative is that of taking those steps again (see
`replay`, and `sensitivity` for a shortcut). Rejected steps and the choice of step sizes are no part
of it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Axes, Operation, Tangents
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import varying_axes
from jaxcells.core.types import PyTree
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.autodiff.perturbed import differentiated, warn_of_omissions
from jaxcells.ode.autodiff.probe import solve_with_probe
from jaxcells.ode.autodiff.replay import Replay
from jaxcells.ode.autodiff.sensitivity import inputs_with_probes
from jaxcells.ode.autodiff.tape import Blocks, Tape
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Report, Status
from jaxcells.ode.stepping.adaptive import Adaptive
from jaxcells.ode.stepping.stepper import Result, Stepper, Values

# Even an unused tape must be cleared, so a longer one is made only once this has proved too short.
FIRST_TAPE = 2**16


def integrate(stepper: Stepper, problem: Problem) -> Result:
    """The solution at the saves, whether each was reached, and the report."""
    long = isinstance(stepper, Adaptive) and stepper.max_steps > FIRST_TAPE and not stepper.keep_all
    return (_with_long_tape if long else _integrate)(stepper, problem)


def _integrate(stepper: Stepper, problem: Problem) -> Result:
    leaves, structure = jax.tree.flatten(stepper.prepare(problem))
    values, report, _ = _Integrate(stepper, Batch(structure))(*leaves)
    return Result(*stepper.outputs(problem, values, report), report, values)


_with_long_tape = jax.custom_jvp(_integrate, nondiff_argnums=(0,))


@functools.partial(_with_long_tape.defjvp, symbolic_zeros=True)
def _short_tape_first(stepper: Adaptive, primals: Any, tangents: Any) -> tuple[Result, Result]:
    leaves, structure = jax.tree.flatten(primals[0])
    pairs = enumerate(jax.tree.leaves(tangents))
    perturbed = {i: tangent for i, tangent in pairs if not isinstance(tangent, SymbolicZero)}

    def solve(stepper: Adaptive, inputs: dict[int, Array]) -> Result:
        return _integrate(stepper, jax.tree.unflatten(structure, replaced(leaves, inputs)))

    def in_two_tries(inputs: dict[int, Array]) -> Result:
        short = solve(dataclasses.replace(stepper, max_steps=FIRST_TAPE), inputs)
        full = unvmap_max(short.report.status == Status.MAX_STEPS.value).astype(jnp.int32)
        if axes := varying_axes(full):
            full = jax.lax.pmax(full, tuple(sorted(axes)))
        # Without `checkpoint`, the branch that is not taken would fill its tape with zeros.
        again = jax.checkpoint(functools.partial(solve, stepper))
        return jax.lax.cond(full, lambda: again(inputs), lambda: short)

    with jax.default_matmul_precision("highest"):
        return jax.jvp(in_two_tries, ({i: leaves[i] for i in perturbed},), (perturbed,))


@dataclasses.dataclass(frozen=True, repr=False)
class _Integrate(Operation):
    stepper: Stepper
    batch: Batch
    # For each derivative that is being taken, the leaves that it is with respect to.
    perturbed: tuple[tuple[bool, ...], ...] = ()

    def run(self, *leaves: Array) -> PyTree:
        solve = self._recorded if self.perturbed else self.stepper.solve
        values, report, tape = self.batch.map(solve)(self.batch.structure.unflatten(leaves))
        option = "max_steps" if isinstance(self.stepper, Adaptive) else "fixed_steps"
        check_fits(tape, "the record of the steps that a derivative needs", f"Lower {option}.")
        return values, report, tape

    def _recorded(self, problem: Problem) -> tuple[Values, Report, Tape]:
        stepper, steps = self.stepper, self.stepper.most_steps(problem)
        first = stepper.first_point(problem, differentiated=True)
        if isinstance(stepper, Adaptive):
            tape = Tape.blank(
                Blocks.of(steps, len(problem.y0)), first, stepper.most_firings(problem)
            )
            flags = list(map(self.batch.structure.unflatten, self.perturbed))
            count = inputs_with_probes(stepper, problem, flags[0])
            kept = count if len(flags) == 1 else 0
            values, report, tape = solve_with_probe(stepper, problem, flags, tape, kept)
            if count:  # A higher derivative reads none of these, but has the same results.
                found = tape.sensitivities or jax.tree.map(
                    lambda v: jnp.full_like(v, jnp.nan, shape=(*v.shape, count)), values
                )
                found = jax.tree.map(lambda slope: jnp.where(report.ok, slope, 0), found)
                tape = dataclasses.replace(tape, sensitivities=found)
        else:  # Fixed steps are sure to be taken, and so are all kept.
            values, report, tape = stepper.solve(
                problem, tape=Tape.blank(Blocks(steps, steps), first)
            )
        taken = jnp.where(report.ok, report.accepted, 0)
        return values, report, dataclasses.replace(tape, steps=taken)

    def on_one_cpu(self, *leaves: Any) -> Callable[..., Arrays] | None:
        size = self.batch.structure.unflatten(leaves).y0.shape[-1]
        if not self.batch.levels or not self.stepper.sequential_vmap(size):
            return None
        *inner, outer = self.batch.levels
        member = dataclasses.replace(self, batch=Batch(self.batch.structure, tuple(inner)))

        def sequential(*leaves: Array) -> Arrays:
            def one(own: dict[int, Array]) -> Arrays:
                return jax.tree.leaves(member(*replaced(leaves, own)))

            own = {i: leaves[i] for i, axis in enumerate(outer) if axis == 0}
            return jax.lax.map(one, own)

        return sequential

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        flags = tuple(tangent is not None for tangent in tangents)
        # The lower derivatives get this tape too, so all are of the same steps.
        values, report, tape = dataclasses.replace(self, perturbed=(*self.perturbed, flags))(
            *primals
        )
        orders = list(map(self.batch.structure.unflatten, (*self.perturbed, flags)))
        warn_of_omissions(self.stepper, orders)
        replay = Replay(differentiated(self.stepper, orders[-1:]), self.batch, tuple(given))
        read = dataclasses.replace(tape, sensitivities=None) if self.perturbed else tape
        changes = replay.tangent(primals, read, list(given.values()))
        return (values, report, tape if self.perturbed else None), changes

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        # What differs between inner members is spread over the outer ones too, so that a failed
        # member can always borrow it.
        model = next(arg for arg, axis in zip(args, axes, strict=True) if axis == 0)
        spread = [
            axis is None and any(level[i] == 0 for level in self.batch.levels)
            for i, axis in enumerate(axes)
        ]
        args = [
            jax.vmap(lambda _, arg=arg: jnp.asarray(arg))(model) if flag else arg
            for arg, flag in zip(args, spread, strict=True)
        ]
        level = tuple(0 if flag else axis for axis, flag in zip(axes, spread, strict=True))
        batch = Batch(self.batch.structure, (*self.batch.levels, level))
        return dataclasses.replace(self, batch=batch)(*args)
