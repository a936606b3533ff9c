"""Rules for an `Interpreter` that write `y.at[i].add(x)` and its kin as a selection.

That is how most effects are written. As a scatter it cannot join a single CPU kernel, and under
`vmap` it is a loop over the batch.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import GatherScatterMode

from jaxcells._jax.jaxprs import Interpreter, Rule

_LONGEST = 256
_COMBINE = {"scatter": lambda _, new: new, "scatter-add": operator.add, "scatter-mul": operator.mul}


def _by_selection(interpreter: Interpreter, eqn: Any, *args: Array) -> Sequence[Array]:
    vector, index, value = map(jnp.asarray, args)
    single = vector.ndim == 1 and index.shape == (1,) and value.ndim == 0
    if not single or len(vector) > _LONGEST or eqn.params["mode"] == GatherScatterMode.CLIP:
        return interpreter.default(eqn, *args)
    chosen = jnp.arange(len(vector), dtype=index.dtype) == index
    changed = _COMBINE[eqn.primitive.name](jnp.where(chosen, vector, 1), value)
    return [jnp.where(chosen, changed, vector)]


SELECTIONS: dict[str, Rule] = dict.fromkeys(_COMBINE, _by_selection)
