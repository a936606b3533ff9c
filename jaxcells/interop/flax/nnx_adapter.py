"""An NNX module as pure functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import unflatten_dict
from jax import Array

from jaxcells._jax.dependence import shapes_and_sources
from jaxcells._jax.values import is_traced
from jaxcells.core.placement import cast
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.interop.flax.adapter import (
    SWITCHES,
    Adapter,
    InputShape,
    cannot_carry,
    drops,
    switched,
)
from jaxcells.interop.flax.nnx_graph import (
    Leaf,
    Path,
    Sealed,
    agree,
    is_abstract,
    is_constant,
    read,
    set_switches,
    shared_options,
    split,
)


class NNXAdapter(Adapter):
    """All but the weights is read once. The module itself is only ever asked for those."""

    def __init__(self, module: nnx.Module) -> None:
        super().__init__(module)
        graph, leaves, _ = read(module)
        for path, leaf in leaves.items():
            if is_constant(leaf) and is_abstract(leaf.value):
                raise ValueError(
                    f"{self.name}: got only the shape of {_shown(path)}. Expected its value, since "
                    "it is no nnx.Param and so is not among the params."
                )
        self.sealed = Sealed(module, graph, leaves)
        self.shared = shared_options(module)  # Left in sight, as they can change in place.
        streams = any(leaf.is_a(nnx.RngState) for leaf in leaves.values())
        self.may_draw = bool(
            streams or _dropouts(module) or self.parameters.keys() & {"rngs", "key"}
        )

    @property
    def _graph(self) -> Any:
        return self.sealed.open()[1]

    @property
    def _leaves(self) -> dict[Path, Leaf]:
        return self.sealed.open()[2]

    def param_shapes(self) -> Params:
        """Those of its `nnx.Param`s. One that is tied goes by the first of its names."""
        return unflatten_dict({p: a.value for p, a in self._leaves.items() if a.is_a(nnx.Param)})

    def init(
        self, key: Array, dtype: DType, x: PyTree, shape: InputShape, context: dict[str, Any]
    ) -> Params:
        """A copy of its present weights, so that donating them leaves the module whole."""
        graph, leaves, weights = read(self.sealed.open()[0])
        if graph != self._graph or not all(map(agree, leaves.values(), self._leaves.values())):
            raise ValueError(
                f"{self.name}: more than the module's weights has changed since it was wrapped. "
                "Expected the same attributes, shapes and statistics; call as_layer again."
            )
        try:
            if not is_abstract(weights):
                return cast(jax.tree.map(jnp.array, weights), dtype)
        except jax.errors.UnexpectedTracerError:  # The module was made inside a transformation.
            pass
        if not is_traced(key):
            raise ValueError(
                f"{self.name}: got a module with only the shapes of its weights, as from "
                "nnx.eval_shape. Expected their values; or skip setup, and bring the params."
            )
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), self.param_shapes())
        return jax.tree.map(lambda leaf: leaf * np.nan, cast(zeros, dtype))

    def first_carry(self, params: Params, key: Array, shape: InputShape) -> State:
        """It is given `rngs` if it takes them."""

        def method(module: Any, rngs: nnx.Rngs) -> State:
            named = "rngs" in inspect.signature(module.initialize_carry).parameters
            return module.initialize_carry(shape(module), **{"rngs": rngs} if named else {})

        return self._run(params, key, True, method)[0]

    def call(
        self, params: Params, key: Array | None, args: tuple[PyTree, ...], context: dict[str, Any]
    ) -> tuple[PyTree, list[str]]:
        """A call of a module that is made for it, and then thrown away."""
        on, parameters = key is not None, self.parameters
        switches = {name: switched(name, on) for name in SWITCHES if name in parameters}

        def method(module: Any, rngs: nnx.Rngs) -> PyTree:
            streams = {"rngs": rngs} if "rngs" in parameters else {}
            return module(*args, **self.with_key(key, context), **switches, **streams)

        if key is not None:
            return self._run(params, key, True, method)
        # A stream may be drawn from in vain, as `nnx.RNN` does for a carry of zeros.
        run, stand_in = (
            functools.partial(self._run, params, on=False, method=method),
            jax.random.key(0),
        )
        if self.may_draw and shapes_and_sources(lambda key: run(key)[0], stand_in)[1][0]:
            raise self.needs_key()
        return run(stand_in)

    def _run(
        self, params: Params, key: Array, on: bool, method: Callable[[Any, nnx.Rngs], PyTree]
    ) -> tuple[PyTree, list[str]]:
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        state = {
            path: self._restored(path, leaf, params, functools.partial(jax.random.fold_in, key, i))
            for i, (path, leaf) in enumerate(self._leaves.items(), 2)
        }
        module, held_off = nnx.merge(self._graph, unflatten_dict(state)), list[str]()
        set_switches(module, on)
        rngs = nnx.Rngs(jax.random.fold_in(key, 1))
        for path, part in _dropouts(module):
            object.__setattr__(part, "__class__", _following_key(part.__class__))
            part.held_off = functools.partial(held_off.append, _shown(path))
            if part.rngs is None:
                part.rngs = nnx.data(rngs.default.fork())
        graph, state = split(module)
        result = method(module, rngs)
        graph_after, after = split(module)
        changed = [_shown(path) for path, leaf in after.items() if leaf is not state.get(path)]
        if changed or graph_after != graph:
            raise cannot_carry(self.name, f"sets {', '.join(changed) or 'an attribute'} in a call")
        return result, held_off

    def _restored(self, path: Path, leaf: Leaf, params: Params, key: Callable[[], Array]) -> Any:
        """The variable for one call. Streams start anew from its key, and nothing else may move."""
        if leaf.is_a(nnx.RngState):
            shape = leaf.value.shape
            if not leaf.is_a(nnx.RngKey):
                return leaf.kind.from_metadata(jnp.zeros(shape, leaf.value.dtype), leaf.metadata)
            return leaf.kind.from_metadata(jax.random.split(key(), shape), leaf.metadata)
        if leaf.is_a(nnx.Param):
            value = functools.reduce(lambda tree, name: tree[name], path, params)
        else:
            value = jax.tree.map(lambda a: jnp.asarray(a) if hasattr(a, "dtype") else a, leaf.value)
        if leaf.kind is None:
            return value
        metadata = leaf.metadata | {"read_only": (self.name, _shown(path))}
        return _read_only(leaf.kind).from_metadata(value, metadata)


def _dropouts(module: nnx.Module) -> list[tuple[Path, Any]]:
    parts, kinds = nnx.iter_modules(module, graph=True), nnx.Dropout | nnx.MultiHeadAttention
    return [(path, part) for path, part in parts if isinstance(part, kinds) and drops(part)]


@functools.cache
def _following_key(kind: type) -> type:
    """One of Flax's dropouts, whose attribute outranks an argument that would turn it on."""

    def call(self: Any, *args: Any, deterministic: bool | None = None, **kwargs: Any) -> Any:
        if deterministic and not self.deterministic:
            self.held_off()
        return kind.__call__(
            self, *args, **kwargs | ({"deterministic": True} if deterministic else {})
        )

    return type(kind.__name__, (kind,), {"__call__": functools.wraps(kind.__call__)(call)})


@functools.cache
def _read_only(kind: type) -> Any:
    """A variable that refuses to be written. Flax's transformations put values back another way."""

    def set_value(self: Any, *args: Any, **kwargs: Any) -> None:
        name, path = self.get_metadata("read_only")
        advice = " Call eval() first, to freeze a BatchNorm." * issubclass(kind, nnx.BatchStat)
        raise cannot_carry(name, f"writes its {kind.__name__} {path} in a call", advice)

    return type(kind.__name__, (kind,), {"set_value": set_value})


def _shown(path: Path) -> str:
    return "/".join(map(str, path))
