"""`check_cell`."""

from typing import Any

import jax

from jaxcells.core.calling import checked_context
from jaxcells.core.checks import check_number
from jaxcells.core.keywords import KEYS
from jaxcells.core.layer import Layer
from jaxcells.layers import checks
from jaxcells.testing.derivatives import check_derivatives
from jaxcells.testing.signature import check_dtypes, check_errors, check_placement
from jaxcells.testing.transforms import check_transforms
from jaxcells.testing.trial import Trial

CHECKS = (check_transforms, check_derivatives, check_dtypes, check_placement, check_errors)


def check_cell(cell: Layer, *, tolerance: float = 1e-10, **context: Any) -> None:
    """Check everything about a cell that can be checked without knowing its equations.

    The cell is run on seeded random inputs, in float64 where values are compared, and with random
    `dt` if it is timed. The checks cover `jit`, `vmap`, batching, `Recurrence`, first and second
    derivatives in both modes, dtypes, placement and the errors for wrong shapes. JAX's settings
    are as before when it returns. An input that is declared as integers is given 0 and 1.

    Args:
        cell: A cell or a chain of cells. A few units are enough, and are the quickest.
        tolerance: How accurate the cell's values are, relative to 1 + their size. For a cell that
            runs an adaptive solver, give about 100 times the solver's tolerance. Finite
            differences must agree to the larger of √tolerance / 10 and 10 tolerance.
        **context: Keywords that the cell needs, other than `dt`. The value of a `PerSample` has one
            batch axis, of any size.

    Raises:
        AssertionError: At the first check that fails, with its name, what came and what was
            expected. An exception raised by the cell is attached as the cause.

    Example:
        >>> from jaxcells.testing import check_cell
        >>> class Detached(jc.RNNCell):
        ...     def step(self, params, h, x):
        ...         return super().step(params, jax.lax.stop_gradient(h), x)
        >>> check_cell(Detached(2, 4))  # It returns None for a cell that passes.
        Traceback (most recent call last):
        jaxcells.testing.compare.CheckFailed: ... 'jvp against finite differences': ...
    """
    if not isinstance(cell, Layer) or not hasattr(cell, "input_size"):
        raise TypeError(f"check_cell: expected a cell that declares input_size, got {cell!r}.")
    checks.check_cell("check_cell", cell)
    checks.check_offline("check_cell", cell, "It has no second derivatives: check the cell inside.")
    check_number("check_cell", tolerance=tolerance)
    if drawn := context.keys() & {"dt", *KEYS}:
        raise TypeError(
            f"check_cell: got {sorted(drawn)}; expected neither dt nor key, of either kind."
        )
    with jax.enable_x64(True):
        trial = Trial.of(cell, tolerance, **checked_context(cell, context))
        for check in CHECKS:
            check(trial)
