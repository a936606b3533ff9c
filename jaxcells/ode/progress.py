"""A progress bar for the forward pass."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.ode.problem import Problem

if TYPE_CHECKING:
    from tqdm.auto import tqdm

_OPEN: list["tqdm"] = []  # the bar of the solve that is running


def show_progress(
    problem: Problem, before: Array, after: Array, first: Array, running: Array
) -> None:
    """Call the host if a step between these elapsed times begins, ends or adds a percent.

    A batch shows its slowest member.
    """
    span = problem.breakpoints[-1]
    left = (100 - jnp.floor(100 * t / span).astype(jnp.int32) for t in (before, after))
    old, new = (100 - unvmap_max(jnp.where(span > 0, each, 0)) for each in left)
    last = ~unvmap_max(running)
    update = lambda: jax.debug.callback(_update, new, first, last)  # noqa: E731
    jax.lax.cond(first | last | (new > old), update, lambda: None)


def _update(percent: Array, first: Array, last: Array) -> None:
    from tqdm.auto import tqdm  # Only here, since in a notebook its import may warn.

    if first or not _OPEN:
        _OPEN[:] = [tqdm(total=100, desc="solve", unit="%")]
    _OPEN[0].update(int(percent) - _OPEN[0].n)
    if last:
        _OPEN.pop().close()
