"""What the driver and its parts hand to one another."""

from typing import NamedTuple

import jax
from jax import Array

from jaxcells.ode.control.shift import Shift
from jaxcells.ode.events.locate import Firing, Search, Watch
from jaxcells.ode.methods.base import MethodState, Step


class Tally(NamedTuple):
    """Counts of effects, held as floats so that a point is all of one kind."""

    jumps: Array  # passed so far, those before the start included
    effects: Array  # of each `Event` and `Jumps`


class Point(NamedTuple):
    """Where a step starts or ends. All of it may have tangents, the time included."""

    elapsed: Array
    y: Array
    state: MethodState = None
    shift: Shift | None = None
    tally: Tally | None = None
    watch: Watch | None = None
    windows: Array | None = None  # what the next step reads of the past; see `delay.past`

    def bare(self) -> "Point":
        """The point without what only the forward solve needs."""
        return self._replace(state=None, watch=None, windows=None)

    def pinned(self) -> "Point":
        """The point, whose time has no tangent."""
        return self._replace(elapsed=jax.lax.stop_gradient(self.elapsed))


class Choices(NamedTuple):
    """What is decided for a step, besides its end. A replay reads it from the tape."""

    method: Array | None  # see `Method.choose`
    firing: Firing | None = None  # None to search for events


class Taken(NamedTuple):
    """A step that has been taken."""

    before: Point  # with consistent algebraic variables
    after: Point
    step: Step  # the method's, from `before` to `end`
    end: Array  # where it would have ended but for an event
    search: Search | None = None
    firing: Firing | None = None
    source: Array | None = None  # which effect it ends with, or −1
    unaffected: Array | None = None  # the state before that effect


class Entry(NamedTuple):
    """What a step has for one of the buffers. Only a wanted entry is read afterwards."""

    wanted: Array
    slot: Array
    value: Array


class Values(NamedTuple):
    """The differentiable results of the driver."""

    y: Array
    saved: list[Array]  # the saver's buffer, if it has one; then that of the events' records
    elapsed: Array | None = None  # at the end, if an event could decide that
