"""A cell that is to be run, and its params as the kernels see them."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.equations import Moving, UnitEquations
from jaxcells.cells.gated import GatedCell
from jaxcells.core.types import Params
from jaxcells.fused.backend import Outputs, Samples, Weights


class Job(NamedTuple):
    """The static part of running a cell."""

    cell: GatedCell
    equations: UnitEquations
    scan: Callable[[Params, Samples], Outputs]  # what the kernel must agree with
    reverse: bool
    checkpoint: bool
    insists: bool  # whether a kernel that cannot be had is an error, or a reason to take the scan

    def weights(self, params: Params, constants: Array) -> Weights:
        """The params as a back end takes them. `constants` are those of the equations."""
        size, zeros = self.cell.hidden_size, jnp.zeros_like(params["weight_hh"][:, 0])
        biases = [params.get(name, zeros).reshape(-1, size) for name in ("bias_ih", "bias_hh")]
        bias = [
            functools.reduce(jnp.add, (b[gate] for b, on in zip(biases, reads, strict=True) if on))
            for gate, *reads in self.equations.drives
        ]
        of_x, of_h = (params[f"weight_{n}"].reshape(*biases[0].shape, -1) for n in ("ih", "hh"))
        return Weights(of_x, of_h, jnp.stack(bias), self.equations.unit_rows(params, constants))

    def moving(self, params: Params, leaves: Collection[int], xs_move: bool) -> Moving:
        """What has a tangent in the equations, if those leaves of the params have."""
        from_x = xs_move or bool({"weight_ih", "bias_ih"} & _names(params, leaves))
        return Moving(frozenset(leaves) & set(self.equations.params), from_x)

    def weight_tangents(self, params: Params, tangents: dict[int, Array], count: int) -> Weights:
        """From so many tangents of some leaves of the params. What surely has none is None."""
        leaves, structure = jax.tree.flatten(params)
        names, moves = _names(params, tangents), self.moving(params, tangents, False).params

        def one(tangents: dict[int, Array]) -> Weights:
            every = [tangents.get(i, jnp.zeros_like(leaf)) for i, leaf in enumerate(leaves)]
            w = self.weights(
                jax.tree.unflatten(structure, every), jnp.zeros_like(self.equations.constants)
            )
            zero = {*{"weight_ih", "weight_hh"} - names, *["units"] * (not moves)}
            return w._replace(**dict.fromkeys(zero))  # type: ignore[arg-type]

        return jax.vmap(one, axis_size=count)(tangents)


def _names(params: Params, leaves: Collection[int]) -> set[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    return {paths[i][0].key for i in leaves}
