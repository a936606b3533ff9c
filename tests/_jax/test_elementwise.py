"""Which functions of a vector are known to treat each entry on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcells._jax.program import Program

WEIGHTS = np.arange(1.0, 5.0, dtype=np.float32)
ELEMENTWISE = {
    "constant": lambda t, y: t * WEIGHTS,
    "arithmetic": lambda t, y: WEIGHTS * y**2 / (t + jnp.cos(y)),
    "custom rules": lambda t, y: jax.nn.softplus(y) + jnp.sqrt(jax.nn.relu(y)),
    "where": lambda t, y: jnp.where(y > 0, y, 1),
    "entries": lambda t, y: jnp.array([y[0], 2 * y[1], t, jnp.sin(y[3])]),
    "unpacked": lambda t, y: jnp.stack([*y]),
    "parts": lambda t, y: jnp.concatenate([jnp.exp(a) for a in jnp.split(y, [1])]),
    "matrix": lambda t, y: (y.reshape(2, 2) * WEIGHTS[:2, None]).ravel(),
}
COUPLED = {
    "reversed": lambda t, y: y * y[::-1],
    "sum": lambda t, y: y * y.sum(),
    "first": lambda t, y: y * y[0],
    "swapped": lambda t, y: jnp.concatenate(jnp.split(y, 2)[::-1]),
    "rolled": lambda t, y: jnp.roll(y, 1),
    "transposed": lambda t, y: y.reshape(2, 2).ravel(order="F"),
    "column": lambda t, y: (y.reshape(2, 2) * y[:2, None]).ravel(),
    "sorted": lambda t, y: jnp.sort(y),
    "softmax": lambda t, y: jax.nn.softmax(y),
    "branch": lambda t, y: jax.lax.cond(y[0] > 0, jnp.sin, jnp.cos, y),
    "loop": lambda t, y: jax.lax.fori_loop(0, 2, lambda _, y: y * y[0], y),
}


@pytest.mark.parametrize("name", [*ELEMENTWISE, *COUPLED])
def test_is_elementwise(name):
    function = (ELEMENTWISE | COUPLED)[name]
    program = Program(lambda _, t, y: function(t, y), [], (np.float32(0), WEIGHTS), [])
    assert program.is_elementwise == (name in ELEMENTWISE)
