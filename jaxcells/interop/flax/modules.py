"""The layers that `as_layer` makes of a feed-forward module and of a cell."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.calling import split_flags
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_params, leaf_shapes, name_of
from jaxcells.core.description import Description
from jaxcells.core.inputs import Part
from jaxcells.core.keywords import Keywords
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import PerSample, key_for_shard, over_samples, shared_and_own, with_times
from jaxcells.core.placement import cast, common_dtype, real_dtype
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.interop.flax.probe import Findings, Probe
from jaxcells.layers.stateless import Stateless


@dataclasses.dataclass(frozen=True, repr=False)
class _Module(Layer):
    """What the two kinds share."""

    probe: Probe
    found: Findings

    @property
    def input_size(self) -> Any:
        """A number for a vector, a shape for another array of floats, or else the pytree."""
        spec = self.probe.spec
        if spec.is_one_array and spec.parts[0].dtype is None:
            shape = spec.parts[0].shape
            return shape[0] if spec.is_vector and spec.is_exact else shape

        def one(part: Part) -> jax.ShapeDtypeStruct:
            shape = tuple(size or jax.export.symbolic_shape("any")[0] for size in part.shape)
            return jax.ShapeDtypeStruct(shape, part.dtype or jnp.float32)

        return spec.map(one)

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """The params that a Linen module draws, or the present weights of an NNX one."""
        return self.probe.init(key, dtype)

    def __repr__(self) -> str:
        return f"as_layer({self.probe.adapter.kind.__name__}, {self.input_size})"

    def _described(self, inner: list[Description]) -> Description:
        adapter, examples = self.probe.adapter, (example.name for example in self.probe.examples)
        named = frozenset({*adapter.keywords, *examples, *["key"] * self.found.takes_key})
        keywords = Keywords(named, adapter.takes_any)
        return dataclasses.replace(super()._described(inner), keywords=keywords)

    def _check_params(self, params: Params) -> None:
        check_params(repr(self), params, dict(self.found.params))

    def _named_as_drawn(self, params: Params) -> Params:
        """A saver may have turned the indices of an `nnx.List` into strings."""
        given = dict(zip(leaf_shapes(params), jax.tree.leaves(params), strict=True))
        return jax.tree.unflatten(self.found.structure, [given[n] for n, _ in self.found.params])

    def _marked(self, context: dict[str, Any], samples: Array) -> dict[str, Any]:
        """The context, in which a sample's own part is a batch of one if its input is."""
        if not self.probe.axes:
            return context
        marked = {name: value for name, value in context.items() if isinstance(value, PerSample)}
        own = shared_and_own(self, marked, samples)[1]
        batches = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, samples.ndim), own)
        return context | {name: PerSample(value) for name, value in batches.items()}

    def _one(self, params: Params, *args: PyTree, **context: Any) -> PyTree:
        """What the module returns for one sample."""
        withheld = self._withheld  # A `**kwargs` attracts them too.
        flags, arrays = split_flags({n: v for n, v in context.items() if n not in withheld})
        run = functools.partial(self._run, dict(flags))
        try:
            return run(params, args, arrays)
        except Exception as error:
            if name_of(error) != "ShardingTypeError":  # JAX does not export it.
                raise
        # An explicit mesh has no rule for something in the module, as for the gather of `Embed`.
        return with_auto_axes(run, params, args, arrays)

    def _run(
        self, flags: dict[str, Any], params: Params, args: PyTree, arrays: dict[str, Any]
    ) -> PyTree:
        adapter, args, context = self.probe.adapter, self._with_axis(args), flags | arrays
        key = context.pop("key", None)
        result, held_off = adapter.call(self._named_as_drawn(params), key, args, context)
        if held_off:
            raise ValueError(
                f"{adapter.name}: got a key, but the module's code holds its dropout "
                f"{held_off[0]!r} off. Expected it to leave `deterministic` unset or to pass on "
                "its own; or a rate of 0, or no key."
            )
        return self._without_axis(result)

    @property
    def _withheld(self) -> set[str]:
        return self.probe.adapter.withheld - {"key"}

    def _with_axis(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[None], tree) if self.probe.axes else tree

    def _without_axis(self, tree: PyTree) -> PyTree:
        def one(leaf: Array) -> Array:  # The module may have squeezed it away already.
            return leaf[0] if jnp.shape(leaf)[:1] == (1,) else leaf

        return jax.tree.map(one, tree) if self.probe.axes else tree


class FlaxLayer(_Module, Stateless):
    """A feed-forward module as a stateless layer; see `as_layer`. Pickles name this class."""

    def _apply(self, params: Params, x: PyTree, **context: Any) -> PyTree:
        samples, dtype = self._description.input.samples(x), common_dtype(params, x)
        context = self._marked(context, samples)
        if "key" in context:
            context["key"] = key_for_shard(context["key"], x)
        context = with_times(self, context, samples, lambda t: jnp.asarray(t, real_dtype(dtype)))
        shared, own = shared_and_own(self, context, samples)

        def one(x: PyTree, own: dict[str, PyTree]) -> PyTree:
            return cast(self._one(params, x, **shared, **own), dtype)

        return over_samples(one, samples, x, own)


class FlaxCell(_Module, Cell):
    """A recurrent module as a cell; see `as_layer`. Pickles name this class."""

    @property
    def train_state(self) -> bool:
        """Whether the first carry is made from the params."""
        return self.found.trains_state

    def init_state(self, params: Params, x: PyTree = None) -> State:
        """What `initialize_carry` returns, in the dtype of the params."""
        carry = self.probe.first_carry(self._named_as_drawn(params), jax.random.key(0))
        return self._without_axis(carry)

    def step(self, params: Params, state: State, x: PyTree, **context: Any) -> tuple[Any, State]:
        """Return the output and the new carry of one sample."""
        return self._one(params, state, x, **context)[::-1]

    def _each_sample(
        self, function: Any, params: Params, state: State, x: PyTree, context: dict[str, Any]
    ) -> PyTree:
        context = self._marked(context, self._description.input.samples(x))
        return super()._each_sample(function, params, state, x, context)
