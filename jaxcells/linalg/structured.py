"""Jacobians that know how to solve `(I − scale·J) x = b`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import PyTree
from jaxcells.linalg.factor import Matrix, Solver, factor, identity_like


class ExplicitJacobian(NamedTuple):
    """A Jacobian given by its entries, dense or sparse."""

    entries: Matrix
    product: Callable[[Array], Array] | None = None  # J x; see `factor`

    def matrix(self) -> Matrix:
        """The Jacobian as one matrix."""
        return self.entries

    def solver(self, scale: Array, zeros: Array | None = None) -> Solver:
        """Return `b ↦ (I − scale·J)⁻¹ b`. For `zeros`, see `factor`."""
        times = self.product
        matrix = identity_like(self.entries) - scale * self.entries
        return factor(matrix, zeros, product=times and (lambda x: x - scale * times(x)))


class UnitJacobian(NamedTuple):
    """The Jacobian of a state of P parts with H units each, whose units mix only through part 0.

    Block (p, q) is `diag(direct[p][q])`, plus `mixing[p]` where q is 0. A gated cell has this
    form, because only `h` passes through a matrix.
    """

    mixing: tuple[Array, ...]  # P of (H, H)
    direct: tuple[tuple[Array, ...], ...]  # P by P of (H,)

    @classmethod
    def of(
        cls, update: Callable[[PyTree, Array], PyTree], state: PyTree, drive: Array, weight: Array
    ) -> "UnitJacobian":
        """Differentiate `update(state, drive)`, where `drive = weight @ h + constant`.

        `update` must treat each unit on its own. One `jvp` along a block of ones then gives that
        block's derivative for all units, and the rest is scaling the rows of `weight`: O(H²),
        where `jacfwd` takes O(H³).
        """
        parts, structure = jax.tree.flatten(state)
        gates = len(drive) // len(parts[0])
        inputs = [*parts, *jnp.split(drive, gates)]

        def along(index: int) -> list[Array]:
            def moved(value: Array) -> list[Array]:
                values = [*inputs[:index], value, *inputs[index + 1 :]]
                state = jax.tree.unflatten(structure, values[: len(parts)])
                return jax.tree.leaves(update(state, jnp.concatenate(values[len(parts) :])))

            return jax.jvp(moved, (inputs[index],), (jnp.ones_like(inputs[index]),))[1]

        rows = list(zip(*map(along, range(len(inputs))), strict=True))
        blocks = jnp.split(weight, gates)
        mixing = (
            sum(slope[:, None] * block for slope, block in zip(row[-gates:], blocks, strict=True))
            for row in rows
        )
        return cls(tuple(map(jnp.asarray, mixing)), tuple(row[:-gates] for row in rows))

    def relaxed(self, rates: list[Array]) -> "UnitJacobian":
        """`diag(rates) (J − I)`, with one vector of rates for each part."""
        return UnitJacobian(
            tuple(rate[:, None] * block for rate, block in zip(rates, self.mixing, strict=True)),
            tuple(
                tuple(rates[p] * (entry - float(p == q)) for q, entry in enumerate(row))
                for p, row in enumerate(self.direct)
            ),
        )

    def matrix(self) -> Array:
        """The Jacobian as one matrix."""
        # Selecting over (unit, part, unit) writes each entry once. Joining blocks side by side
        # would store them first and then copy them.
        parts, units = len(self.mixing), len(self.mixing[0])
        part = jnp.arange(parts)[None, :, None]
        same = jnp.eye(units, dtype=bool)[:, None]

        def band(block: Array, direct: tuple[Array, ...]) -> Array:
            if parts == 1:
                return block + _diag(direct[0])
            entries = sum(jnp.where(part == q, d[:, None, None], 0) for q, d in enumerate(direct))
            rows = jnp.where(part == 0, block[:, None], 0) + jnp.where(same, entries, 0)
            return rows.reshape(units, parts * units)

        return jnp.concatenate(list(map(band, self.mixing, self.direct)))

    def solver(self, scale: Array, zeros: Array | None = None) -> Solver:
        """Return `b ↦ (I − scale·J)⁻¹ b`.

        The second of two parts, such as an LSTM's `c`, has diagonal blocks. Eliminating it leaves
        an H×H matrix, which takes an eighth of the work to factor.
        """
        if len(self.mixing) != 2:
            return ExplicitJacobian(self.matrix()).solver(scale, zeros)
        (hh, hc), (ch, cc) = self.direct
        gain = 1 / (1 - scale * cc)
        feedback = scale * hc * gain
        into_c = scale * (self.mixing[1] + _diag(ch))
        solve_h = factor(
            _diag(1 - scale * hh) - scale * self.mixing[0] - feedback[:, None] * into_c,
            None if zeros is None else zeros[: len(hh)],
        )

        def solve(b: Array) -> Array:
            b_h, b_c = jnp.split(b, 2)
            h = solve_h(b_h + feedback * b_c)
            return jnp.concatenate([h, gain * (b_c + into_c @ h)])

        return solve


def _diag(vector: Array) -> Array:
    return jnp.where(jnp.eye(len(vector), dtype=bool), vector[:, None], 0)
