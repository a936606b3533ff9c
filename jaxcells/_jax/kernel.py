"""Compiling a loop over small arrays into a single CPU kernel.

XLA's CPU runtime launches each operation of a loop on its own, which for a small system costs
about three times the arithmetic. Newer JAX finds such loops by itself. jax 0.10.2, the last for
Python 3.11, must be told, and then fails on whatever it would have handed to a library. So only
loops made of the plain operations below are marked, on that one release, with known flags.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxcells._jax.jaxprs import opened

_PLAIN = frozenset(
    """abs add add_any and argmax atan2 broadcast_in_dim cbrt ceil clamp closed_call complex
    concatenate cond conj convert_element_type copy cos custom_jvp_call custom_linear_solve
    custom_vmap_call div dot_general dynamic_slice dynamic_update_slice eq erf exp exp2 expm1 floor
    gather ge gt imag integer_pow iota is_finite jit le le_to log log1p logistic lt lt_to max min
    mul ne neg not or pad platform_index pow real reduce_and reduce_max reduce_min reduce_or
    reduce_sum rem remat2 reshape rev round rsqrt scan select_n shift_right_logical sign sin slice
    split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack
    while bitcast_convert_type shift_left empty2 jaxcells_times
    jaxcells_sparse""".split()  # noqa: SIM905
)
# XLA calls a library for a sum of this many terms, and for a product of matrices with such a side.
_LIBRARY_TERMS = 4096
_LIBRARY_SIDE = 8
_LARGEST_MATRIX = 2**15  # Past this, launching is no longer what takes the time.
# These shorten compiling, and leave the limits as they are.
_KNOWN_FLAGS = {"--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"}


def lower(context: Any, function: Callable[..., Any], jaxpr: Any, *args: Any) -> Any:
    """Lower `function`, whose trace is `jaxpr`: as one kernel if that is safe."""
    if not (on_one_cpu(context) and can_mark() and fits(jaxpr)):
        return mlir.lower_fun(function, multiple_results=True)(context, *args)

    # XLA aborts on a kernel with an unused argument. So each feeds a result that is then dropped,
    # and a barrier keeps constants from being moved inside.
    @jax.jit
    def kernel(given: dict[int, Any]) -> Any:
        avals = enumerate(context.avals_in)
        args = (given[i] if aval.size else np.zeros(aval.shape, aval.dtype) for i, aval in avals)
        return [*function(*args), *(arg.ravel()[0] != 0 for arg in given.values())]

    def call(*args: Any) -> Any:
        given = {i: arg for i, arg in enumerate(args) if arg.size}
        return kernel(jax.lax.optimization_barrier(given))[: len(context.avals_out)]

    results = mlir.lower_fun(call, multiple_results=True)(context, *args)
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
    for operation in {result.owner for result in results}:
        if getattr(operation, "name", None) == "func.call":
            operation.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
                {name: ir.StringAttr.get(value) for name, value in marks.items()}
            )
    return results


def on_one_cpu(context: Any) -> bool:
    """Whether the program being lowered is for a single CPU device."""
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", None)
    return tuple(module.platforms) == ("cpu",) and devices == 1


def fits(jaxpr: Any) -> bool:
    """Whether a kernel can hold all that `jaxpr` does."""
    types = [var.aval for var in opened(jaxpr).invars]
    symbolic = any(jax.export.is_symbolic_dim(size) for aval in types for size in aval.shape)
    plain = all(isinstance(aval.dtype, np.dtype) for aval in types)
    return plain and not symbolic and _is_plain(opened(jaxpr))


def can_mark() -> bool:
    """Whether this is the XLA whose limits are known."""
    flags = set(os.environ.get("XLA_FLAGS", "").split()) - _KNOWN_FLAGS
    return jax.lib.__version__ == "0.10.2" and not any("xla_cpu" in flag for flag in flags)


def _is_plain(jaxpr: Any) -> bool:
    for eqn in jaxpr.eqns:
        inner = list(jaxprs_in_params(eqn.params))
        if platforms := eqn.params.get("branches_platforms"):
            inner = [next(j for j, p in zip(inner, platforms, strict=True) if not p or "cpu" in p)]
        if eqn.primitive.name not in _PLAIN or _is_large(eqn) or not all(map(_is_plain, inner)):
            return False
    return True


def _is_large(eqn: Any) -> bool:
    if eqn.primitive.name.startswith("reduce"):
        return bool(eqn.invars[0].aval.size >= _LIBRARY_TERMS)
    if eqn.primitive.name != "dot_general":
        return False
    left, right = (var.aval for var in eqn.invars)
    inner, batch = (
        max(math.prod(left.shape[axis] for axis in axes[0]), 1)
        for axes in eqn.params["dimension_numbers"]
    )
    rows, columns = (operand.size // (inner * batch) for operand in (left, right))
    wide = min(rows, inner, columns) > 1 and max(rows, inner, columns) >= _LIBRARY_SIDE
    # Only a lone product of a matrix and a vector is sure not to be rewritten as a sum.
    limit = (
        _LARGEST_MATRIX
        if batch == 1 and inner < _LIBRARY_TERMS and rows * columns > 1
        else _LIBRARY_TERMS
    )
    return bool(wide or left.size * columns >= limit)
