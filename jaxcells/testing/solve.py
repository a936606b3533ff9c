"""`check_solve`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcells.core.types import PyTree
from jaxcells.ode.options import as_state
from jaxcells.ode.solve import solve
from jaxcells.ode.status import SolveError
from jaxcells.testing.compare import CheckFailed
from jaxcells.testing.reference import Solves, tracing_in_float64

_TOLERANCES, _DERIVATIVE_TOLERANCES = 30, 100  # what the errors of all steps may add up to
_VALUE_SHARE, _DERIVATIVE_SHARE = 0.05, 0.1  # no tolerance excuses a larger relative error
_STEPS = 10.0 ** -np.arange(2, 14)


def check_solve(
    f: Callable[[Any, PyTree, Any], PyTree],
    y0: PyTree,
    ts: Any,
    args: PyTree = None,
    **solve_options: Any,
) -> None:
    """Check a solve for the errors that it cannot see itself, and say which option is to blame.

    The reference is an adaptive float64 solve without `jac`, with tolerances up to 100,000 times
    tighter and 2,000 more stops. It sees a pulse that lasts 1/2,000 of the span, but may miss a
    shorter one. Below, a "size" is the largest magnitude nearby, up to a tenth of the span away.

    - A value in `ys` may be off by 30 `rtol` of its size, plus 30 `atol`. However loose these are,
      the first term is at most 5% of the size, and the second 5% of the component's largest value.
    - Its derivative with respect to an entry p of `y0`, or of a floating leaf of `args`, is
      compared with central differences of the reference. It may be off by 100 `rtol` (at most 10%)
      of its own size, plus `rtol` of its own largest value, plus 30 `atol` / abs(p). A p that is
      0, or small and of no visible effect, counts as 1. Where differences cannot settle a
      derivative, as on a kink, it need only be finite.

    All inputs are differentiated together, and each is judged alone; an array with more than 16
    entries is changed in 16 groups. The mode is forward, but with `adjoint` or a `custom_vjp` it is
    reverse, for at most 128 entries of `ys`. The algebraic part of `y0` follows the other inputs,
    and a stop follows an entry of `args` that equals it and at which `f` jumps.

    Call this outside `jit`. JAX's settings are as before when it returns, but if x64 is off its
    caches are cleared, so other functions compile again.

    Args:
        f: The right-hand side, as for `solve`. It must accept float64.
        y0: The start.
        ts: The times to save at.
        args: Passed to `f`. What `f` closes over is not differentiated.
        **solve_options: Those of `solve`. With `fixed_steps`, `rtol` and `atol` still say how
            accurate the result must be.

    Raises:
        AssertionError: If the solve fails, or at the first disagreement, with what came, what was
            expected and what to change.

    Example:
        >>> from jaxcells.testing import check_solve
        >>> check_solve(lambda t, y, k: -k * y, 1.0, [0, 1], 4.0)
        >>> check_solve(lambda t, y, k: -k * y, 1.0, [0, 1], 4.0, method=jc.Tsit5(), fixed_steps=1)
        Traceback (most recent call last):
        jaxcells.testing.compare.CheckFailed: ... Blame fixed_steps: ...
    """

    def run(throw: bool) -> Any:
        options: dict[str, Any] = solve_options | {"throw": throw}
        return solve(f, y0, ts, args, **options)

    def require_success() -> None:
        try:
            run(throw=True)
        except SolveError as error:
            cured = solve_options.get("jac") and np.isfinite(solves.values(jac=None)[0]).all()
            blame = f" Blame {_JAC}" if cured else ""
            raise CheckFailed(f"check_solve: {error}{blame}") from error

    jax.eval_shape(lambda: run(throw=False).ys)  # Wrong arguments raise as they do in `solve`.
    with np.errstate(all="ignore"):
        solves = Solves(f, as_state("solve", y0), ts, args, solve_options)
        if not np.isfinite((values := solves.values())[0]).all():
            require_success()
        with tracing_in_float64():
            ys = solves.settle_reference()
            solves.tie_inputs(ys)
        _check_values(solves, values, ys)
        _check_derivatives(solves, ys)


class _Expected(NamedTuple):
    """Values, or their derivatives along one direction, on the grid."""

    values: np.ndarray
    allowed: np.ndarray

    def excess(self, got: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """The errors, in units of what is allowed. NaN agrees with NaN, and with nothing else."""
        same = (got == self.values[rows]) | (np.isnan(got) & np.isnan(self.values[rows]))
        ratio = abs(got - self.values[rows]) / self.allowed[rows]
        return np.where(same, 0, np.where(np.isnan(ratio), np.inf, ratio))


def _sizes(solves: Solves, values: np.ndarray) -> np.ndarray:
    """The largest magnitudes in each twentieth of the span, and in those on either side."""
    parts = np.minimum(20 * (solves.grid - solves.grid[0]) / (solves.span or 1), 19).astype(int)
    magnitudes = np.nan_to_num(abs(values))
    peaks = [magnitudes[abs(parts - part) <= 1].max(0, initial=0) for part in range(20)]
    return np.stack(peaks)[parts]


def _noise(solves: Solves, sizes: np.ndarray) -> np.ndarray:
    """A bound on the reference's own error."""
    rtol, atol = solves.tight
    return 3 * (rtol * sizes + atol)


def _check_values(solves: Solves, got: np.ndarray, ys: np.ndarray) -> None:
    sizes = _sizes(solves, ys)
    largest = np.maximum(_VALUE_SHARE * sizes.max(0), 100 * solves.eps * sizes.max())
    allowed = min(_TOLERANCES * solves.rtol, _VALUE_SHARE) * sizes + _noise(solves, sizes)
    expected = _Expected(ys, allowed + np.minimum(_TOLERANCES * solves.atol, largest))
    if (wrong := expected.excess(got, solves.saves) > 1).any():
        asked = _Expected(ys, _TOLERANCES * (solves.rtol * sizes + solves.atol))
        loose = bool((asked.excess(got, solves.saves) <= 1).all())
        raise _failure(solves, None, got, expected, wrong, loose)


def _check_derivatives(solves: Solves, ys: np.ndarray) -> None:
    matrix, known = solves.derivatives()
    saves, sizes = solves.saves, _sizes(solves, ys)
    known = known & np.isfinite(ys[saves])
    noise, visible = _noise(solves, sizes), _TOLERANCES * (solves.rtol * sizes + solves.atol)
    share = min(_DERIVATIVE_TOLERANCES * solves.rtol, _DERIVATIVE_SHARE)

    for index, size in enumerate(solves.inputs.sizes):
        got, unit = matrix[..., index], np.arange(len(solves.origin)) == index
        if not (abs(got) * size > visible[saves]).any():
            size = max(size, 1)
        # Long steps rise above the noise, and short ones stay linear. An entry is wrong if one
        # step refutes it beyond that step's own uncertainty, and no step confirms it.
        doubted, refuted = known.copy(), ~np.isfinite(got)
        best, previous = _Expected(np.nan * ys, np.full(ys.shape, np.inf)), np.nan * ys
        for step in size * _STEPS:
            above, below = solves.reference(step * unit), solves.reference(-step * unit)
            slope = (above - below) / (2 * step)
            own = _sizes(solves, slope)
            allowed = share * own + min(solves.rtol, share) * own.max(0)
            allowed += _TOLERANCES * solves.atol / size
            bend = abs(above - 2 * ys + below) / step
            bound = allowed + noise / step + bend + abs(slope - previous)
            gap, previous, better = abs(got - slope[saves]), slope, bound < best.allowed
            best = _Expected(np.where(better, slope, best.values), np.fmin(bound, best.allowed))
            refuted |= gap > bound[saves]
            doubted &= ~(np.maximum(gap, noise[saves] / step) <= allowed[saves])
            if not (doubted & ~(gap <= noise[saves] / step)).any():
                break
        if (wrong := doubted & refuted).any():
            loose = share < _DERIVATIVE_TOLERANCES * solves.rtol
            raise _failure(solves, index, got, best, wrong, loose)


_JAC = "jac: it is not the Jacobian of f. Compare it with jaxcells.jacobian, or leave it out."
_LOOSE = (
    "rtol and atol: they are too loose for this problem. Make both {:g} times smaller; atol should "
    "be rtol times the smallest size that matters."
)


def _failure(
    solves: Solves,
    index: int | None,
    got: np.ndarray,
    expected: _Expected,
    wrong: np.ndarray,
    loose: bool,
) -> CheckFailed:
    """The error for the first wrong entry of the values, or of the derivatives along `index`."""
    save, component = np.argwhere(wrong)[0]
    entry = solves.saves[save], component
    what = f"{solves.names()[component]} at t = {solves.grid[entry[0]]:.6g}"
    if index is not None:
        what = f"the derivative of {what} with respect to {solves.inputs.names[index]}"
    return CheckFailed(
        f"check_solve: expected {what} to be {expected.values[entry]:.6g} within "
        f"{expected.allowed[entry]:.2g}, got {got[save, component]:.6g}. "
        f"Blame {_blame(solves, index, expected, wrong, loose)}"
    )


def _blame(
    solves: Solves, index: int | None, expected: _Expected, wrong: np.ndarray, loose: bool
) -> str:
    """Change one option after another, and name the first that cures the `wrong` entries."""

    def cures(got: np.ndarray) -> bool:
        return bool((expected.excess(got, solves.saves)[wrong] <= 1).all())

    def cures_without(name: str) -> bool:
        if solves.option(name) is None:
            return False
        if index is None:
            return cures(solves.values(**{name: None}))
        return cures(solves.derivatives(**{name: None})[0][..., index])

    if cures_without("jac"):
        return _JAC
    if index is not None and cures_without("adjoint"):
        return "adjoint: the default derivative is right. Leave adjoint out."
    variant, every = solves.variants(index), np.ones(len(solves.added), bool)
    if (steps := solves.option("fixed_steps")) and cures(variant(1e-3, every)[solves.saves]):
        other = "for adaptive steps" if solves.option("method").adaptive else "and use Tsit5()"
        return f"fixed_steps: {steps} is too few. Raise it, or leave it out {other}."

    def excess(got: np.ndarray) -> np.ndarray:
        return np.nan_to_num(expected.excess(got), posinf=0).max(1)

    # A pulse that was stepped over shows as a departure that a few stops around it undo. If the
    # saves of the grid already undo it, it is taken to be where the solution changes fastest.
    before = excess(on_grid := variant(1, ~every))
    seen = index is None and cures(on_grid[solves.saves])
    changes = np.nan_to_num(abs(np.diff(expected.values, axis=0))).max(1)
    t = solves.grid[np.argmax(changes if seen else before >= min(1, before.max()))]
    around, near = (
        abs(times - t) <= abs(solves.span) / 50 for times in (solves.added, solves.grid)
    )
    pulse = (
        f"stops: the steps pass over something that f does near t = {t:.4g}. Name the times where "
        "it starts and ends in stops."
    )
    if seen or (not loose and 30 * excess(variant(1, around))[near].max() < before[near].max()):
        return pulse
    for factor in (1e2, 1e4, 1e6):
        if cures(variant(1 / factor, ~every)[solves.saves]):
            return _LOOSE.format(factor)
    if cures(variant(1e-3, every)[solves.saves]):
        return pulse
    if index is None:
        return (
            f"the precision: no tolerance cures it, from t = {t:.4g} on. Use a float64 y0 with x64 "
            "on or, if the problem is chaotic, a shorter span."
        )
    return (
        f"stops, or f itself: no tolerance cures it, from t = {t:.4g} on. If f jumps there, pass "
        "the time in stops, as the very value that f compares t with. Otherwise look in f for a "
        "jump at a state, a stop_gradient, a custom derivative or an infinite slope."
    )
