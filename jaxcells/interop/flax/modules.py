"""`as_layer`: a module of Flax as a layer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.calling import split_flags
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_flag, check_params, leaf_shapes, name_of
from jaxcells.core.description import Description
from jaxcells.core.inputs import InputSpec
from jaxcells.core.keywords import Keywords
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import PerSample, key_for_shard, over_samples, shared_and_own, with_times
from jaxcells.core.placement import cast, common_dtype, real_dtype
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.interop.flax.linen_adapter import LinenAdapter
from jaxcells.interop.flax.nnx_adapter import NNXAdapter
from jaxcells.interop.flax.probe import Findings, Probe, probed
from jaxcells.layers.stateless import Stateless


def as_layer(
    module: linen.Module | nnx.Module,
    input_size: Any,
    *,
    context: Mapping[str, Any] | None = None,
    batched: bool | None = None,
) -> Layer:
    """A Linen or an NNX module as a layer, whose params are the module's, by its own names.

    A module with `initialize_carry` becomes a `Cell` whose state is the carry, and any other a
    stateless layer. Either takes any batch axes, and runs the module on each sample alone. Dropout
    is on only when the call has a `key`. Keyword-only parameters of `__call__` are the context.

    `setup` draws the params of a Linen module, and returns the present weights of an NNX one. All
    else about an NNX module is read now, and its variables that are no `nnx.Param` are constants.

    Args:
        module: The module.
        input_size: One sample's input: a number of features, a shape, or a pytree of
            `jax.ShapeDtypeStruct`.
        context: Examples of the keywords whose shapes the module needs to know, as a call would
            give them. A `PerSample` has one batch axis.
        batched: Whether the module is given a sample as a batch of one. By default it is, if its
            outputs keep a leading batch axis and its input is more than a vector or needs one.

    Raises:
        ValueError: If the module cannot take that input, or keeps a state of its own: batch
            statistics that move, a cache, or sown values.

    Example:
        >>> from flax import linen
        >>> from jaxcells.interop.flax import as_layer
        >>> model = jc.Chain(jc.GRUCell(2, 4), as_layer(linen.Dense(2), 4))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> jax.tree.map(np.shape, params["layer_1"])  # Flax's names and layout
        {'bias': (2,), 'kernel': (4, 2)}
        >>> model(params, state, jnp.ones((3, 2)))[0].shape
        (3, 2)
    """
    if not isinstance(module, linen.Module | nnx.Module) or not callable(module):
        raise TypeError(
            f"as_layer: expected an instance of a Linen or an NNX module with a __call__, "
            f"got {module if isinstance(module, type) else type(module).__name__}."
        )
    if batched is not None:
        check_flag("as_layer", batched=batched)
    spec = InputSpec.of("as_layer", input_size)
    if not spec.is_exact or any(size < 1 for part in spec.parts for size in part.shape):  # type: ignore[operator]
        raise ValueError(f"as_layer: expected an input_size of known sizes, got {input_size!r}.")
    adapter = LinenAdapter(module) if isinstance(module, linen.Module) else NNXAdapter(module)
    if unknown := (context or {}).keys() - adapter.keywords:
        raise TypeError(
            f"{adapter.name}: got {sorted(unknown)} in context; expected only keyword-only "
            f"parameters of __call__, which are {sorted(adapter.keywords)}."
        )
    kind = FlaxCell if adapter.is_cell else FlaxLayer
    return kind(*probed(adapter, spec, context or {}, batched))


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
            return spec.parts[0].shape[0] if spec.is_vector else spec.parts[0].shape
        return spec.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype or jnp.float32))

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """The params that a Linen module draws, or the present weights of an NNX one."""
        return self.probe.init(key, dtype)

    def __repr__(self) -> str:
        return f"as_layer({self.probe.adapter.kind.__name__}, {self.input_size})"

    def _described(self, inner: list[Description]) -> Description:
        named = self.probe.adapter.keywords | ({"key"} if self.found.takes_key else set())
        return dataclasses.replace(super()._described(inner), keywords=Keywords(named))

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
        flags, arrays = split_flags(context)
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
