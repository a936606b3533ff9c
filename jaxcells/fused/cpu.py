"""The back end for CPUs: the compiler's flags, and the arrays as `native/cpu.cc` takes them.

Rows of units are padded to whole vectors, except in the arrays that have a row for each step. An
absent array is an empty one. Scratch memory is further results, so XLA allocates and counts it.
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

from jaxcells.cells.equations import UnitEquations
from jaxcells.fused import build
from jaxcells.fused.backend import Options, Outputs, Record, Samples, Target, Weights
from jaxcells.fused.source import cell_header

_LINE = 16  # floats in a cache line, and in the widest vector
_PANEL = 64  # as in cpu_product.h
_ROWS_OF_ROUND = 1024  # samples times steps, between two additions to the weights' gradients
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-exceptions -fvisibility=hidden -fPIC -shared"
_ABSENT = (0,)


def recipe(equations: UnitEquations, size: int) -> build.Recipe:
    """One library serves every size."""
    native = (
        "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    )
    compiler = *(shlex.split(os.environ.get("CXX", "c++")) or ["c++"]), native
    macros = build.output_of((*compiler, "-dM", "-E", "-x", "c++", "-"))
    header = cell_header(_in_order(equations))
    machine = "\n".join(sorted(macros.splitlines()))
    return build.Recipe("cpu", (*compiler, *_FLAGS.split(), "-pthread"), "cpu.cc", header, machine)


def forward(
    target: Target, equations: UnitEquations, options: Options, w: Weights, s: Samples
) -> tuple[Outputs, Record]:
    """Run the sequences."""
    (batch, steps, _), (_, parts, size), drives = s.xs.shape, s.state.shape, len(w.bias)
    state = _padded(s.state)
    ys, last, *record, _ = _call(
        target("forward"),
        options,
        size,
        [*_shared(equations, w, s), state, None if s.initial is None else _padded(s.initial)],
        [
            (batch, steps, size),
            state.shape,
            (batch, steps, parts, size) if options.keeps_states else _ABSENT,
            (batch, steps, drives, size) if options.keeps_drives else _ABSENT,
            (batch, _stride(drives * state.shape[-1])),
        ],
    )
    return Outputs(ys, last[..., :size]), Record(*map(_if_present, record))


def backward(
    target: Target,
    equations: UnitEquations,
    options: Options,
    w: Weights,
    s: Samples,
    record: Record,
    cotangents: Outputs,
) -> tuple[Weights, Samples]:
    """The gradients."""
    (batch, steps, inputs), (gates, size, _) = s.xs.shape, w.weight_hh.shape
    of_x, of_h = _matrices(equations, w)
    d_last, trained = _padded(cotangents.last), len(equations.gradients["d_unit"])
    padded, panels = d_last.shape[-1], -(-len(of_h) // _PANEL)
    # The scratch of a round should be small beside the record, unless both are small.
    rows = batch, min(steps, max(1, 32 // batch, min(_ROWS_OF_ROUND // batch, steps // 8)))
    back = _panels(of_x) if options.wants_xs else None, _panels(of_h)
    d_of_x, d_of_h, d_units, d_xs, d_state, d_initial, *_ = _call(
        target("backward"),
        options,
        size,
        [*_shared(equations, w, s, options.keeps_drives), *back, *record, cotangents.ys, d_last],
        [
            (panels, inputs + 1, _PANEL),
            (panels, size + 1, _PANEL),
            (batch, trained, padded),
            s.xs.shape if options.wants_xs else _ABSENT,
            d_last.shape,
            _ABSENT if s.initial is None else d_last.shape,
            (*rows, _stride(inputs + 1)),
            (*rows, _stride(size + 1)),
            (*rows, _stride(len(w.bias) * padded)),
            (*rows, _whole(inputs) if options.wants_xs else 0),
        ],
    )

    def by_gate(panels: Array, order: list[int]) -> Array:
        matrix = panels.swapaxes(1, 2).reshape(-1, panels.shape[1])[: len(of_h)]
        return _picked(matrix.reshape(gates, padded, -1)[:, :size], np.argsort(order).tolist())

    d_ih, d_hh = map(by_gate, (d_of_x, d_of_h), _gates(equations))
    d_bias = [(d_ih if drive.from_x else d_hh)[drive.gate, :, -1] for drive in equations.drives]
    d_units = jnp.pad(d_units.sum(0)[:, :size], ((0, len(w.units) - trained), (0, 0)))
    of_initial = None if s.initial is None else d_initial[..., :size]
    return (
        Weights(d_ih[..., :-1], d_hh[..., :-1], jnp.stack(d_bias), d_units),
        Samples(_if_present(d_xs), d_state[..., :size], of_initial, None, None),
    )


def _call(
    name: str,
    options: Options,
    size: int,
    args: Sequence[Array | None],
    shapes: Sequence[tuple[int, ...]],
) -> Sequence[Array]:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    given = (jnp.zeros(_ABSENT, jnp.float32) if arg is None else arg for arg in args)
    return jax.ffi.ffi_call(name, results)(
        *given, reverse=bool(options.reverse), size=np.int64(size)
    )


def _shared(
    equations: UnitEquations, w: Weights, s: Samples, has_drives: bool = False
) -> list[Array | None]:
    """The arguments that both passes begin with."""
    weights = [None if has_drives else _panels(matrix.T) for matrix in _matrices(equations, w)]
    bias = _picked(w.bias, _order(equations))
    return [*weights, _padded(bias), _padded(w.units), s.xs, s.keep, s.reset]


def _order(equations: UnitEquations) -> list[int]:
    """The drives that read x alone, both, and h alone. So each product fills adjacent drives."""
    drives = equations.drives
    return sorted(range(len(drives)), key=lambda d: drives[d].from_h - drives[d].from_x)


def _in_order(equations: UnitEquations) -> UnitEquations:
    order, inputs, gradients = _order(equations), equations.inputs, equations.gradients
    return dataclasses.replace(
        equations,
        drives=tuple(equations.drives[d] for d in order),
        inputs=inputs | {"drive": [inputs["drive"][d] for d in order]},
        gradients=gradients | {"d_drive": [gradients["d_drive"][d] for d in order]},
    )


def _gates(equations: UnitEquations) -> tuple[list[int], list[int]]:
    """The gates of the drives that read x, and of those that read h."""
    drives = _in_order(equations).drives
    return [d.gate for d in drives if d.from_x], [d.gate for d in drives if d.from_h]


def _matrices(equations: UnitEquations, w: Weights) -> list[Array]:
    """Both weights, with a row for each padded unit of each drive."""
    return [
        jax.lax.collapse(_padded(_picked(weight, order), axis=1), 0, 2)
        for weight, order in zip((w.weight_ih, w.weight_hh), _gates(equations), strict=True)
    ]


def _panels(matrix: Array) -> Array:
    return _padded(matrix, multiple=_PANEL).reshape(len(matrix), -1, _PANEL).swapaxes(0, 1)


def _picked(array: Array, order: list[int]) -> Array:
    return array if order == sorted(order) else jnp.stack([array[i] for i in order])


def _padded(array: Array, axis: int = -1, multiple: int = _LINE) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths)


def _whole(count: int) -> int:
    return count + -count % _LINE


def _stride(count: int) -> int:
    """An odd number of cache lines, so that rows do not compete for the same sets of a cache."""
    return _whole(count) | _LINE


def _if_present(array: Array) -> Array | None:
    return array if array.size else None
