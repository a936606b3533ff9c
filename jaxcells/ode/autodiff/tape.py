"""What is kept of a solve in order to take its accepted steps again."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import DType
from jaxcells.ode.events.locate import Firing
from jaxcells.ode.indexing import put, row, rows_of
from jaxcells.ode.methods.base import Method
from jaxcells.ode.step import Choices, Point, Values

_SHORT = 128  # A tape of up to so many steps keeps every point.
# A longer one keeps its first points: as many as hold so many numbers, but at least so many.
_HEAD_NUMBERS, _LEAST_HEAD = 512, 16
# A tape has room for every step that is allowed, used or not, and a sequence keeps one for each of
# its solves. So step sizes are rounded down to their leading 16 bits, by at most 3%.
_LANDS = 0  # in place of the size of a step that ends on a breakpoint


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Blocks:
    """The steps in blocks, of which only the first point is kept.

    The first `head` blocks have one step, so a short solve recomputes nothing on the way back. The
    others have `length` steps, so the memory for a long one grows like the root of its steps.
    """

    steps: int
    head: int

    @classmethod
    def of(cls, steps: int, size: int) -> "Blocks":
        """The blocks for at most so many steps of a state of this size."""
        if steps <= _SHORT:
            return cls(steps, steps)
        return cls(steps, min(max(_HEAD_NUMBERS // size, _LEAST_HEAD), steps))

    @property
    def length(self) -> int:
        """The steps in each later block."""
        return 4 * math.isqrt(self.steps - self.head) + 1

    def before(self, index: Array) -> Array:
        """How many blocks start before step `index`."""
        return jnp.minimum(index, self.head) + -(-jnp.maximum(index - self.head, 0) // self.length)

    def first(self, block: Array) -> Array:
        """The step that a block starts with."""
        return jnp.minimum(block, self.head) + jnp.maximum(block - self.head, 0) * self.length

    @property
    def count(self) -> int:
        """The number of blocks."""
        return self.head - (self.head - self.steps) // self.length


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tape:
    """The size of every step, and the point that each block starts from."""

    blocks: Blocks
    steps: Array  # 0 if the solve failed before it had any result
    # The elapsed time of its last result. The steps from there to a failure are not taken again,
    # since their slopes may be infinite.
    until: Array
    sizes: Array
    points: Point
    # By the number of effects so far: a step, and the event that cut it short.
    firings: tuple[Array, Firing] | None
    choices: Array | None  # the method's
    # The number of the first step of each phase but the first. Each has blocks of its own, so that
    # the members of a batch go through a phase together, wherever it starts for them.
    handovers: tuple[Array, ...]
    sensitivities: Values | None = None  # of the values; see `sensitivity`
    segments: Array | None = None  # of all steps, if later ones read them; see `delay.past`

    @classmethod
    def blank(cls, blocks: Blocks, point: Point, firings: int, methods: Sequence[Method]) -> "Tape":
        """A tape for points like this one. Each buffer has a spare row for a finished solve."""
        sizes = jnp.zeros_like(point.elapsed, jnp.uint16, shape=blocks.steps + 1)
        zero, none = point.elapsed, jnp.int32(0)
        log = None
        if point.watch is not None:
            entries = point.watch.value
            log = rows_of((none, Firing(none, zero, zero, entries > 0, entries, zero)), firings + 1)
        choices = sizes.astype(jnp.int32) if any(method.chooses for method in methods) else None
        later = len(methods) - 1
        points = rows_of(
            point.bare(), min(blocks.count + later * (blocks.head + 1), blocks.steps) + 1
        )
        return cls(blocks, none, zero, sizes, points, log, choices, (none,) * later)

    @staticmethod
    def rounded(size: Array) -> Array:
        """The longest step that can be recorded, up to `size`."""
        return _unpacked(_packed(size), size.dtype)

    def write(
        self, phase: int, index: Array, point: Point, size: Array, lands: Array, choices: Choices
    ) -> "Tape":
        """Record an attempt at step `index`. What is not to be kept is overwritten later."""
        choice, number = choices.method, index - self.handovers[phase - 1] if phase else index
        slot = self._slot(phase, self.blocks.before(number))
        return dataclasses.replace(
            self,
            sizes=put(self.sizes, index, jnp.where(lands, _LANDS, _packed(size))),
            points=put(self.points, slot, point.bare()),
            firings=self.firings and put(self.firings, _effects(point), (index, choices.firing)),
            choices=self.choices if choice is None else put(self.choices, index, choice),
        )

    def read(self, index: Array, point: Point, active: Array) -> Choices:
        """What was decided for step `index`, from `point`; nothing, unless `active`."""
        choice = jax.tree.map(lambda choice: jnp.where(active, choice, 0), row(self.choices, index))
        if self.firings is None:
            return Choices(choice)
        step, firing = row(self.firings, _effects(point))
        which = jnp.where((step == index) & active, firing.which, -1)
        return Choices(choice, firing._replace(which=which))

    def steps_in(self, phase: int) -> Array:
        """How many steps of a phase are to be taken again."""
        edges = [jnp.int32(0), *self.handovers, self.steps]
        return jnp.maximum(jnp.minimum(edges[phase + 1], self.steps) - edges[phase], 0)

    def index(self, phase: int, number: Array) -> Array:
        """That of step `number` of a phase, among all steps."""
        return self.handovers[phase - 1] + number if phase else number

    def point(self, phase: int, block: Array) -> Point:
        """The point that a block of a phase starts from."""
        return row(self.points, self._slot(phase, block))

    def _slot(self, phase: int, block: Array) -> Array:
        earlier = itertools.pairwise([jnp.int32(0), *self.handovers[:phase]])
        return sum((self.blocks.before(end - begin) for begin, end in earlier), block)

    def end(self, index: Array, start: Array, limit: Array) -> Array:
        """Where step `index` ended. It has no tangent."""
        packed = row(self.sizes, index)
        end = jnp.where(packed == _LANDS, limit, start + _unpacked(packed, start.dtype))
        return jax.lax.stop_gradient(end)


def _effects(point: Point) -> Array:
    assert point.tally is not None
    return point.tally.effects.sum().astype(jnp.int32)


def _packed(size: Array) -> Array:
    """The 16 bits that follow the sign."""
    bits = 8 * size.dtype.itemsize
    return (jax.lax.bitcast_convert_type(size, f"uint{bits}") >> (bits - 17)).astype(jnp.uint16)


def _unpacked(packed: Array, dtype: DType) -> Array:
    bits = 8 * dtype.itemsize
    return jax.lax.bitcast_convert_type(packed.astype(f"uint{bits}") << (bits - 17), dtype)
