"""What the cells need to know about activation functions, and the two that gated cells take."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp

from jaxcells.core.checks import check_callable
from jaxcells.core.types import Activation

_ELEMENTWISE = (jnp.tanh, jax.nn.tanh, jax.nn.relu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu)

_OPTIONS = "activation", "gate_activation"
_FIELD = "_other_activations"  # Pickles hold this name.
STANDARD: tuple[Activation, Activation] = jnp.tanh, jax.nn.sigmoid


def is_elementwise(activation: Activation) -> bool:
    """Whether the function is known to treat each unit alone. A softmax, for one, does not."""
    return any(activation is known for known in _ELEMENTWISE)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False, kw_only=True)
class WithActivations:
    """Gives a dataclass the options `activation` and `gate_activation`.

    Subclasses of the LSTM and the GRU may already use those names. A field by such a name would
    hide their method, forbid their assignment or reorder their positional fields. So the options
    are kept in one private field, and the names are only keywords and attributes of last resort.
    """

    if TYPE_CHECKING:
        activation: Activation = STANDARD[0]
        gate_activation: Activation = STANDARD[1]

    # None for the standard pair, so that a subclass may still pickle its `vars` as they are.
    _other_activations: tuple[Activation, Activation] | None = dataclasses.field(
        default=None, repr=False
    )

    @property
    def _chosen_activations(self) -> tuple[Activation, Activation]:
        return self._other_activations or STANDARD

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # The dataclass decorator writes a subclass's `__init__` after `__init_subclass__` has run.
        return super().__new__(taking_activations(cls))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _OPTIONS:
                return self._chosen_activations[_OPTIONS.index(name)]
            return getattr(super(), "__getattr__", self.__getattribute__)(name)


def taking_activations(cls: Any) -> Any:
    """Make the generated constructors of a class take the two options in place of their field."""
    for base in cls.__mro__:
        init = vars(base).get("__init__")
        if _FIELD in (getattr(init, "__kwdefaults__", None) or ()):
            base.__init__ = _with_keywords(base.__init__)
    return cls


def _with_keywords(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)
    parameters = dict(signature.parameters)
    field = parameters.pop(_FIELD)
    added = {
        name: field.replace(name=name, default=default, annotation=Activation)
        for name, default in zip(_OPTIONS, STANDARD, strict=True)
        if name not in parameters
    }

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        chosen = dict(zip(_OPTIONS, kwargs.pop(_FIELD, None) or STANDARD, strict=True))
        chosen |= {name: kwargs.pop(name) for name in added if name in kwargs}
        check_callable(self, **chosen)
        pair = tuple(chosen.values())
        init(self, *args, **kwargs, **{_FIELD: None if pair == STANDARD else pair})

    shown = signature.replace(parameters=[*parameters.values(), *added.values()])
    __init__.__signature__ = shown  # type: ignore[attr-defined]
    return __init__
