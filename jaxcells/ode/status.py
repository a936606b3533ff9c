"""How a solve ends, and what it says when it fails."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """How a solve ended.

    Attributes:
        SUCCESS: Every save time was reached.
        MAX_STEPS: `max_steps` steps were accepted before the end.
        STEP_TOO_SMALL: No step size meets the tolerance: the solution blows up, `f` jumps, or,
            if no step was accepted, `y0` violates the algebraic equations.
        NOT_FINITE: `y0`, `f` or its Jacobian is NaN or infinite, however small the step.
        BAD_TIMES: `ts` is not finite or changes direction, a jump lies before it and there is no
            `t0`, the times are too large for the dtype to resolve, or a delay is not valid.
        EVENT: A terminal `Event` fired. That is no failure.
        MAX_EVENTS: An `Event` fired more than `max_events` times, or ever faster without end.

    Example:
        >>> sol = jc.solve(lambda t, y, k: -k * y, 1.0, [0, 1, 2], 1.0, throw=False)
        >>> jc.Status(int(sol.status)).name
        'SUCCESS'
        >>> sol = jc.solve(lambda t, y, k: -k * y, 1.0, [0, 1, 2], np.nan, throw=False)
        >>> print(sol.status == jc.Status.NOT_FINITE, sol.ys[-1])
        True nan
    """

    SUCCESS = 0
    MAX_STEPS = 1
    STEP_TOO_SMALL = 2
    NOT_FINITE = 3
    BAD_TIMES = 4
    EVENT = 5
    MAX_EVENTS = 6


class SolveError(RuntimeError):
    """A solve failed. The message says where, why and what to try.

    Example:
        >>> try:
        ...     jc.solve(lambda t, y, args: y**2, 1.0, [0, 2])  # 1 / (1 − t)
        ... except jc.SolveError as error:
        ...     print(error)
        solve failed with STEP_TOO_SMALL at t = ... the solution blows up: ...
    """


@enum.unique
class Reason(enum.IntEnum):
    """A `Status` in more detail: the last decimal digit is the status."""

    RUNNING = -1
    DONE = 0
    MAX_STEPS = 1
    JACOBIAN = 11
    FLIPS = 21
    SHORT_DELAY = 81
    STEP_TOO_SMALL = 2
    INCONSISTENT = 12
    SLIDING = 22
    POLE = 72
    NOT_FINITE = 3
    BAD_START = 13
    SINGULAR = 23
    FIXED_STEP = 33
    BAD_EFFECT = 43
    NO_RESTART = 53
    NOISY_STEP = 93
    BAD_TIMES = 4
    COARSE_TIMES = 14
    COARSE_STAMPS = 24
    EARLY_JUMP = 34
    BAD_DELAY = 84
    BACKWARD_NOISE = 94
    EVENT = 5
    MAX_EVENTS = 6


def status_of(reason: Array) -> Array:
    """The `Status` of a `Reason`."""
    return reason % 10


def is_failure(reason: Array) -> Array:
    """Whether a solve has ended, and neither at its end nor at a terminal event."""
    return (reason > Reason.DONE.value) & (reason != Reason.EVENT.value)


class Report(NamedTuple):
    """How far the driver came."""

    reason: Array
    accepted: Array
    rejected: Array
    evaluations: Array
    by_method: tuple[Array, ...]  # the accepted steps of each phase
    elapsed: Array
    growth: Array  # the largest entry of the last state, over that of the first or 1
    size: Array  # of the step that would be tried next
    effects: Any = None  # how often each `Event` and `Jumps` has happened

    @property
    def ok(self) -> Array:
        """Whether the end was reached, or a terminal event."""
        return (self.reason == Reason.DONE.value) | (self.reason == Reason.EVENT.value)

    @property
    def status(self) -> Array:
        """The `Status` of the reason."""
        return status_of(self.reason)

    def reaches(self, elapsed: Array) -> Array:
        """Whether an accepted step has come as far as each of these elapsed times."""
        return (elapsed <= self.elapsed) & (self.accepted > 0)


class Cause(NamedTuple):
    """What the advice on a failure depends on."""

    reason: Array
    growth: Array
    implicit: Array  # whether the last step was


def growth(y0: Array, y: Array) -> Array:
    """See `Report.growth`."""
    first = jnp.abs(y0).max()
    return jnp.abs(y).max() / jnp.where(first > 0, first, 1)


# The growth from which a failure is put down to a blow-up. A pole stalls a solve at a modest size,
# where mere growth may go on for a long time.
_BLOW_UP = {Reason.STEP_TOO_SMALL: 1e3, Reason.NOT_FINITE: 1e3, Reason.MAX_STEPS: 1e8}

_ADVICE = {
    Reason.MAX_STEPS: "it used all max_steps steps. Raise max_steps or any dt_max, or loosen rtol "
    "and atol.",
    Reason.JACOBIAN: "the steps get nowhere, since the Jacobian is far stiffer than f. "
    "Check jac, if given. A custom_jvp or stop_gradient in f, such as a surrogate gradient, also "
    "changes the Jacobian: pass the true one as jac, or use method=Tsit5(), which needs none.",
    Reason.FLIPS: "a comparison or a rounding of t in f has flipped more often than max_steps, and "
    "each flip ends a step. Raise max_steps, or name those times in stops.",
    Reason.SHORT_DELAY: "no step is longer than the shortest delay, and the span holds more than "
    "max_steps of those. Raise max_steps, or read y itself in place of so short a delay.",
    Reason.BAD_DELAY: "expected delays that are positive and finite, and ts that run forwards.",
    Reason.STEP_TOO_SMALL: "the step size fell to the rounding error of time. If f jumps here, "
    "name the time in stops; if f is singular here, end before it.",
    Reason.POLE: "f has a pole here: a denominator passes through 0, and f grows without bound. "
    "Check f and args, or end before this time. If the solution should turn away just short of it, "
    "use float64.",
    Reason.INCONSISTENT: "y0 is inconsistent: it does not satisfy the algebraic equations of the "
    "singular mass_matrix to within the tolerance. Solve them for y0 first.",
    Reason.NOT_FINITE: "f or its derivative is NaN or infinite here, however small the step. Check "
    "args and the domain of f, and that jac_sparsity, if given, covers every non-zero entry.",
    Reason.BAD_START: "y0, or f at y0, is NaN or infinite. Check y0 and args.",
    Reason.SINGULAR: "the algebraic equations of mass_matrix cannot be solved at y0: they are not "
    "finite, or the index is above 1. Check y0, or differentiate the constraints.",
    Reason.NO_RESTART: "f jumps here, and Newton's method found no solution of the algebraic "
    "equations of mass_matrix after the jump. Check that they have one, or make the jump a ramp.",
    Reason.FIXED_STEP: "a later step was unstable, or gave NaN or infinity. Raise fixed_steps, or "
    "leave it out to let the solver choose the steps.",
    Reason.NOISY_STEP: "the next step gave NaN or infinity. Check y0, args and the domains of "
    "drift and diffusion. If the steps are unstable, shorten them, or use method=Trapezoid().",
    Reason.BACKWARD_NOISE: "expected t0 and then ts to increase, since noise has a direction in "
    "time. Write a reverse-time equation in s = -t.",
    Reason.BAD_EFFECT: "an effect gave NaN or infinity, or a state for which the algebraic "
    "equations have no solution. Check the effects and args.",
    Reason.SLIDING: "the solution slides along a switch in f, since both sides push towards it, "
    "and steps that chatter there have no derivative. Smooth the switch, as with tanh for sign.",
    Reason.MAX_EVENTS: "an Event fired more than max_events times, or ever faster without end, as "
    "for a ball that comes to rest. Raise max_events, or add a terminal Event that comes first.",
    Reason.BAD_TIMES: "expected t0 and then ts to be finite and to run in one direction, with NaN "
    "only as padding at the end, and the times of any Path to be valid.",
    Reason.COARSE_STAMPS: "the times are so large that their dtype has rounded the gaps between "
    "them. Pass integers or NumPy's float64, or subtract the origin before they enter jit.",
    Reason.EARLY_JUMP: "a jump lies before ts[0], which is taken for the time of y0. Give t0, the "
    "time of y0; jumps before that are ignored.",
    Reason.COARSE_TIMES: "f depends on t, and at times this large the dtype of y0 rounds t too "
    "coarsely for it. Shift the origin, so that ts starts near 0, or use float64.",
}


def explanation(cause: Cause, t: Array, accepted: Array, rejected: Array) -> str:
    """Where and why one solve failed, and what to try. All of it is concrete."""
    reason = Reason(int(cause.reason))
    advice = _ADVICE[reason]
    grown = float(cause.growth)
    if grown > _BLOW_UP.get(reason, float("inf")):
        advice = (
            f"the solution blows up: it has grown {grown:.1e}-fold. If that is a singularity, "
            "more steps will not pass it. Check f, or end before this time."
        )
    elif reason is Reason.MAX_STEPS and not cause.implicit:
        advice += (
            " If the problem is stiff, use method=Rodas5P(), or leave method out; if it is large "
            "too, give jac_sparsity."
        )
    elif reason is Reason.STEP_TOO_SMALL and t.dtype == jnp.float32:
        advice += " float32 may also be too coarse: enable x64 and pass a float64 y0."
    status = Status(int(status_of(cause.reason)))
    return (
        f"solve failed with {status.name} at t = {float(t):.7g}, after "
        f"{int(accepted)} accepted and {int(rejected)} rejected steps: {advice}"
    )
