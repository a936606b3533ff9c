"""The problems."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxcells as jc
from benchmarks.stiff.brusselator import Grid
from benchmarks.testset import PUBLISHED, pollu_inline

Rhs = Callable[[Any, Any, Any], Any]
WIDE = np.longdouble if np.finfo(np.longdouble).eps < 1e-18 else Fraction


class Form(NamedTuple):
    """An equation as one library takes it: dy/dt = f(t, y, args), from `y0`."""

    f: Rhs
    y0: Any
    args: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """An initial value problem from t = 0 to `end`, with `saves` evenly spaced results.

    Attributes:
        scale: The size below which a component's error counts as absolute. Every solver gets
            `atol = scale * rtol`.
        f: The right-hand side on a JAX vector.
        numpy: The same on a NumPy vector, for the reference.
        native: Given `y0` and `args`, the equation as a user of jaxcells would write it, if that
            is not `f`.
        symbolic: `f` for CasADi, with a function that joins vectors as its first argument. CVODES
            is a peer where there is one.
        scalar: `f` from lists of scalars to a list. diffsol is a peer where there is one.
        grid: That of a discretised PDE, which gives the Jacobian's structure.
    """

    name: str
    end: float
    scale: float
    y0: np.ndarray
    args: tuple[np.ndarray, ...]
    f: Rhs
    numpy: Rhs
    native: Callable[[Any, Any], Form] | None = None
    symbolic: Callable[[Any, Any, Any, Any], Any] | None = None
    scalar: Rhs | None = None
    grid: Grid | None = None
    saves: int = 1
    max_steps: int = 4096
    stiff: bool = True

    @property
    def times(self) -> np.ndarray:
        """The times of the saves. A result is the states at these, end to end."""
        return np.linspace(0, self.end, self.saves + 1)[1:]

    @property
    def vary_y0(self) -> bool:
        """Whether a gradient is in `y0` as well as `args`."""
        return self.grid is None


def published(name: str, max_steps: int = 4096, number: type = float) -> Problem:
    """A problem of the Test Set, with its constants as `args`. The reference uses `number`s."""
    source = PUBLISHED[name]

    def numpy(t: float, y: np.ndarray, args: Any) -> np.ndarray:
        values = ([number(x) for x in vector.tolist()] for vector in (y, *args))
        return np.array(source.rhs(t, *values), float)

    def symbolic(concatenate: Any, t: Any, y: Any, args: Any) -> Any:
        scalars = ([vector[i] for i in range(vector.numel())] for vector in (y, *args))
        return concatenate(source.rhs(t, *scalars))

    return Problem(
        name=name,
        end=float(source.end),
        scale=float(source.scale),
        y0=np.array(source.y0),
        args=(np.array(source.constants, float),),
        f=lambda t, y, args: jnp.stack(source.rhs(t, y, *args)),
        numpy=numpy,
        symbolic=symbolic,
        scalar=source.rhs,
        max_steps=max_steps,
    )


def with_saves(problem: Problem, saves: int) -> Problem:
    """The same problem with many saves, at all of which the error counts."""
    return dataclasses.replace(problem, name=f"{problem.name}, {saves} saves", saves=saves)


def inline_pollu() -> Problem:
    """POLLU with its shared terms repeated wherever they are used, for compile times."""

    def f(t: Any, y: Any, args: Any) -> Any:
        return jnp.stack(pollu_inline(t, y, *args))

    return dataclasses.replace(published("POLLU"), name="POLLU, terms inline", f=f)


def brusselator_1d(states: int) -> Problem:
    """Hairer and Wanner's BRUSS, with A, B and α as `args`."""
    grid = Grid((states // 2,), "Dirichlet")
    (x,) = grid.coordinates()
    start = 1 + np.sin(2 * np.pi * x), np.full_like(x, 3)
    return _brusselator(f"BRUSS, {states} states", grid, start, (1, 3, 1 / 50), 10.0)


def brusselator_2d(boundary: str, side: int = 32) -> Problem:
    """Their BRUSS-2D, without its discontinuous source."""
    grid = Grid((side, side), boundary)
    x, y = grid.coordinates()
    start = 22 * y * (1 - y) ** 1.5, 27 * x * (1 - x) ** 1.5
    return _brusselator(f"BRUSS-2D, {boundary}", grid, start, (1, 3.4, 0.1), 11.5)


def brusselator_3d(states: int) -> Problem:
    """BRUSS-2D on a periodic cube of about so many states, with a start that varies along z too."""
    grid = Grid((round((states / 2) ** (1 / 3)),) * 3, "periodic")
    x, y, z = grid.coordinates()
    wave = 1 + np.sin(2 * np.pi * z) / 2
    start = 22 * y * (1 - y) ** 1.5 * wave, 27 * x * (1 - x) ** 1.5 * wave
    return _brusselator(f"BRUSS-3D, {2 * x.size} states", grid, start, (1, 3.4, 0.1), 11.5)


def _brusselator(name: str, grid: Grid, start: Any, constants: Any, end: float) -> Problem:
    return Problem(
        name=name,
        end=end,
        scale=1.0,
        y0=np.ravel(start),
        args=(np.array(constants, float),),
        f=functools.partial(grid.rhs, jnp),
        numpy=functools.partial(grid.rhs, np),
        symbolic=grid.gathered,
        grid=grid,
    )


def stiff_lstm(hidden_size: int, seed: int) -> Problem:
    """ds/dt = (LSTM(s, x(t)) − s)/τ, with x = sin(t·[1, 2, 3]) and τ from 1e-4 to 1."""
    tau, frequencies = np.logspace(-4, 0, hidden_size), np.array([1.0, 2.0, 3.0])
    rates = np.tile(1 / tau, 2)
    field = jc.Relaxation(jc.LSTMCell(3, hidden_size), tau=jc.LSTMState(h=tau, c=tau))
    params, _ = jc.setup(jax.random.key(seed), field, dtype=jnp.float64)
    cell = params["cell"]
    weights = cell["weight_ih"], cell["weight_hh"], cell["bias_ih"] + cell["bias_hh"]

    def written_in(xp: Any, sigmoid: Callable[[Any], Any]) -> Rhs:
        def f(t: Any, y: Any, args: Any) -> Any:
            (weight_ih, weight_hh, bias), h, c = args, y[:hidden_size], y[hidden_size:]
            drive = weight_ih @ xp.sin(t * frequencies) + weight_hh @ h + bias
            into, forget, candidate, out = drive.reshape(4, hidden_size)
            c = sigmoid(forget) * c + sigmoid(into) * xp.tanh(candidate)
            return (xp.concatenate([sigmoid(out) * xp.tanh(c), c]) - y) * rates

        return f

    def native(y0: Any, args: Any) -> Form:
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        given = dict(zip(names, (*args, jnp.zeros_like(args[-1])), strict=True))
        f = jc.ode_function(field, lambda t: jnp.sin(t * frequencies))
        return Form(f, jc.LSTMState(*jnp.split(y0, 2)), {**params, "cell": given})

    return Problem(
        name=f"stiff LSTM, H={hidden_size}, seed {seed}",
        end=5.0,
        scale=0.1,
        y0=np.zeros(2 * hidden_size),
        args=tuple(map(np.asarray, weights)),
        f=written_in(jnp, jax.nn.sigmoid),
        numpy=written_in(np, expit),
        native=native,
    )


def mlp(seed: int, size: int = 16, width: int = 64) -> Problem:
    """A field that is not stiff: dy/dt = MLP(y), with two hidden layers of tanh."""
    rng = np.random.default_rng(seed)
    shapes = (width, size), (width, width), (size, width)
    weights = [1.5 * rng.normal(size=shape) / shape[1] ** 0.5 for shape in shapes]
    biases = [0.1 * rng.normal(size=shape[0]) for shape in shapes]

    def written_in(xp: Any) -> Rhs:
        def f(t: Any, y: Any, args: Any) -> Any:
            w1, w2, w3, b1, b2, b3 = args
            return w3 @ xp.tanh(w2 @ xp.tanh(w1 @ y + b1) + b2) + b3

        return f

    return Problem(
        name=f"MLP, seed {seed}",
        end=10.0,
        scale=1.0,
        y0=rng.normal(size=size),
        args=(*weights, *biases),
        f=written_in(jnp),
        numpy=written_in(np),
        stiff=False,
    )


# Each takes the seeds. A random problem gives one instance for each, and a fixed one ignores them.
PROBLEMS: dict[str, Callable[[Sequence[int]], list[Problem]]] = {
    # ROBER's terms cancel so closely that their rounding stalls LSODA at a tight tolerance.
    "rober": lambda seeds: [published("ROBER", number=WIDE)],
    "hires": lambda seeds: [published("HIRES")],
    "vdpol": lambda seeds: [published("VDPOL", max_steps=16384)],
    "pollu": lambda seeds: [published("POLLU")],
    "lstm8": lambda seeds: [stiff_lstm(8, seed) for seed in seeds],
    "lstm64": lambda seeds: [stiff_lstm(64, seed) for seed in seeds],
    "saves": lambda seeds: [with_saves(published("HIRES"), 1000)],
    "mlp": lambda seeds: [mlp(seed) for seed in seeds],
}
DEFAULT = tuple(PROBLEMS)
PROBLEMS |= {
    "inline": lambda seeds: [inline_pollu()],
    "bruss200": lambda seeds: [brusselator_1d(200)],
    "bruss1000": lambda seeds: [brusselator_1d(1_000)],
    "bruss10000": lambda seeds: [brusselator_1d(10_000)],
    "periodic": lambda seeds: [brusselator_2d("periodic")],
    "noflux": lambda seeds: [brusselator_2d("no-flux")],
}
