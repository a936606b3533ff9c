"""Which equations of a jaxpr jump, which are a path's, and whose a custom derivative is."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxcells._jax.jaxprs import CUSTOM_RULES, bodies, name_of, opened, type_of

LOOKUP = "jaxcells_knots"

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "lt_to", "le_to"})
_JUMPS = COMPARISONS | {"sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}


def is_lookup(eqn: JaxprEqn) -> bool:
    """Whether an equation is a path's search for its interval, of a position and the knots."""
    return eqn.primitive.name == "jit" and eqn.params["name"] == LOOKUP


def is_jump(eqn: JaxprEqn) -> bool:
    """Whether an equation makes a step function of real numbers."""
    name = eqn.primitive.name
    truncates = name == "convert_element_type" and jnp.issubdtype(
        eqn.params["new_dtype"], jnp.integer
    )
    return (name in _JUMPS or truncates) and jnp.issubdtype(
        type_of(eqn.invars[0]).dtype, jnp.floating
    )


def jumps_within(eqn: JaxprEqn) -> bool:
    """Whether there is such an equation inside this one, outside custom derivatives."""
    inner = (each for body in bodies(eqn) for each in opened(body).eqns)
    return name_of(eqn) not in CUSTOM_RULES and any(is_jump(e) or jumps_within(e) for e in inner)


def is_jaxs_own(eqn: JaxprEqn) -> bool:
    """Whether JAX itself defines a function with a custom derivative, as it does `relu`."""
    file = opened(bodies(eqn)[0]).debug_info.func_filename
    return file is not None and Path(file).is_relative_to(Path(jax.__file__).parent)
