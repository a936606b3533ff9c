"""A Linen module as pure functions."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
from flax import errors, linen
from flax.core import DenyList, unfreeze
from jax import Array

from jaxcells.core.checks import leaf_shapes
from jaxcells.core.contents import contents
from jaxcells.core.pickling import packed, unpacked
from jaxcells.core.placement import cast
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.interop.flax.adapter import (
    SWITCHES,
    Adapter,
    InputShape,
    RefusalError,
    cannot_carry,
    drops,
    switched,
)


class LinenAdapter(Adapter):
    """It keeps the module's class and options, and so equals the adapter of an equal module."""

    def __init__(self, module: linen.Module) -> None:
        super().__init__(module)
        # A module that was made inside another is bound to it, but has no variables there.
        module, variables = (
            (module.copy(parent=None), {}) if module.scope is None else module.unbind()
        )
        if jax.tree.leaves(variables):
            raise ValueError(
                f"{self.name}: got a module that is bound to variables, which setup would draw "
                "anew. Expected an unbound one; its variables['params'] are the layer's params."
            )
        self.recipe = _Recipe.of(module, {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LinenAdapter) and contents(self.recipe) == contents(other.recipe)

    def __hash__(self) -> int:
        return hash(self.kind)

    def init(
        self, key: Array, dtype: DType, x: PyTree, shape: InputShape, context: dict[str, Any]
    ) -> Params:
        """What the module's own `init` draws from `key`."""

        def first_call(module: Any) -> PyTree:
            args = (module.initialize_carry(key, shape(module)), x) if self.is_cell else (x,)
            return module(*args, **self.with_key(key, context))

        with linen.intercept_methods(functools.partial(_follow_key, True, [])):
            variables = self.recipe.build(True, {}).init(
                {"params": key, "dropout": key}, method=first_call, mutable=True
            )
        self._check_stateless(variables)
        return cast(unfreeze(linen.meta.unbox(variables.get("params", {}))), dtype)

    def first_carry(self, params: Params, key: Array, shape: InputShape) -> State:
        """The module is bound for it, since the carry may be among its params."""
        return self._apply(params, key, lambda m: m.initialize_carry(key, shape(m)))[0]

    def call(
        self, params: Params, key: Array | None, args: tuple[PyTree, ...], context: dict[str, Any]
    ) -> tuple[PyTree, list[str]]:
        """`module.apply`."""
        return self._apply(params, key, lambda m: m(*args, **self.with_key(key, context)))

    def _apply(
        self, params: Params, key: Array | None, method: Callable[[Any], PyTree]
    ) -> tuple[PyTree, list[str]]:
        # Each stream is added by name. Flax would fall back on `params` for all of them, but a scan
        # inside the module gives every step the same key from that one.
        on, streams, held_off = key is not None, ["dropout"], list[str]()
        while True:
            numbered = enumerate(streams, 1)
            rngs = {} if key is None else {name: jax.random.fold_in(key, i) for i, name in numbered}
            try:
                with linen.intercept_methods(functools.partial(_follow_key, on, held_off)):
                    result, variables = self.recipe.build(on, {}).apply(
                        {"params": params}, rngs=rngs, method=method, mutable=DenyList("params")
                    )
            except errors.InvalidRngError as error:
                if not on:
                    raise self.needs_key() from error
                missing = re.search(r'needs PRNG for "(.*?)"', str(error))
                if missing is None or missing[1] in streams:
                    raise RefusalError(
                        f"{self.name}: a random stream does not reach a part of the module. "
                        f"Expected each scan or RNN in it to name that in split_rngs. {error}"
                    ) from error
                streams.append(missing[1])
            else:
                self._check_stateless(variables)
                return result, held_off

    def _check_stateless(self, variables: Any) -> None:
        others = {name: value for name, value in variables.items() if name != "params"}
        if names := list(leaf_shapes(others)):
            raise cannot_carry(self.name, f"has variables besides its params: {', '.join(names)}")


@dataclasses.dataclass(frozen=True, eq=False)
class _Recipe:
    """A module without the identity that Flax gives each one. Pickles name this class."""

    kind: type
    options: tuple[tuple[str, Any], ...]  # all but the defaults, with a recipe for each submodule

    @classmethod
    def of(cls, value: Any, seen: dict[int, "_Recipe"]) -> Any:
        """A module that appears twice has one set of params, and so one recipe."""
        if not isinstance(value, linen.Module):
            return value
        if id(value) not in seen:
            options = tuple(
                (field.name, jax.tree.map(lambda leaf: cls.of(leaf, seen), option))
                for field in dataclasses.fields(value)
                if field.init
                and field.name != "parent"
                and (option := getattr(value, field.name)) is not field.default
            )
            seen[id(value)] = cls(type(value), options)
        return seen[id(value)]

    def build(self, on: bool, built: dict[int, linen.Module]) -> linen.Module:
        """The module, with every switch that has a value set for a call with or without a key."""

        def one(leaf: Any) -> Any:
            return leaf.build(on, built) if isinstance(leaf, _Recipe) else leaf

        if id(self) not in built:
            options = {name: jax.tree.map(one, option) for name, option in self.options}
            for field in dataclasses.fields(self.kind):
                value = options.get(field.name, field.default)
                if field.name in SWITCHES and isinstance(value, bool):
                    options[field.name] = switched(field.name, on)
            built[id(self)] = self.kind(**options, parent=None)
        return built[id(self)]

    def __getstate__(self) -> tuple[type, Any]:
        return self.kind, packed(self.options)

    def __setstate__(self, state: tuple[type, Any]) -> None:
        vars(self).update(kind=state[0], options=unpacked(state[1]))


def _follow_key(
    on: bool, held_off: list[str], method: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Intercept a call, to set each switch that neither its caller nor its module has set.

    Without a key, Flax's own dropouts are off whatever was set.
    """
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    module, signature = context.module, inspect.signature(context.orig_method)
    given = signature.bind_partial(*args, **kwargs)
    fields = {field.name for field in dataclasses.fields(module)}
    stock = isinstance(module, linen.Dropout | linen.MultiHeadDotProductAttention)
    for name in SWITCHES:
        value = given.arguments.get(name, given.kwargs.get(name))
        by_caller = value is not None
        if not by_caller and name in fields:
            value = getattr(module, name)
        if stock and on and name == "deterministic" and value and drops(module):
            held_off.append("/".join(module.path))
        if value is not None and (on or not stock):
            continue
        if name in signature.parameters and (by_caller or value is None):
            given.arguments[name] = switched(name, on)
        elif name in fields and not by_caller:
            object.__setattr__(module, name, switched(name, on))  # It is this call's own clone.
    return method(*given.args, **given.kwargs)
