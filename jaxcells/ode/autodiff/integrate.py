"""A solve as one differentiable operation.

Undifferentiated, it runs the driver and nothing else. Differentiated, it also carries a probe and
records a tape of the accepted steps, and the derivative is that of taking those steps again (see
`replay`, and `sensitivity` for a shortcut). Rejected steps and the choice of step sizes are no part
of it.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.arguments import nonzero_leaves, replaced
from jaxcells._jax.operation import Arrays, Axes, Operation, Tangents
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import varying_axes
from jaxcells.core.types import PyTree
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.autodiff.perturbed import check_switches, differentiated, solve_with_probe
from jaxcells.ode.autodiff.replay import Replay
from jaxcells.ode.autodiff.sensitivity import inputs_with_probes
from jaxcells.ode.autodiff.tape import Blocks, Tape
from jaxcells.ode.control import costs
from jaxcells.ode.control.adaptive import Adaptive
from jaxcells.ode.driver import Driver, Result
from jaxcells.ode.loop import run
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Segments
from jaxcells.ode.status import Report, Status
from jaxcells.ode.step import Values

# Even an unused tape must be cleared, so a longer one is made only once this has proved too short.
FIRST_TAPE = 2**16
# From this size on, implicit steps are faster for one member after another: its matrices stay in
# the cache, and none waits for the slowest. Below it, the loop's own cost takes the time.
_IN_TURN_FROM = 12


def integrate(driver: Driver, problem: Problem) -> Result:
    """The solution at the saves, whether each was reached, and the report."""
    keeps_all = isinstance(driver.saver, Segments) and driver.saver.every_step
    long = driver.control.max_steps > FIRST_TAPE and not keeps_all
    return (_with_long_tape if long else _integrate)(driver, problem)


def _integrate(driver: Driver, problem: Problem) -> Result:
    leaves, structure = jax.tree.flatten(driver.prepare(problem))
    values, report, _ = _Integrate(driver, Batch(structure))(*leaves)
    return Result(*driver.saver.outputs(problem, values, report), report, values)


_with_long_tape = jax.custom_jvp(_integrate, nondiff_argnums=(0,))


@functools.partial(_with_long_tape.defjvp, symbolic_zeros=True)
def _short_tape_first(driver: Driver, primals: Any, tangents: Any) -> tuple[Result, Result]:
    leaves, structure = jax.tree.flatten(primals[0])
    perturbed = nonzero_leaves(tangents)

    def solve(driver: Driver, inputs: dict[int, Array]) -> Result:
        return _integrate(driver, jax.tree.unflatten(structure, replaced(leaves, inputs)))

    def in_two_tries(inputs: dict[int, Array]) -> Result:
        control = dataclasses.replace(driver.control, max_steps=FIRST_TAPE)
        short = solve(dataclasses.replace(driver, control=control), inputs)
        full = unvmap_max(short.report.status == Status.MAX_STEPS.value).astype(jnp.int32)
        if axes := varying_axes(full):
            full = jax.lax.pmax(full, tuple(sorted(axes)))
        # Without `checkpoint`, the branch that is not taken would fill its tape with zeros.
        again = jax.checkpoint(functools.partial(solve, driver))
        return jax.lax.cond(full, lambda: again(inputs), lambda: short)

    with jax.default_matmul_precision("highest"):
        return jax.jvp(in_two_tries, ({i: leaves[i] for i in perturbed},), (perturbed,))


@dataclasses.dataclass(frozen=True, repr=False)
class _Integrate(Operation):
    driver: Driver
    batch: Batch
    # For each derivative that is being taken, the leaves that it is with respect to.
    perturbed: tuple[tuple[bool, ...], ...] = ()

    def run(self, *leaves: Array) -> PyTree:
        solve = self._recorded if self.perturbed else functools.partial(run, self.driver)
        values, report, tape = self.batch.map(solve)(self.batch.structure.unflatten(leaves))
        option = "fixed_steps" if self.driver.in_lockstep else "max_steps"
        check_fits(tape, "the record of the steps that a derivative needs", f"Lower {option}.")
        return values, report, tape

    def _recorded(self, problem: Problem) -> tuple[Values, Report, Tape]:
        driver, steps = self.driver, self.driver.most_steps(problem)
        first = driver.first_point(problem, differentiated=True)
        # Steps in lockstep are sure to be taken, and so are all kept. So are those of a delay
        # equation, whose segments take more room anyway.
        keeps_all = driver.in_lockstep or driver.past
        blocks = Blocks(steps, steps) if keeps_all else Blocks.of(steps, len(problem.y0))
        firings = driver.events.most_firings if driver.events else 0
        blank, count = Tape.blank(blocks, first, firings, driver.methods), 0
        if isinstance(driver.control, Adaptive):
            flags = list(map(self.batch.structure.unflatten, self.perturbed))
            count = inputs_with_probes(driver, problem, flags[0])
            kept = count if len(flags) == 1 else 0
            values, report, tape = solve_with_probe(driver, problem, flags, blank, kept)
        else:
            values, report, tape = run(driver, problem, tape=blank)
        assert tape is not None
        until = jnp.where(report.ok, jnp.inf, driver.last_result(problem, values, report))
        if count:  # A higher derivative reads none of these, but has the same results.
            found = tape.sensitivities or jax.tree.map(
                lambda v: jnp.full_like(v, jnp.nan, shape=(*v.shape, count)), values
            )
            found = jax.tree.map(lambda slope: jnp.where(until >= 0, slope, 0), found)
            tape = dataclasses.replace(tape, sensitivities=found)
        if driver.past:
            tape = dataclasses.replace(tape, segments=values.saved[0])
        taken = jnp.where(until >= 0, report.accepted, 0)
        return values, report, dataclasses.replace(tape, steps=taken, until=until)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        flags = tuple(tangent is not None for tangent in tangents)
        perturbed, driver = (*self.perturbed, flags), self.driver
        orders = list(map(self.batch.structure.unflatten, perturbed))
        if self.batch.levels and (self.perturbed or self._replays(primals, orders[0])):
            driver = for_batch(driver, self.batch, primals)
        check_switches(driver, orders)
        # The lower derivatives get this tape too, so all are of the same steps.
        values, report, tape = _Integrate(driver, self.batch, perturbed)(*primals)
        replay = Replay(differentiated(driver, orders[-1:]), self.batch, tuple(given))
        read = dataclasses.replace(tape, sensitivities=None) if self.perturbed else tape
        changes = replay.tangent(primals, read, list(given.values()))
        return (values, report, tape if self.perturbed else None), changes

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        batch, args = self.batch.mapped(args, axes)
        driver = for_batch(self.driver, batch, args)
        if jax.default_backend() == "cpu":  # There only a replay has all the Jacobians at once.
            driver = dataclasses.replace(driver, without_last=self.driver.without_last)
        return _Integrate(driver, batch, self.perturbed)(*args)

    def _replays(self, leaves: Arrays, perturbed: Problem) -> bool:
        """Whether a first derivative takes the steps again, rather than read the probes."""

        def probes(problem: Problem) -> Array:
            return jnp.zeros(inputs_with_probes(self.driver, problem, perturbed))

        found = jax.eval_shape(self.batch.map(probes), self.batch.structure.unflatten(leaves))
        return not found.shape[-1]


def for_batch(driver: Driver, batch: Batch, args: Arrays) -> Driver:
    """The driver for so many solves at once."""
    if not driver.method.implicit or driver.in_lockstep:
        return driver
    y0 = batch.map(lambda problem: problem.y0)(batch.structure.unflatten(args))
    *members, size = y0.shape
    fits = costs.jacobians_fit(driver.equation, size, y0.dtype, math.prod(members))
    crowded = len(driver.methods) > 1 and not fits
    return dataclasses.replace(driver, in_turn=size >= _IN_TURN_FROM, without_last=crowded)
