"""Hairer and Wanner's Brusselator with diffusion. The state is all of u, then all of v."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from scipy import sparse

DIRICHLET = (1.0, 3.0)
PADDING = {"Dirichlet": "constant", "periodic": "wrap", "no-flux": "edge"}


@dataclasses.dataclass(frozen=True)
class Grid:
    """Points in the unit interval, square or cube, with one of the boundaries in `PADDING`."""

    shape: tuple[int, ...]
    boundary: str

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def intervals(self) -> int:
        """The reciprocal of the spacing."""
        return self.shape[0] + (self.boundary == "Dirichlet")

    def coordinates(self) -> list[np.ndarray]:
        """Where the points are, along each axis."""
        first = {"Dirichlet": 1.0, "periodic": 0.0, "no-flux": 0.5}[self.boundary]
        return list((np.indices(self.shape) + first) / self.intervals)

    def rhs(self, xp: Any, t: Any, y: Any, args: Any) -> Any:
        """The right-hand side in NumPy or JAX, by padding and slicing."""
        species = y.reshape(2, *self.shape)
        stencils = (self._stencil(xp, *each) for each in zip(species, DIRICHLET, strict=True))
        return xp.stack(self._rates(*stencils, *args)).ravel()

    def gathered(self, concatenate: Any, t: Any, y: Any, args: Any) -> Any:
        """The right-hand side for a library that has only vectors, by indexing."""
        extended = concatenate([y, *DIRICHLET])
        stencils = ([extended[index.tolist()] for index in each] for each in self._indices)
        return concatenate(self._rates(*stencils, *args))

    @functools.cached_property
    def sparsity(self) -> sparse.csc_array:
        """The Jacobian's pattern."""
        (u, v), size = self._indices, 2 * math.prod(self.shape)
        columns = np.hstack([[*u, v[0]], [*v, u[0]]])
        rows, inside = np.indices(columns.shape)[1], columns < size
        return sparse.csc_array((inside[inside], (rows[inside], columns[inside])), (size, size))

    @functools.cached_property
    def narrow(self) -> np.ndarray:
        """The states in an order with a narrow band: interleaved, and folded if periodic."""
        states = np.moveaxis(np.arange(2 * math.prod(self.shape)).reshape(2, *self.shape), 0, -1)
        if self.boundary == "periodic":
            rows = np.arange(self.shape[0])
            states = states[np.argsort(np.minimum(rows, rows[::-1]), stable=True)]
        return states.ravel()

    @functools.cached_property
    def bandwidth(self) -> int:
        """The diagonals on each side of the main one, in the `narrow` order."""
        rows, columns = np.argsort(self.narrow)[np.array(self.sparsity.nonzero())]
        return int(np.max(np.abs(rows - columns)))

    def _rates(self, us: list[Any], vs: list[Any], constants: Any) -> list[Any]:
        a, b, alpha = (constants[index] for index in range(3))
        u, v, diffusion = us[0], vs[0], alpha * self.intervals**2
        du, dv = (diffusion * (sum(w[2:], w[1]) - (len(w) - 1) * w[0]) for w in (us, vs))
        reaction = u * u * v
        return [a + reaction - (b + 1) * u + du, b * u - reaction + dv]

    def _stencil(self, xp: Any, field: Any, outside: Any) -> list[Any]:
        """The field, then its values at each neighbour."""
        options = {"constant_values": outside} if self.boundary == "Dirichlet" else {}
        padded = xp.pad(field, 1, PADDING[self.boundary], **options)
        axes, inner = range(field.ndim), slice(1, -1)
        return [field] + [
            padded[tuple(side if other == axis else inner for other in axes)]
            for axis in axes
            for side in (slice(None, -2), slice(2, None))
        ]

    @functools.cached_property
    def _indices(self) -> list[list[np.ndarray]]:
        """Each species' stencil, as indices into the state followed by `DIRICHLET`."""
        states = np.arange(2 * math.prod(self.shape)).reshape(2, *self.shape)
        return [
            [index.ravel() for index in self._stencil(np, field, states.size + number)]
            for number, field in enumerate(states)
        ]
