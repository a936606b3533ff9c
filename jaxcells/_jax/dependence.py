"""Which of its arguments the results of a function are computed from."""

import itertools
from collections.abc import Callable

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxcells._jax.jaxprs import opened
from jaxcells._jax.values import PyTree


def shapes_and_sources(function: Callable[..., PyTree], *args: PyTree) -> tuple[PyTree, list[bool]]:
    """What `jax.eval_shape` gives, and for each argument whether its values reach any result."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    used = dce_jaxpr(opened(traced), [True] * len(opened(traced).outvars))[1]
    counts = [len(jax.tree.leaves(arg)) for arg in args]
    flags = iter(used[len(used) - sum(counts) :])
    return shapes, [any(list(itertools.islice(flags, count))) for count in counts]
