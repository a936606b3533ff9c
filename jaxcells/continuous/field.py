"""Fields: recurrent models in continuous time."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.continuous.drift import LayerFunction, check_drift
from jaxcells.core.calling import check_given, checked_context, compiled
from jaxcells.core.checks import check_array
from jaxcells.core.inputs import InputSpec
from jaxcells.core.layer import Layer
from jaxcells.core.placement import common_dtype
from jaxcells.core.stateful import Stateful, input_for, wrap_written
from jaxcells.core.types import Params, State
from jaxcells.layers.stateless import as_layer
from jaxcells.ode.tracing import StructuredFunction


class Field(Stateful):
    """The right-hand side of d(state)/dt = derivative(params, state, x).

    A subclass declares `input_size` and writes `init`, `init_state` and `derivative`, all for one
    sample; as for a `Cell`, the base class checks, broadcasts and places. If `derivative` names the
    keyword-only parameter `t`, it is given the time.

    Example:
        >>> class Leak(jc.Field):
        ...     input_size = 2
        ...     def init(self, key, dtype=jnp.float32): return {"rate": jnp.full(2, 3, dtype)}
        ...     def init_state(self, params): return jnp.zeros(2)
        ...     def derivative(self, params, h, x): return params["rate"] * (x - h)
        >>> params, h = jc.setup(jax.random.key(0), Leak())
        >>> print(jc.ode_function(Leak(), jnp.array([1.0, 2.0]))(0.0, h, params))
        [3. 6.]
    """

    _entries = ("derivative",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_written(cls, "derivative", _for_batches)

    @abstractmethod
    def derivative(self, params: Params, state: State, x: Array) -> State:
        """The rate of change of the state, for `x` of shape `(*batch, input_size)`."""

    def _jacobian(self, params: Params, state: State, x: Array) -> Any:
        """∂(derivative)/∂(state) of one sample as a `UnitJacobian`; None without a closed form."""
        return None


def _for_batches(written: Callable[..., State]) -> Callable[..., State]:
    @compiled
    def call(self: Field, params: Params, state: State, x: Array, **context: Any) -> State:
        def one(params: Params, state: State, x: Array, **context: Any) -> State:
            return self._like_state("derivative", written(self, params, state, x, **context), state)

        return self._each_sample(one, *self._prepare(params, state, x), context)

    @functools.wraps(written)
    def derivative(self: Field, params: Params, state: State, x: Array, **context: Any) -> State:
        check_given(self, params, x)
        return call(self, params, state, x, **checked_context(self, context))

    return derivative


def ode_function(
    field: Field | Layer | Callable[..., Array], x: Array | Callable[[Array], Array] | None = None
) -> Callable[[Any, State, Params], State]:
    """A field or a stateless layer as `f(t, state, params)`, for `solve` or `diffrax.ODETerm`.

    `solve` then uses the field's closed-form Jacobian, if it has one. A batched state makes one
    large system; to give each sample its own steps and a small Jacobian, `vmap` the solve.

    Args:
        field: The field. To make one of a cell, use `Relaxation`. Or a stateless layer or a
            function, for dy/dt = layer(y); if it names `t`, it is given the time.
        x: A field's input: an array, a function of t, or None for zeros.

    Example:
        >>> field = jc.CTRNN(1, 1, use_bias=False, train_tau=False)  # to be dh/dt = x − h
        >>> params = {"weight_ih": jnp.ones((1, 1)), "weight_hh": jnp.zeros((1, 1))}
        >>> f = jc.ode_function(field, lambda t: jnp.array([t]))
        >>> sol = jc.solve(f, jnp.zeros(1), [0, 1, 2], params)
        >>> print(sol.ys[:, 0])  # t − 1 + exp(−t)
        [0.    0.368 1.135]
        >>> f = jc.ode_function(jc.Dense(1, 1, use_bias=False))
        >>> print(f(0.0, jnp.array([2.0]), {"weight": jnp.array([[-3.0]])}))
        [-6.]
    """
    if not isinstance(field, Field):
        check_drift("ode_function", field)
        if x is not None:
            raise TypeError(
                f"ode_function: got x for the layer {field!r}, whose input is y; expected x only "
                "with a Field."
            )
        return LayerFunction(as_layer("ode_function", field))
    if x is not None and not callable(x):
        for part in field._description.input.structure.flatten_up_to(x):
            check_array("ode_function", "x", part)
    return FieldFunction(field, x, {})


def check_field(owner: str, field: Any) -> None:
    """Require a field."""
    if not isinstance(field, Field):
        raise TypeError(
            f"{owner}: expected a Field, got {field!r}. Relaxation(cell) makes one of a cell."
        )


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["x", "context"], meta_fields=["field"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class FieldFunction(StructuredFunction):
    """What `ode_function` returns. It is a pytree, so that Diffrax sees a traced `x`."""

    field: Field
    x: Any
    context: dict[str, Any]

    def __call__(self, t: Array, y: State, args: Params) -> State:
        time = {"t": t} if "t" in self.field._description.keywords else {}
        return self.field.derivative(args, y, self._input(t, y, args), **self.context, **time)

    def jacobian(self, t: Array, y: State, args: Params) -> Any:
        x = self._input(t, y, args)
        batched = self.field._description.input.axes(x)
        return None if batched else self.field._jacobian(*self.field._prepare(args, y, x))

    def _input(self, t: Array, state: State, params: Params) -> Array:
        spec = self.field._description.input
        if self.x is None:
            x = InputSpec.of(self.field, self.field.input_size).full(0, common_dtype(params))
        else:
            x = self.x(t) if callable(self.x) else self.x
            parts = spec.structure.flatten_up_to(x)
            x = jax.tree.unflatten(spec.structure, map(jnp.asarray, parts))
        return input_for(self.field, params, state, x)
