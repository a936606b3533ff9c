"""All that a container needs to know of a layer, beyond its public methods."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

from jaxcells.core.inputs import InputSpec
from jaxcells.core.keywords import Keywords
from jaxcells.core.types import Params, State

Trained: TypeAlias = bool | Mapping[str, "Trained"]


@dataclasses.dataclass(frozen=True)
class Description:
    """A layer around another takes that one's description, and replaces what differs."""

    input: InputSpec  # of one sample at one step
    keywords: Keywords

    # `start(params, state, x, **context)`: the state that a call on `x` starts from, of the very
    # type that the call returns, as the carry of a loop must be.
    start: Callable[..., State]
    # One sample's initial state, with NaN in whatever would depend on the input.
    start_without_input: Callable[[Params], State]
    # Whether the initial state is among the params; for a container, each child's answer.
    trained: Trained

    needs_t0: bool  # whether a step with `dt = 0` would discard its input
    refuses_negative_dt: bool
    filler: float  # what a dropped step, whose results are discarded, is given as its input

    time_major: bool
    # Whether steps surely stay in place and apart, up to the first layer that takes `lengths`.
    stepwise: bool = False
    # Where the batch axes begin in the input and in the output; None if the layer cannot tell.
    batch_from: tuple[int, int] | None = None
    online: bool = False  # whether it is, or holds, an `RTRL`

    @property
    def reads_sequences(self) -> bool:
        """Whether the layer is, or holds, one that reads a whole sequence."""
        return {"lengths", "mask"} <= self.keywords.named


def is_trained(trained: Trained) -> bool:
    """Whether any part of the initial state is among the params."""
    return any(map(is_trained, trained.values())) if isinstance(trained, Mapping) else trained


def without_trained(state: State, trained: Trained) -> State:
    """An initial state, with None where a copy of it would go stale in training."""
    if isinstance(trained, Mapping):
        return {
            name: without_trained(part, trained.get(name, False)) for name, part in state.items()
        }
    return None if trained else state
