"""What can be learnt of a value that may be traced."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, get_abstract_mesh

PyTree: TypeAlias = Any


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf belongs to a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete_or_none(value: Any) -> np.ndarray | None:
    """The value on the host, or None while it is traced or partly held by other processes."""
    if isinstance(value, jax.core.Tracer):
        value = value.to_concrete_value()
    if value is None or is_traced(value):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(jax.device_get(value))


def is_inexact(value: Array) -> bool:
    """Whether an array has a floating or complex dtype."""
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """The current mesh, or failing that the mesh of a leaf, if it has explicit axes."""
    meshes = [get_abstract_mesh()]
    if meshes[0].empty:
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def eagerly_if(condition: bool) -> contextlib.AbstractContextManager[Any]:
    """A context in which, if `condition` holds, concrete values stay so even inside `jit`."""
    return jax.core.eval_context() if condition else contextlib.nullcontext()


def apart(function: Callable[..., PyTree], *args: Any) -> PyTree:
    """`function(*args)` in 32 bits, outside every trace, mesh and setting that is in force.

    JAX keeps all of those for each thread.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(jax.enable_x64(False)(function), *args).result()
