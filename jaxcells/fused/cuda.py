"""The back end for CUDA. A kernel has the loop over time, and XLA the products outside it."""

import functools
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.equations import UnitEquations
from jaxcells.fused.backend import Options, Outputs, Record, Samples, Target, Weights
from jaxcells.fused.build import Recipe, output_of
from jaxcells.fused.cuda_layout import layout_for, padded
from jaxcells.fused.source import cell_header

# Contraction could make x - x differ from 0 where x is a product. The loops call fmaf themselves.
FLAGS = "-std=c++17", "-O3", "--fmad=false", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"
DROPPED, RESET = 1, 2  # the bits of a step's flags
_ONLY_ON_CPU = "fused=True: got {} in a program for cuda; expected a CPU for that. Use the default."

# The kernels compute in float32, so the products around them do not round to TF32 either.
_einsum = functools.partial(jnp.einsum, precision="highest")


def recipe(equations: UnitEquations, size: int) -> Recipe:
    """How `nvcc` builds the library for the local GPUs."""
    if equations.has_sums or equations.update.inputs["noise"]:
        raise ValueError(_ONLY_ON_CPU.format("sums over the units or zoneout"))
    cards = _cards()
    architectures = sorted(set(cards.values()))
    layout = layout_for(equations, size, architectures)
    if not (nvcc := find_nvcc()):
        raise ValueError(
            "fused=True: got a program for cuda; expected nvcc on PATH, to compile its kernel. "
            "Install jax[cuda13] or the CUDA toolkit, or use fused=False, which needs no compiler."
        )
    targets = (f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures)
    return Recipe(
        "CUDA",
        (nvcc, *FLAGS, *targets, *layout.flags()),
        ("cuda.cu",),
        cell_header(equations),
        f"{output_of((nvcc, '--version'))}{sorted(cards.items())}",
    )


def find_nvcc() -> str | None:
    """The one on PATH, or else the one that `jax[cuda13]` installs."""
    packaged = os.pathsep.join(os.path.join(root, "nvidia", "cu13", "bin") for root in sys.path)
    return "nvcc" if shutil.which("nvcc") else shutil.which("nvcc", path=packaged)


def forward(
    target: Target, equations: UnitEquations, options: Options, w: Weights, s: Samples
) -> tuple[Outputs, Record]:
    """Run the sequences."""
    if s.gain is not None:
        raise ValueError(_ONLY_ON_CPU.format("recurrent_dropout"))
    (batch, steps, _), (_, parts, size) = s.xs.shape, s.state.shape
    from_x = _drives(equations, w, s.xs)
    shapes = (
        (batch, steps, size),
        s.state.shape,
        (batch, steps, parts, size) if options.keeps_states else (0,),
        from_x.shape if options.keeps_drives else (0,),
    )
    initial = s.state if s.initial is None else s.initial
    ys, last, states, drives = _loop(
        target("forward"), shapes, options, w.weight_hh.mT, w.units, s, from_x, s.state, initial
    )
    record = states if options.keeps_states else None, drives if options.keeps_drives else None
    return Outputs(ys, last), Record(*record)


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
    states, drives = record
    assert states is not None
    hs, trained = states[:, :, 0], equations.trained_rows
    if drives is None:
        drives = _drives(equations, w, s.xs, hs)
    shapes = drives.shape, s.state.shape, s.state.shape, (len(hs), trained, hs.shape[-1])
    d_drives, d_state, d_initial, d_units = _loop(
        target("backward"), shapes, options, w.weight_hh, w.units, s, states, drives, *cotangents
    )
    d_from_x = _rows(d_drives, [d for d, drive in enumerate(equations.drives) if drive.from_x])
    d_from_h = _rows(d_drives, [d for d, drive in enumerate(equations.drives) if drive.from_h])
    d_weights = Weights(
        _einsum("btgu,bti->gui", d_from_x, s.xs),
        _einsum("btgu,bti->gui", d_from_h, hs),
        d_drives.sum((0, 1)),
        jnp.pad(d_units.sum(0), ((0, len(w.units) - trained), (0, 0))),
    )
    d_xs = _einsum("btgu,gui->bti", d_from_x, w.weight_ih) if options.wants_xs else None
    return d_weights, Samples(d_xs, d_state, None if s.initial is None else d_initial)


def _cards() -> dict[str, int]:
    """The architecture of each kind of local GPU: 90 for compute capability 9.0."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise ValueError(
            "fused=True: got a program for cuda; expected a CUDA device here, for which to "
            "compile its kernel. Use fused=False."
        ) from None
    return {each.device_kind: int(each.compute_capability.replace(".", "")) for each in devices}


def _drives(equations: UnitEquations, w: Weights, xs: Array, hs: Array | None = None) -> Array:
    """The drives of all steps, `(B, T, D, H)`; without `hs`, the part that needs no state."""
    total = w.bias[None, None]
    for inputs, weight, gates in (
        (xs, w.weight_ih, [drive.gate if drive.from_x else None for drive in equations.drives]),
        (hs, w.weight_hh, [drive.gate if drive.from_h else None for drive in equations.drives]),
    ):
        if inputs is not None:
            total += _rows(_einsum("bti,gui->btgu", inputs, weight), gates)
    return total


def _rows(array: Array, rows: Sequence[int | None]) -> Array:
    """`array[:, :, rows]`, with zeros for None."""
    if list(rows) == list(range(array.shape[2])):
        return array
    zeros = jnp.zeros_like(array[:, :, 0])
    return jnp.stack([zeros if row is None else array[:, :, row] for row in rows], 2)


def _loop(
    name: str,
    shapes: Sequence[tuple[int, ...]],
    options: Options,
    matrices: Array,
    units: Array,
    s: Samples,
    *rest: Array,
) -> Any:
    """Call a kernel that multiplies by `matrices`, whose axes are the gate, the term, the unit."""
    gates, size, _ = matrices.shape
    width = padded(size)
    matrices = jnp.pad(matrices, ((0, 0), (0, width - size), (0, width - size)))
    quads = matrices.reshape(gates, width // 4, 4, width).transpose(1, 0, 3, 2)
    flags = jnp.zeros(s.xs.shape[:2], jnp.int32)
    if s.keep is not None:
        flags = jnp.where(s.keep, flags, DROPPED)
    if s.reset is not None:
        flags = jnp.where(s.reset, RESET, flags)
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])
    return call(quads, units, flags, *rest, reverse=options.reverse)
