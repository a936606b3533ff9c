"""From a function of one sample to a function of a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import explicit_mesh
from jaxcells.core.batch_axes import told_batch
from jaxcells.core.checks import check_array, checked_array, name_of
from jaxcells.core.keywords import KEYS
from jaxcells.core.placement import place, varying_axes
from jaxcells.core.types import PyTree, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PerSample:
    """Marks a keyword whose leading axes are the batch's, so that `step` sees its sample's part.

    An unmarked keyword reaches every sample whole. Either kind is the same at all steps of a
    sequence. A `Layer` that is no cell works on the whole batch, and is given the mark itself.

    Args:
        value: An array of shape `(*batch, ...)`, or a pytree of such arrays. Every batch axis must
            be there, but one of size 1 is broadcast: the beams of `(batch, beams)` share
            `memory[:, None]`.

    Example:
        >>> class Steered(jc.RNNCell):
        ...     def step(self, params, h, x, *, goal):
        ...         return goal.sum(), h
        >>> cell, x, goals = Steered(2, 4), jnp.ones((3, 2)), jnp.arange(3.0)
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> for goal in (goals, jc.PerSample(goals)):
        ...     print(cell(params, h, x, goal=goal)[0])
        [3. 3. 3.]
        [0. 1. 2.]
    """

    value: PyTree


jax.export.register_pytree_node_serialization(
    PerSample,
    serialized_name="jaxcells.PerSample",
    serialize_auxdata=lambda _: b"()",
    deserialize_auxdata=lambda _: (),
)


def begins_with_batch(shape: Shape, batch: Shape) -> bool:
    """Whether each batch axis is there, whole or of size 1. Nothing would tell which is missing."""
    sizes = zip(shape, batch, strict=False)
    return len(shape) >= len(batch) and all(size in (1, whole) for size, whole in sizes)


def over_axes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`function`, mapped over so many leading axes of every argument."""
    function = told_batch({})(function)
    for _ in range(count):
        function = jax.vmap(function)
    return function


def over_samples(function: Callable[..., Any], samples: Array, *args: PyTree) -> PyTree:
    """`function(*args)` for each sample of a batch that is shaped and placed like `samples`."""
    each = over_axes(function, samples.ndim)
    if (mesh := explicit_mesh(samples)) is None:
        return each(*args)
    with jax.sharding.use_abstract_mesh(mesh):  # Or `vmap` cannot shard what it broadcasts.
        return each(*args)


def with_times(
    owner: object, context: dict[str, Any], samples: Array, convert: Callable[[Any], Array]
) -> dict[str, Any]:
    """The keywords with `t` and `dt` checked, converted, and marked if each sample has its own."""
    context = dict(context)
    for name in context.keys() & {"dt", "t"}:
        time = convert(checked_array(owner, name, context[name], "iuf", (), samples.shape))
        context[name] = PerSample(time) if time.ndim else time
    return context


def shared_and_own(
    owner: object, context: dict[str, Any], samples: Array
) -> tuple[dict[str, Any], dict[str, PyTree]]:
    """The keywords that all samples share, and the others, batched and placed like `samples`."""

    def placed(name: str, leaf: Array) -> Array:
        check_array(owner, f"each part of the PerSample {name}", leaf)
        if not begins_with_batch(leaf.shape, samples.shape):
            raise ValueError(
                f"{name_of(owner)}: expected the PerSample {name} to begin with the batch axes "
                f"{samples.shape}, or with 1 for any of them, got the shape {np.shape(leaf)}."
            )
        return place(leaf, leaf.shape[samples.ndim :], samples)

    shared, own = dict(context), {}
    for name, value in context.items():
        if isinstance(value, PerSample):
            own[name] = jax.tree.map(lambda leaf, n=name: placed(n, leaf), shared.pop(name).value)
    for name in KEYS:
        if name in shared and samples.ndim:
            own[name] = key_for_each(shared.pop(name), samples)
    return shared, own


def key_for_shard(key: Array, x: PyTree) -> Array:
    """Inside `shard_map`, a key of its own for each shard of `x`; elsewhere `key` as it is."""
    for axis in sorted(varying_axes(x) - varying_axes(key)):
        key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    return key


def key_for_each(key: Array, samples: Array) -> Array:
    """One key for each sample, placed like `samples`."""
    keys = jax.random.split(key_for_shard(key, samples), samples.shape)
    data = jax.random.key_data(keys)
    data = place(data, data.shape[samples.ndim :], samples)
    if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))
    return data
