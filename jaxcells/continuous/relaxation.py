"""Any cell as a field."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_traced
from jaxcells.continuous.field import Field
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_flag, check_shape, leaf_shapes, same_structure
from jaxcells.core.description import Description
from jaxcells.core.layer import Layer
from jaxcells.core.placement import real_dtype, widened
from jaxcells.core.static import frozen_tree, thawed_tree
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.layers.checks import check_sized_cell


@dataclasses.dataclass(frozen=True, repr=False)
class Relaxation(Field):
    """The state relaxes towards what the cell would make of it.

        ds/dt = (cell(s, x) − s) / τ

    The fixed points are the cell's, and one Euler step of size τ is the cell itself. Widely spread
    time constants make the field stiff. The params are `{"cell": …}`.

    Args:
        cell: A cell, or a chain of cells.
        tau: The time constants: a scalar, or the structure of the state with a scalar or one value
            for each unit in every part, such as `LSTMState(h=np.logspace(-3, 0, 8), c=1.0)`.
        train_tau: Whether they are trained, as `params["log_tau"]`, which has one value for each
            unit: an array for a bare state, otherwise a dict by the state's field names.

    Example:
        >>> cell, x = jc.LSTMCell(2, 4, use_bias=False), jnp.zeros(2)
        >>> field = jc.Relaxation(cell, tau=jc.LSTMState(h=1e-3, c=10.0))
        >>> params, state = jc.setup(jax.random.key(0), field)
        >>> rate = field.derivative(params, state._replace(c=jnp.ones(4)), x)
        >>> print(rate.c)  # The cell would halve c, so the rate is (0.5 − 1) / 10.
        [-0.05 -0.05 -0.05 -0.05]
    """

    cell: Layer
    _: dataclasses.KW_ONLY
    tau: PyTree = 1.0
    train_tau: bool = False

    def __post_init__(self) -> None:
        check_sized_cell(self, self.cell)
        check_flag(self, train_tau=self.train_tau)
        if is_traced(self.tau):
            raise TypeError(
                "Relaxation: expected a concrete tau, got a tracer. Use train_tau=True."
            )
        object.__setattr__(self, "tau", frozen_tree(self.tau))
        for part in self._taus:
            if not (np.isfinite(part) & (part > 0)).all():
                raise ValueError(f"Relaxation: expected tau to be positive and finite, got {part}.")

    @property
    def input_size(self) -> int:
        """That of the cell."""
        return self.cell.input_size  # type: ignore[attr-defined]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the cell's params, and add `log_tau` if it is trained."""
        params = {"cell": self.cell.init(key, dtype)}
        if self.train_tau:
            logs = [jnp.asarray(np.log(part), real_dtype(dtype)) for part in self._taus]
            names = leaf_shapes(self._sample)
            params["log_tau"] = (
                logs[0] if "" in names else _nested(dict(zip(names, logs, strict=True)))
            )
        return params

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The cell's initial state."""
        return self.cell.init_state(params.get("cell", {}), x)

    def derivative(self, params: Params, state: State, x: Array, **context: Any) -> State:
        """The rate of change of the state."""
        target = self.cell(params.get("cell", {}), state, x, **context)[1]
        rates = jax.tree.unflatten(jax.tree.structure(state), self._rates(params, state))
        return jax.tree.map(lambda new, old, rate: (new - old) * rate, target, state, rates)

    def _jacobian(self, params: Params, state: State, x: Array) -> Any:
        if not isinstance(self.cell, Cell) or type(self).derivative is not Relaxation.derivative:
            return None
        jacobian = self.cell._jacobian(params.get("cell", {}), state, x)
        return jacobian and jacobian.relaxed(self._rates(params, state))

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)
        keywords = usual.keywords.changed(remove=("dt",))  # The cell takes steps of 1.
        return dataclasses.replace(usual, keywords=keywords)

    def _rates(self, params: Params, state: State) -> list[Array]:
        """1/τ for each leaf of the state."""
        if self.train_tau:
            paths = (name.split("/") if name else [] for name in leaf_shapes(self._sample))
            logs = (functools.reduce(lambda d, k: d[k], path, params["log_tau"]) for path in paths)
            rates = [jnp.exp(-log.astype(widened(log.dtype))) for log in logs]
        else:
            rates = [1 / part for part in self._taus]
        leaves = jax.tree.leaves(state)
        return [jnp.asarray(rate, leaf.dtype) for rate, leaf in zip(rates, leaves, strict=True)]

    @functools.cached_property
    def _sample(self) -> State:
        return jax.eval_shape(
            lambda: self.cell.init_state(self.cell.init(jax.random.key(0), jnp.float32))
        )

    @property
    def _taus(self) -> list[np.ndarray]:
        """τ of each unit, for each leaf of the state."""
        tau, models = thawed_tree(self.tau), jax.tree.leaves(self._sample)
        if not models:
            raise TypeError(f"Relaxation: expected a cell with a state, got {self.cell!r}.")
        if isinstance(tau, np.ndarray) and not tau.ndim:
            tau = jax.tree.unflatten(jax.tree.structure(self._sample), [tau] * len(models))
        if not same_structure(tau, self._sample):
            raise ValueError(
                "Relaxation: expected tau to be a scalar or to have the structure of the state, "
                f"{jax.tree.map(jnp.shape, self._sample)}, got {jax.tree.map(np.shape, tau)}."
            )
        parts = list(zip(jax.tree.leaves(tau), models, strict=True))
        for part, model in parts:
            check_shape(self, "tau", part, (), model.shape)
        return [np.broadcast_to(part, model.shape) for part, model in parts]


def _nested(flat: dict[str, Array]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = value
    return tree
