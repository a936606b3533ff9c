"""What users declare about events, and what they get back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells.core.checks import check_callable, check_count
from jaxcells.core.types import PyTree
from jaxcells.ode.options import as_times, check_signature


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that happens where a function of the state crosses zero.

    Give it to `solve` as `events`. It does not fire where it has just fired, nor where an effect
    carries the condition across zero. With an effect and a direction, it also fires where the
    condition is zero and leaves that way: at the start, after a jump, or after another's effect.

    Args:
        condition: `condition(t, y, args)` gives a real number or a boolean, or a vector of them.
            From false to true is rising.
        effect: `effect(t, y, args)` gives the new state. For a vector it is
            `effect(t, y, args, fired)`, with a boolean for each entry. Default: the state stays.
        direction: 1 to fire only where the condition rises, −1 where it falls, 0 for both. In a
            solve that runs backwards, "rises" means as t decreases.
        terminal: Whether the solve ends here, with `Status.EVENT`; or n, to end at the n-th firing.

    Example:
        >>> def falling(t, y, g):
        ...     return jnp.stack([y[1], -g])
        >>> bounce = jc.Event(lambda t, y, g: y[0], lambda t, y, g: y.at[1].mul(-0.5), direction=-1)
        >>> y0 = jnp.array([5.0, 0.0])  # height and velocity
        >>> sol = jc.solve(falling, y0, [0, 2.6], 10.0, events=bounce)
        >>> print(sol.events[0].count, sol.events[0].ts[:4])
        3 [1.  2.  2.5 nan]
    """

    condition: Callable[..., ArrayLike]
    effect: Callable[..., PyTree] | None = None
    _: dataclasses.KW_ONLY
    direction: int = 0
    terminal: bool | int = False

    def __post_init__(self) -> None:
        check_signature("Event", "condition", self.condition)
        if self.effect is not None:
            check_callable("Event", effect=self.effect)  # Its arguments depend on the condition.
        if not isinstance(self.direction, int | float) or self.direction not in (-1, 0, 1):
            raise ValueError(f"Event: direction must be -1, 0 or 1, got {self.direction!r}.")
        if not isinstance(self.terminal, bool | np.bool_):
            check_count(self, terminal=self.terminal)


@dataclasses.dataclass(frozen=True, eq=False)
class Jumps:
    """Changes of the state at given times, such as doses.

    Give it to `solve` as `events`.

    Args:
        times: A vector, in any order and possibly traced. `inf` or NaN pads. Times after the end
            are ignored, and so are those before a `t0` that is given. Equal times apply in the
            order of `i`.
        effect: `effect(t, y, args, i)` gives the new state at `times[i]`.
        save: Whether a save at a jump, the first and the last too, sees the state "after" it or
            "before" it.

    Example:
        >>> amounts = jnp.array([8.0, 4.0])
        >>> doses = jc.Jumps([0, 2], lambda t, y, k, i: y + amounts[i])
        >>> k, ts = np.log(2), [0, 1, 2, 3]  # a half-life of 1
        >>> sol = jc.solve(lambda t, y, k: -k * y, 0.0, ts, k, events=doses)
        >>> print(sol.ys)
        [8. 4. 6. 3.]
    """

    times: PyTree
    effect: Callable[..., PyTree]
    _: dataclasses.KW_ONLY
    save: Literal["after", "before"] = "after"

    def __post_init__(self) -> None:
        object.__setattr__(self, "times", as_times("solve", "the times of Jumps", self.times))
        check_signature("Jumps", "effect", self.effect, "i")
        if not isinstance(self.save, str) or self.save not in ("after", "before"):
            raise ValueError(f'Jumps: save must be "after" or "before", got {self.save!r}.')


class EventRecord(NamedTuple):
    """When an `Event` fired, or `Jumps` applied, in order. Rows past `count` are NaN.

    Attributes:
        count: How often it happened.
        ts: The times.
        ys: The states just before the effect.
        fired: For a condition that is a vector, which entries fired; false past `count`.
    """

    count: Array  # type: ignore[assignment]
    ts: Array
    ys: PyTree
    fired: Array | None = None


def as_events(events: object) -> tuple[Event | Jumps, ...]:
    """The option `events` as a tuple."""
    listed = () if events is None else tuple(events) if isinstance(events, Sequence) else (events,)
    if not all(isinstance(event, Event | Jumps) for event in listed):
        raise TypeError(
            f"solve: expected events to be an Event, a Jumps or a list of these, got {events!r}."
        )
    return listed
