"""A field with noise, as a timed cell."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.continuous.drift import check_drift
from jaxcells.continuous.field import Field, FieldFunction, check_field
from jaxcells.continuous.solving import Options, SolvingCell
from jaxcells.core.calling import context_for
from jaxcells.core.checks import check_count, check_shape
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.layers.container import child_context
from jaxcells.layers.hidden import hidden_of, with_hidden
from jaxcells.layers.stateless import as_layer
from jaxcells.ode.methods.classical import Heun
from jaxcells.ode.noise.equation import NoisyMethod
from jaxcells.ode.noise.solve import check_options, solve_sde
from jaxcells.ode.times import padded_with_inf


@dataclasses.dataclass(frozen=True, repr=False)
class SDECell(SolvingCell):
    """A timed cell that follows a field with noise for `dt` while it holds `x`, and outputs `h`.

        d(state) = field(state, x) dt + diffusion(h) dW     the second term in h alone

    A call with a `key` gives each sample and step a noise of its own. Without one the noise is off,
    as a `Dropout` is. The state is the field's, and the params are `{"field": …, "diffusion": …}`.
    Failures and `times` are as for an `ODECell`.

    Args:
        field: The field. If it or the diffusion names `t`, that runs from 0 to `dt`.
        diffusion: A stateless layer or a function, from `h` to an array of its shape; with
            `noise="general"`, of that and one more axis.
        calculus: "ito" or "stratonovich".
        steps: How many equal steps of the method each `dt` takes.
        noise: As for `solve_sde`.
        method: As for `solve_sde`.
        throw: As for `solve_sde`.

    Example:
        >>> field = jc.CTRNN(1, 1, use_bias=False, train_tau=False)  # to be dh = −h dt + dW
        >>> cell = jc.SDECell(field, jnp.ones_like, calculus="ito", steps=20)
        >>> params = jax.tree.map(jnp.zeros_like, cell.init(jax.random.key(0)))
        >>> y, _ = cell(params, None, jnp.zeros((4000, 1)), dt=3.0, key=jax.random.key(1))
        >>> print(y.var().round(1))
        0.5
    """

    field: Field
    diffusion: Layer | Callable[..., Array]
    _: dataclasses.KW_ONLY
    calculus: Literal["ito", "stratonovich"]
    steps: int
    noise: Literal["diagonal", "general"] = "diagonal"
    method: NoisyMethod = Heun()  # noqa: RUF009 (it is immutable)
    throw: bool | None = None

    def __post_init__(self) -> None:
        check_field("SDECell", self.field)
        check_drift(self, self.diffusion)
        check_count(self, steps=self.steps)
        check_options(self, self.calculus, self.noise, self.method, self.throw)

    @property
    def input_size(self) -> int:
        """That of the field."""
        return self.field.input_size

    @property
    def solve_options(self) -> Options:  # type: ignore[override]
        """The keywords for `solve_sde`."""
        names = "calculus", "steps", "noise", "method", "throw"
        return tuple((name, getattr(self, name)) for name in names)

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params of the field and of the diffusion."""
        first, second = jax.random.split(key)
        return {
            "field": self.field.init(first, dtype),
            "diffusion": self._diffusion.init(second, dtype),
        }

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The field's initial state."""
        return self.field.init_state(params.get("field", {}), x)

    def step(
        self,
        params: Params,
        state: State,
        x: Array,
        *,
        dt: Array | float = 1.0,
        key: Array | None = None,
        **context: PyTree,
    ) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        layer, context = self._diffusion, context | {"key": key}
        drift = FieldFunction(self.field, x, child_context(self.field, 0, context))
        own = child_context(layer, 1, context)

        def diffusion(t: Array, state: State, _: Params) -> State:
            h = hidden_of(self.field, state)
            g = layer(params.get("diffusion", {}), None, h, **own, **context_for(layer, {"t": t}))[
                0
            ]
            noises = g.shape[-1:] if self.noise == "general" else ()
            check_shape(self, f"{layer!r} to give an output", g, h.shape + noises)
            quiet = jax.tree.map(lambda a: jnp.zeros_like(a, shape=a.shape + noises), state)
            return quiet if key is None else with_hidden(self.field, quiet, g)

        state = solve_sde(
            drift,
            diffusion,
            state,
            padded_with_inf(jnp.expand_dims(dt, 0)),  # NaN is a bad time here, and no padding.
            params.get("field", {}),
            t0=0.0,
            key=jax.random.key(0) if key is None else jax.random.fold_in(key, 2),
            **dict(self.solve_options),
        ).ys
        state = jax.tree.map(lambda saves: saves[0], state)
        return hidden_of(self.field, state), state

    @property
    def _diffusion(self) -> Layer:
        return as_layer(self, self.diffusion)

    @property
    def _inner(self) -> list[Component]:
        return [self.field, self._diffusion]

    def _described(self, inner: list[Description]) -> Description:
        return dataclasses.replace(super()._described(inner), needs_t0=True)
