"""The back end for CPUs: the compiler's flags, and the arrays as `native/cpu_*.cc` take them.

In the weights and the biases, each gate is padded to whole cache lines. An absent array is an
empty one. Scratch memory that grows with the batch is further results, so XLA counts it.
"""

import dataclasses
import os
import platform
import shlex
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.cells.equations import UnitEquations, UnitFunction
from jaxcells.core.types import PyTree
from jaxcells.fused import build
from jaxcells.fused.backend import Options, Outputs, Record, Samples, Target, Weights
from jaxcells.fused.cpu_source import cpu_header

_LINE = 16  # floats in a cache line, as in cpu_memory.h
# Samples times steps, between two additions to the weights' gradients. With more, their rows leave
# the cache; with fewer, the gradients are loaded and stored too often.
_ROWS_OF_ROUND = 256
_FLAGS = """-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-exceptions
    -fvisibility=hidden -fPIC -shared -pthread"""
_ABSENT = (0,)


def compiler() -> tuple[tuple[str, ...], str]:
    """Its command, and its macros, which tell its version and the processor. It may raise."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    command = shlex.split(os.environ.get("CXX", "c++")) or ["c++"]
    command.append("-march=native" if is_x86 else "-mcpu=native")
    macros = build.output_of((*command, "-dM", "-E", "-x", "c++", "-"))
    return (*command, *_FLAGS.split()), "\n".join(sorted(macros.splitlines()))


def recipe(equations: UnitEquations, size: int) -> build.Recipe:
    """The library of `forward` and `backward`. It serves every size that has these equations."""
    functions = {"update": equations.update, "pullback": equations.pullback}
    return _recipe(equations, ("cpu_backward.cc", "cpu_forward.cc"), functions)


def tangents_recipe(equations: UnitEquations, pushforward: UnitFunction) -> build.Recipe:
    """The library of `tangents`."""
    return _recipe(equations, ("cpu_tangents.cc",), {"pushforward": pushforward})


def forward(
    target: Target, equations: UnitEquations, options: Options, w: Weights, s: Samples
) -> tuple[Outputs, Record]:
    """Run the sequences."""
    (batch, steps, _), (_, parts, size) = s.xs.shape, s.state.shape
    ys, last, *record = _call(
        target("forward"),
        options,
        s,
        [*_shared(equations, w, s, products=(True, True)), s.state, s.initial],
        [
            (batch, steps, size) if options.wants_ys else _ABSENT,
            s.state.shape,
            (batch, steps, parts, size) if options.keeps_states else _ABSENT,
            (batch, steps, len(w.bias), size) if options.keeps_drives else _ABSENT,
        ],
    )
    return Outputs(ys, last), Record(*record)


def backward(
    target: Target,
    equations: UnitEquations,
    options: Options,
    w: Weights,
    s: Samples,
    record: Record,
    cotangents: Outputs,
) -> tuple[Weights | None, Samples]:
    """The gradients."""
    (batch, steps, inputs), (gates, size, _) = s.xs.shape, w.weight_hh.shape
    (of_x, of_h), recomputes = _matrices(equations, w), record.drives is None
    back = _panels(of_x) if options.wants_xs else None, _panels(of_h)
    # The scratch of two rounds should be small beside the record, unless both are small.
    share = steps // (16 if recomputes else 8)
    length = min(steps, max(1, 16 // batch, min(_ROWS_OF_ROUND // batch, share)))
    rounds, drives = (2, batch, length), len(w.bias)

    def for_weights(*shape: int) -> tuple[int, ...]:
        return shape if options.wants_weights else _ABSENT

    d_ih, d_hh, d_bias, d_units, d_xs, d_state, d_initial, *_ = _call(
        target("backward"),
        options,
        s,
        [*_shared(equations, w, s, (recomputes, recomputes)), *record, *back, *cotangents],
        [
            for_weights(gates, size, _whole(inputs)),
            for_weights(gates, size, _whole(size)),
            for_weights(drives, size),
            (batch, equations.trained_rows, size),
            s.xs.shape if options.wants_xs else _ABSENT,
            s.state.shape,
            _ABSENT if s.initial is None else s.state.shape,
            for_weights(*rounds, _whole(inputs)),
            for_weights(*rounds, _whole(size)),
            (*rounds, drives * _whole(size) | _LINE),  # an odd number of lines, as in cpu_memory.h
        ],
    )
    of_samples = Samples(d_xs, d_state, d_initial)
    if not options.wants_weights:
        return None, of_samples
    of_units = jnp.zeros_like(w.units)
    if d_units is not None:
        of_units = of_units.at[: equations.trained_rows].set(d_units.sum(0))
    d_bias = _picked(d_bias, np.argsort(_order(equations)).tolist())
    return Weights(d_ih[..., :inputs], d_hh[..., :size], d_bias, of_units), of_samples


def tangents(
    target: Target,
    equations: UnitEquations,
    options: Options,
    w: Weights,
    s: Samples,
    record: Record,
    t_w: Weights,
    t_s: Samples,
) -> Outputs:
    """The outputs' tangents in K directions, an axis that leads in `t_w` and is second elsewhere.

    A tangent of None is zero. That of the state is given, and that of `initial` if there is one.
    """
    (batch, steps, _), (_, directions, _, size) = s.xs.shape, t_s.state.shape
    products = record.drives is None or t_s.xs is not None, True
    of_weights = jax.vmap(lambda t: _packed(equations, t), axis_size=directions)(t_w)
    t_ys, t_last = _call(
        target("tangents"),
        options,
        s,
        [*_shared(equations, w, s, products), *record, *of_weights, *t_s[:3]],
        [(batch, directions, steps, size) if options.wants_ys else _ABSENT, t_s.state.shape],
    )
    return Outputs(t_ys, t_last)


def _recipe(
    equations: UnitEquations, sources: tuple[str, ...], functions: dict[str, UnitFunction]
) -> build.Recipe:
    order = _order(equations)

    def in_order(rows: dict[str, list[int]]) -> dict[str, list[int]]:
        return rows | {name: [rows[name][d] for d in order] for name in rows if "drive" in name}

    header = cpu_header(
        dataclasses.replace(equations, drives=tuple(equations.drives[d] for d in order)),
        **{
            name: function._replace(
                inputs=in_order(function.inputs), outputs=in_order(function.outputs)
            )
            for name, function in functions.items()
        },
    )
    command, machine = compiler()
    return build.Recipe("cpu", command, (*sources, "cpu_product.cc"), header, machine)


def _call(
    name: str,
    options: Options,
    s: Samples,
    args: Sequence[Array | None],
    shapes: Sequence[tuple[int, ...]],
) -> list[PyTree]:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    given = (jnp.zeros(_ABSENT, jnp.float32) if arg is None else arg for arg in args)
    found = jax.ffi.ffi_call(name, results)(
        *given, reverse=bool(options.reverse), size=np.int64(s.state.shape[-1])
    )
    return [array if array.size else None for array in found]


def _shared(
    equations: UnitEquations, w: Weights, s: Samples, products: tuple[bool, bool]
) -> list[Array | None]:
    """The arguments that every pass begins with. It may need the product of x, and that of h."""
    of_x, of_h, *rest = _packed(equations, w)
    weights = of_x if products[0] else None, of_h if products[1] else None
    return [*weights, *rest, s.xs, s.keep, s.reset, s.gain, s.noise]


def _packed(equations: UnitEquations, w: Weights) -> list[Array | None]:
    weights = [None if m is None else _panels(m.T) for m in _matrices(equations, w)]
    return [*weights, _padded(_picked(w.bias, _order(equations))), w.units]


def _order(equations: UnitEquations) -> list[int]:
    """The drives that read x alone, both, and h alone. So each product fills adjacent drives."""
    drives = equations.drives
    return sorted(range(len(drives)), key=lambda d: drives[d].from_h - drives[d].from_x)


def _matrices(equations: UnitEquations, w: Weights) -> list[PyTree]:
    """Both weights, with a row for each padded unit of each drive that reads them."""
    drives = [equations.drives[d] for d in _order(equations)]
    gates = [d.gate for d in drives if d.from_x], [d.gate for d in drives if d.from_h]
    return [
        None if weight is None else jax.lax.collapse(_padded(_picked(weight, order), 1), 0, 2)
        for weight, order in zip((w.weight_ih, w.weight_hh), gates, strict=True)
    ]


def _panels(matrix: Array) -> Array:
    return _padded(matrix).reshape(len(matrix), -1, _LINE).swapaxes(0, 1)


def _picked(array: Array, order: list[int]) -> Array:
    return array if order == sorted(order) else jnp.stack([array[i] for i in order])


def _padded(array: Array, axis: int = -1) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % _LINE
    return jnp.pad(array, widths) if widths[axis][1] else array


def _whole(count: int) -> int:
    return count + -count % _LINE
