"""What the cells need to know about activation functions, and the two that gated cells take."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp

from jaxcells.core.checks import check_callable
from jaxcells.core.types import Activation

_ELEMENTWISE = (jnp.tanh, jax.nn.tanh, jax.nn.relu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu)


def is_elementwise(activation: Activation) -> bool:
    """Whether the function is known to treat each unit alone. A softmax, for one, does not."""
    return any(activation is known for known in _ELEMENTWISE)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class WithActivations:
    """The options of the LSTM and the GRU that replace tanh and σ."""

    activation: Activation = staticmethod(jnp.tanh)  # noqa: RUF009
    gate_activation: Activation = staticmethod(jax.nn.sigmoid)  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        for name in ("activation", "gate_activation"):
            check_callable(self, **{name: getattr(self, name)})
            # Plain pickle refuses `jax.nn.sigmoid`, and a subclass may give it all of its `vars`.
            standard = vars(WithActivations)[name]
            inherited = inspect.getattr_static(type(self), name) is standard
            if inherited and getattr(self, name) is standard.__func__:
                vars(self).pop(name, None)
