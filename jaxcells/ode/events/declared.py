"""What users declare about events, and what they get back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxcells.core.checks import check_flag
from jaxcells.core.types import PyTree
from jaxcells.ode.options import as_times, check_signature


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that happens where a function of the state crosses zero.

    Give it to `solve` as `events`. It does not fire at the start, nor again at the place where it
    has just fired, nor where an effect carries the condition across zero. Two crossings are both
    found if they are at least an eighth of a step apart.

    Args:
        condition: `condition(t, y, args)` gives a real scalar.
        effect: `effect(t, y, args)` gives the new state. Default: the state stays.
        direction: 1 to fire only where the condition rises, −1 where it falls, 0 for both. In a
            solve that runs backwards, "rises" means as t decreases.
        terminal: Whether the solve ends here, with `Status.EVENT`.

    Example:
        >>> def falling(t, y, g):
        ...     return jnp.stack([y[1], -g])
        >>> bounce = jc.Event(lambda t, y, g: y[0], lambda t, y, g: y.at[1].mul(-0.5), direction=-1)
        >>> y0 = jnp.array([5.0, 0.0])  # height and velocity
        >>> sol = jc.solve(falling, y0, [0, 2.6], 10.0, method=jc.Tsit5(), events=bounce)
        >>> print(sol.events[0].count, sol.events[0].ts[:4])
        3 [1.  2.  2.5 nan]
    """

    condition: Callable[..., Any]
    effect: Callable[..., PyTree] | None = None
    _: dataclasses.KW_ONLY
    direction: int = 0
    terminal: bool = False

    def __post_init__(self) -> None:
        check_signature("Event", "condition", self.condition)
        if self.effect is not None:
            check_signature("Event", "effect", self.effect)
        if not isinstance(self.direction, int | float) or self.direction not in (-1, 0, 1):
            raise ValueError(f"Event: direction must be -1, 0 or 1, got {self.direction!r}.")
        check_flag(self, terminal=self.terminal)


@dataclasses.dataclass(frozen=True, eq=False)
class Jumps:
    """Changes of the state at given times, such as doses.

    Give it to `solve` as `events`. A save at a jump sees the state after it, also at `ts[0]` and
    `ts[-1]`.

    Args:
        times: A vector, in any order and possibly traced. `inf` pads, and times outside the span
            of `ts` are ignored. Equal times apply in the order of `i`.
        effect: `effect(t, y, args, i)` gives the new state at `times[i]`.

    Example:
        >>> amounts = jnp.array([8.0, 4.0])
        >>> doses = jc.Jumps([0, 2], lambda t, y, k, i: y + amounts[i])
        >>> k, ts = np.log(2), [0, 1, 2, 3]  # a half-life of 1
        >>> sol = jc.solve(lambda t, y, k: -k * y, 0.0, ts, k, method=jc.Tsit5(), events=doses)
        >>> print(sol.ys)
        [8. 4. 6. 3.]
    """

    times: Any
    effect: Callable[..., PyTree]

    def __post_init__(self) -> None:
        object.__setattr__(self, "times", as_times("the times of Jumps", self.times))
        check_signature("Jumps", "effect", self.effect, "i")


class EventRecord(NamedTuple):
    """When an `Event` fired, or `Jumps` applied, in order. Rows past `count` are NaN.

    Attributes:
        count: How often it happened.
        ts: The times.
        ys: The states just before the effect.
    """

    count: Array  # type: ignore[assignment]
    ts: Array
    ys: PyTree


def as_events(events: Any) -> tuple[Event | Jumps, ...]:
    """The option `events` as a tuple."""
    listed = () if events is None else tuple(events) if isinstance(events, Sequence) else (events,)
    if not all(isinstance(event, Event | Jumps) for event in listed):
        raise TypeError(
            f"solve: expected events to be an Event, a Jumps or a list of these, got {events!r}."
        )
    return listed
