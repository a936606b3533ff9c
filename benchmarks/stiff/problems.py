"""The problems, their reference solutions and the measure of error."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import expit

import jaxcells as jc


@dataclasses.dataclass(frozen=True)
class Form:
    """An equation as one library takes it: dy/dt = f(t, y, args), from `y0`."""

    f: Callable[[Any, Any, Any], Any]
    y0: Any
    args: Any = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """An initial value problem from t = 0 to `end`.

    Attributes:
        scale: The size below which a component's error counts as absolute. Every solver gets
            `atol = scale * rtol`.
        numpy: The equation on a NumPy vector, for the reference.
        plain: The equation on a JAX vector, for the peers.
        native: The equation as a user of jaxcells would write it.
    """

    name: str
    end: float
    scale: float
    numpy: Form
    plain: Form
    native: Form

    @functools.cached_property
    def reference(self) -> np.ndarray:
        """The final state by SciPy's LSODA, which shares no code with the solvers compared."""
        tight, check = self._by_scipy(1e-13), self._by_scipy(1e-11)
        if not (gap := self._distance(check, tight)) < 1e-9:
            raise RuntimeError(f"{self.name}: the reference has only converged to {gap:.1e}.")
        return tight

    def error(self, final: Any) -> float:
        """The largest error in a final state, in units of `scale + |reference|`."""
        vector = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(final)])
        return self._distance(vector, self.reference)

    def _distance(self, y: np.ndarray, exact: np.ndarray) -> float:
        return float(np.max(np.abs(y - exact) / (self.scale + np.abs(exact))))

    def _by_scipy(self, rtol: float) -> np.ndarray:
        form, span = self.numpy, (0.0, self.end)
        solution = solve_ivp(
            form.f, span, form.y0, "LSODA", args=(form.args,), rtol=rtol, atol=self.scale * rtol
        )
        if not solution.success:
            raise RuntimeError(f"{self.name}: the reference failed: {solution.message}")
        return solution.y[:, -1]


def stiff_lstm(hidden_size: int, seed: int) -> Problem:
    """ds/dt = (LSTM(s, x(t)) − s)/τ, with x = sin(t·[1, 2, 3]) and τ from 1e-4 to 1."""
    tau, frequencies = np.logspace(-4, 0, hidden_size), np.array([1.0, 2.0, 3.0])
    rates = np.tile(1 / tau, 2)
    field = jc.Relaxation(jc.LSTMCell(3, hidden_size), tau=jc.LSTMState(h=tau, c=tau))
    params, state = jc.setup(jax.random.key(seed), field, dtype=jnp.float64)
    cell = params["cell"]
    weights = cell["weight_ih"], cell["weight_hh"], cell["bias_ih"] + cell["bias_hh"]

    def written_in(xp: Any, sigmoid: Callable[[Any], Any]) -> Form:
        def f(t: Any, y: Any, args: Any) -> Any:
            (weight_ih, weight_hh, bias), h, c = args, y[:hidden_size], y[hidden_size:]
            drive = weight_ih @ xp.sin(t * frequencies) + weight_hh @ h + bias
            into, forget, candidate, out = drive.reshape(4, hidden_size)
            c = sigmoid(forget) * c + sigmoid(into) * xp.tanh(candidate)
            return (xp.concatenate([sigmoid(out) * xp.tanh(c), c]) - y) * rates

        return Form(f, xp.zeros(2 * hidden_size), tuple(map(xp.asarray, weights)))

    return Problem(
        name=f"stiff LSTM, H={hidden_size}, seed {seed}",
        end=5.0,
        scale=0.1,
        numpy=written_in(np, expit),
        plain=written_in(jnp, jax.nn.sigmoid),
        native=Form(jc.ode_function(field, lambda t: jnp.sin(t * frequencies)), state, params),
    )


# Each takes the seeds. A random problem gives one instance for each, and a fixed one ignores them.
PROBLEMS: dict[str, Callable[[Sequence[int]], list[Problem]]] = {
    "lstm8": lambda seeds: [stiff_lstm(8, seed) for seed in seeds],
}
