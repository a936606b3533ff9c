"""What cells and fields share: a state that is written for one sample, then checked and placed."""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import explicit_mesh, is_inexact
from jaxcells.core.calling import compiled
from jaxcells.core.checks import check_features, checked_array, leaf_shapes, name_of, same_structure
from jaxcells.core.layer import Component
from jaxcells.core.mapping import key_for_shard, over_axes
from jaxcells.core.placement import (
    cast,
    common_dtype,
    is_complex,
    place,
    real_dtype,
    vary,
    varying_axes,
)
from jaxcells.core.types import DType, Params, PyTree, State


class Stateful(Component):
    """A component that reads `(*batch, input_size)` and carries a state for each sample."""

    if TYPE_CHECKING:  # A field of a dataclass, a class attribute or a property: all will do.
        input_size: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "init_state" in vars(cls):
            cls.init_state = _batched_and_placed(cls.init_state)  # type: ignore[method-assign]

    @abstractmethod
    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The initial state: of one sample, or batched and placed like `x` if that is given.

        A subclass may return the state of one sample in either case. The base class broadcasts it.
        """

    def _check_input(self, x: Array) -> None:
        if not hasattr(self, "input_size"):
            raise TypeError(f"{name_of(self)}: expected the class to declare input_size.")
        check_features(self, x, self.input_size)

    def _prepare(self, params: Params, state: State, x: Array) -> tuple[Params, State, Array]:
        """Check the arguments of a call, and bring them to one dtype, batch shape and place."""
        self._check_input(x)
        self._check_params(params)
        sample = jax.eval_shape(self.init_state, params)
        if state is None:
            state = self.init_state(params, x)
        _check_state(self, state, sample, x)
        dtype = _call_dtype(params, state, x, sample)
        return cast(params, dtype), _conform(params, state, x, sample, dtype), x.astype(dtype)

    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        return self._prepare(params, state, x)[1]

    def _each_sample(
        self,
        function: Callable[..., PyTree],
        params: Params,
        state: State,
        x: Array,
        context: dict[str, Any],
    ) -> PyTree:
        """Map `function(params, state, x, **context)`, written for one sample, over the batch."""
        batch = x.shape[:-1]
        shared = dict(context)
        own: dict[str, Array] = {}
        if "dt" in self._keywords():
            shared.setdefault("dt", 1.0)
        for name in ("dt", "t"):
            if name in shared:
                time = checked_array(self, name, shared[name], "iuf", (), batch)
                shared[name] = self._as_time(time, x)
                if shared[name].ndim:
                    own[name] = place(shared.pop(name), (), x)
        if "key" in shared and batch:
            own["key"] = key_for_each(shared.pop("key"), x)

        def one(state: State, x: Array, own: dict[str, Array]) -> PyTree:
            return function(params, state, x, **shared, **own)

        each = over_axes(one, len(batch))
        if (mesh := explicit_mesh(x)) is None:
            return each(state, x, own)
        with jax.sharding.use_abstract_mesh(mesh):  # Or `vmap` cannot shard what it broadcasts.
            return each(state, x, own)

    def _as_time(self, time: Any, x: Array) -> Array:
        """A time in the dtype that the equations want."""
        return jnp.asarray(time, self._time_dtype(x))

    def _time_dtype(self, x: Array) -> DType:
        return real_dtype(x.dtype)

    def _like_state(self, method: str, result: State, state: State) -> State:
        """Require of a subclass's result the structure and shapes of the state, and cast it."""
        if not same_structure(result, state) or leaf_shapes(result) != leaf_shapes(state):
            raise ValueError(
                f"{name_of(self)}.{method}: expected a state shaped "
                f"{jax.tree.map(jnp.shape, state)}, got {jax.tree.map(jnp.shape, result)}."
            )

        def one(new: Array, old: Array) -> Array:
            if is_complex(new) > is_complex(old) or is_inexact(new) > is_inexact(old):
                raise TypeError(
                    f"{name_of(self)}.{method}: expected a state of dtype {old.dtype}, like "
                    f"that of init_state, got {jnp.result_type(new)}."
                )
            return jnp.asarray(new, old.dtype)

        return jax.tree.map(one, result, state)


def input_for(component: Component, params: Params, state: State, x: Array) -> Array:
    """`x`, repeated for each sample if it is a single input and the state is batched."""
    sample = jax.tree.leaves(jax.eval_shape(component.init_state, params))
    pairs = zip(jax.tree.leaves(state), sample, strict=False)
    batches = [jnp.shape(leaf)[: max(jnp.ndim(leaf) - model.ndim, 0)] for leaf, model in pairs]
    batch = max(batches, key=len, default=())
    return jnp.broadcast_to(x, batch + x.shape) if x.ndim == 1 else x


def _batched_and_placed(written: Callable[..., State]) -> Callable[..., State]:
    """Turn the `init_state` that a subclass wrote into the one that callers are promised."""
    reads_input = len(inspect.signature(written).parameters) > 2

    @compiled
    def initial_state(self: Stateful, params: Params, x: Array | None) -> State:
        self._check_params(params)
        sample = written(self, params, None) if reads_input else written(self, params)
        sample = jax.tree.map(jnp.asarray, sample)
        if x is None:
            return cast(sample, common_dtype(params))
        self._check_input(x)
        state = written(self, params, x) if reads_input else sample
        return _conform(params, state, x, sample, common_dtype(params, x))

    @functools.wraps(written)
    def init_state(self: Stateful, params: Params, x: Array | None = None) -> State:
        return initial_state(self, params, x)

    return init_state


def key_for_each(key: Array, x: Array) -> Array:
    """One key for each sample, placed like `x`."""
    keys = jax.random.split(key_for_shard(key, x), x.shape[:-1])
    data = jax.random.key_data(keys)
    data = place(data, data.shape[x.ndim - 1 :], x)
    if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))
    return data


def _call_dtype(params: Params, state: State, x: Array, sample: State) -> DType:
    """Promote params, state and x. A state that is always complex lends only its precision."""
    parts = []
    for leaf, model in zip(jax.tree.leaves(state), jax.tree.leaves(sample), strict=True):
        if not is_complex(model):
            parts.append(leaf)
        elif jnp.result_type(leaf) != jnp.complex64:
            parts.append(jnp.real(leaf))
    return common_dtype(params, parts, x)


def _conform(params: Params, state: State, x: Array, sample: State, dtype: DType) -> State:
    """Give each leaf the dtype of the call, the batch axes of `x` and the place of `x`."""

    def one(leaf: Array, model: Array) -> Array:
        target = cast(jnp.zeros((), model.dtype), dtype).dtype
        return place(jnp.asarray(leaf, target), model.shape, x)

    return vary(jax.tree.map(one, state, sample), varying_axes((params, state, x)))


def _check_state(owner: Stateful, state: State, sample: State, x: Array) -> None:
    if not same_structure(state, sample):
        raise TypeError(
            f"{name_of(owner)}: expected the state as {_outline(sample)}, got {_outline(state)}."
            + (
                " Name its parts: libraries order them differently (Flax carries (c, h), "
                "PyTorch (h, c))."
                if type(state) in (tuple, list) and hasattr(sample, "_fields")
                else ""
            )
        )
    batch, given = x.shape[:-1], leaf_shapes(state)
    for name, shape in leaf_shapes(sample).items():
        lead = len(given[name]) - len(shape)
        fits = 0 <= lead <= len(batch) and given[name][lead:] == shape
        if not fits or any(
            size not in (1, full)
            for size, full in zip(given[name][:lead], batch[len(batch) - lead :], strict=True)
        ):
            expected = " or ".join(map(str, dict.fromkeys([shape, batch + shape])))
            raise ValueError(
                f"{name_of(owner)}: expected state{'.' if name else ''}{name} of shape "
                f"{expected} for x of shape {x.shape}, got {given[name]}."
            )


def _outline(state: State) -> str:
    if hasattr(state, "_fields"):
        return f"{type(state).__name__}({', '.join(state._fields)})"
    if isinstance(state, dict):
        return f"a dict with keys {sorted(state)}"
    if isinstance(state, tuple | list):
        return f"a plain {type(state).__name__} of {len(state)}"
    return "None" if state is None else "an array"
