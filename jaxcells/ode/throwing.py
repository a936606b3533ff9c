"""Raising a `SolveError`: at once where a failure is concrete, and else while the program runs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells._jax.values import concrete_or_none, is_inexact
from jaxcells.core.types import PyTree
from jaxcells.ode.status import Cause, Reason, SolveError, explanation

Explain = Callable[..., str]  # of one failure, from its concrete facts


def raised_unless(
    ok: Array, results: PyTree, throw: bool | None, explain: Explain, facts: tuple[PyTree, ...]
) -> PyTree:
    """`results`, unless the option `throw` asks for the error that `explain(*facts)` words."""
    if throw is False:
        return results
    if (known := concrete_or_none(ok)) is not None:
        return results if known else _raise(explain, known, jax.tree.map(concrete_or_none, facts))
    return _raised_later(explain, ok, jax.lax.stop_gradient(facts), results) if throw else results


def raise_if_refused(refusal: Array, origin: Array) -> None:
    """Raise before anything is compiled, if the `Reason` to refuse the times is already known."""
    if concrete_or_none(refusal) not in (None, Reason.RUNNING):
        facts = Cause(refusal, *np.zeros(2)), origin, *np.zeros(2)  # No step has been taken.
        raise SolveError(explanation(*jax.tree.map(concrete_or_none, facts)))


def explanations(explain: Explain, ok: np.ndarray, facts: tuple[PyTree, ...]) -> str:
    """A line for each member of a batch that has failed."""
    return "\n".join(
        f"member {', '.join(map(str, index))}: " * bool(ok.ndim)
        + explain(*jax.tree.map(lambda leaf, index=tuple(index): leaf[index], facts))
        for index in np.argwhere(~ok)
    )


def _raise(explain: Explain, ok: np.ndarray, facts: tuple[PyTree, ...]) -> None:
    raise SolveError(explanations(explain, *jax.tree.map(np.asarray, (ok, facts))))


@functools.partial(jax.jit, static_argnums=0)
def _raised_later(
    explain: Explain, ok: Array, facts: tuple[PyTree, ...], results: PyTree
) -> PyTree:
    def on_host() -> Array:
        like = jax.ShapeDtypeStruct((), bool)
        call = functools.partial(_raise, explain)
        return ok & jax.pure_callback(call, like, ok, facts, vmap_method="broadcast_all")

    # Only a failure calls the host. Every result and derivative waits for the answer, or the
    # compiler would drop the call.
    passed = jax.lax.cond(unvmap_max(~ok), on_host, lambda: ok)
    return jax.tree.map(
        lambda leaf: jnp.where(passed, leaf, jnp.nan if is_inexact(leaf) else ~leaf), results
    )
