"""Telling whether a program runs a fused kernel."""

from collections.abc import Callable

import jax

from jaxcells.core.types import PyTree


def is_fused(function: Callable[..., PyTree], *args: PyTree) -> bool:
    """Whether `jax.jit(function)(*args)` calls a fused kernel, for at least one of its layers.

    It compiles the program, and does not run it.

    Example:
        >>> from jaxcells.testing import is_fused
        >>> model = jc.Recurrence(jc.GRUCell(2, 4))
        >>> params, h = jc.setup(jax.random.key(0), model)
        >>> is_fused(model, params, h, jnp.ones((3, 5, 2)))  # It is too small to repay compiling.
        False
    """
    program = jax.jit(function).lower(*args).compile()
    return 'custom_call_target="jaxcells_' in (program.as_text() or "")
