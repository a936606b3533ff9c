"""What the steps leave behind, and the solution at the saves from that."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import where_needed
from jaxcells.core.memory import check_fits
from jaxcells.linalg.sparse.matrix import take
from jaxcells.ode import dense
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.indexing import count_below, count_up_to, row, rows_of
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Report
from jaxcells.ode.step import Entry, Taken, Values


@dataclasses.dataclass(frozen=True)
class Saver:
    """Keeps nothing, which will do where the only save is at the end."""

    def blank(self, problem: Problem, steps: int) -> list[Array]:
        """The buffers, for a solve of at most so many steps."""
        return []

    def entries(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        """What step number `index` has for each buffer."""
        return []

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        """The solution at each of `problem.saves`, and whether it was reached."""
        return values.y[None], report.reaches(problem.saves)


@dataclasses.dataclass(frozen=True)
class Landings(Saver):
    """Keeps the state at the end of each interval, for steps that land on every save."""

    steps: int  # in each interval

    def blank(self, problem: Problem, steps: int) -> list[Array]:
        return [rows_of(problem.y0, steps // self.steps)]

    def entries(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        return [Entry(index % self.steps == self.steps - 1, index // self.steps, taken.after.y)]

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        rows = problem.interval_ends()[1]
        return values.saved[0][rows], rows < report.accepted // self.steps


@dataclasses.dataclass(frozen=True)
class Segments(Saver):
    """Keeps the polynomials of steps, and evaluates them all together afterwards.

    A step that passes saves leaves its segment in the row of the first of them. With `every_step`,
    each step leaves its segment, in order.
    """

    dense_rows: int  # of the method
    every_step: bool = False
    # Whether a save where two steps meet is served by the later, and so sees any effect there. The
    # saves then include the start.
    from_start: bool = False

    def blank(self, problem: Problem, steps: int) -> list[Array]:
        rows = steps if self.every_step else len(problem.saves)
        shape, dtype = (rows + 1, dense.width(self.dense_rows, len(problem.y0))), problem.y0.dtype
        advice = "Lower max_steps." if self.every_step else "Save at fewer ts."
        check_fits(jax.ShapeDtypeStruct(shape, dtype), "the dense output", advice)
        return [jnp.zeros(shape, dtype)]

    def entries(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        start, saves = taken.before.elapsed, _read_at(problem)
        segment = dense.segment(start, taken.end, taken.before.y, taken.step)
        if self.every_step:
            return [Entry(jnp.bool_(True), index, segment)]
        if self.from_start:
            slot = count_below(saves, start)
            return [Entry(row(saves, slot) < taken.after.elapsed, slot, segment)]
        slot = jnp.where(index > 0, count_up_to(saves, start), 0)
        return [Entry(row(saves, jnp.minimum(slot, len(saves) - 1)) <= taken.end, slot, segment)]

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        reached, rows = report.reaches(problem.saves), values.saved[0]
        saves = _read_at(problem)
        if is_early := saves is not problem.saves:
            saves += tangent_of(problem.saves)
        times = jnp.where(reached, saves, 0)
        if self.every_step:
            starts = dense.starts(rows, report.accepted)
            ys = jax.vmap(dense.at, (None, None, 0, None))(rows, starts, times, values.y)
        else:
            serving = _serving(dense.is_written(rows[:-1]))
            # Gathered part by part, the rows are read in place and never copied.
            parts = [take(part, serving) for part in dense.parts(rows, len(problem.y0))]
            parts = [jnp.where(reached[:, None], part, 0) for part in parts]
            ys = dense.from_parts(parts, times[:, None])
        if self.from_start:
            ys = jnp.where((saves >= report.elapsed)[:, None], values.y[None], ys)
        if is_early:
            ys = jnp.where((saves < 0)[:, None], problem.y0[None], ys)
        return ys, reached


def _serving(written: Array) -> Array:
    """For each save, the last row up to its own that holds a step."""
    own = jnp.where(written, jnp.arange(len(written), dtype=jnp.int32), 0)
    # The branch keeps XLA from fusing this into the gather, and repeating it for every entry.
    return where_needed(written.any(), lambda: jax.lax.cummax(own), own)


def _read_at(problem: Problem) -> Array:
    """The elapsed times of the saves, on the side of any jump that they are to see."""
    if problem.jumps is None or problem.jumps.saves is None:
        return problem.saves
    return problem.jumps.saves
