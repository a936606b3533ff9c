"""What a back end is given, and what it must offer. All numbers are float32.

The sizes are B samples, T steps, I inputs, H units, G gates, D drives, P parts of the state and U
rows of values for each unit; see `cells.equations`. B and T are at least 1. Part 0 is h.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxcells.cells.equations import UnitEquations
from jaxcells.fused.build import Recipe


class Weights(NamedTuple):
    """What all samples share. Drive d is its bias, plus the products of its gate that it reads."""

    weight_ih: Array  # (G, H, I)
    weight_hh: Array  # (G, H, H)
    bias: Array  # (D, H)
    units: Array  # (U, H); only the first `TRAINED_UNITS` rows have a gradient, and the rest get 0


class Samples(NamedTuple):
    """What each sample has for itself.

    Before a step with `reset`, the state becomes `initial`. A step without `keep` holds the state
    and outputs 0; its x is finite, and it has no reset.
    """

    xs: Any  # (B, T, I)
    state: Array  # (B, P, H)
    initial: Array | None  # (B, P, H), exactly if there is `reset`
    keep: Array | None = None  # (B, T) booleans
    reset: Array | None = None  # (B, T) booleans
    gain: Array | None = None  # (B, H), by which h is multiplied ahead of its product
    noise: Array | None = None  # (B, T, N, H) booleans, exactly if the equations read N rows


class Outputs(NamedTuple):
    """The results, or their cotangents."""

    ys: Array  # (B, T, H)
    last: Array  # (B, P, H)


class Record(NamedTuple):
    """What a gradient needs of each step. Within a sample, a back end may lay it out otherwise."""

    states: Array | None  # (B, T, P, H): the state that the cell was given
    drives: Array | None  # (B, T, D, H); without these, the way back computes them again


class Options(NamedTuple):
    """The static part of a call."""

    reverse: bool
    keeps_states: bool = False
    keeps_drives: bool = False
    # A back end may give None for what is not wanted.
    wants_ys: bool = True
    wants_xs: bool = False  # their gradient
    wants_weights: bool = True  # their gradient


Target = Callable[[str], str]  # from a symbol of the library to its name for `jax.ffi.ffi_call`


class Backend(Protocol):
    """A module that runs the loops on one platform. Its functions are never differentiated."""

    def recipe(self, equations: UnitEquations, size: int) -> Recipe:
        """How to build the library for H = `size`. A `ValueError` says why that cannot be done."""

    def forward(
        self, target: Target, equations: UnitEquations, options: Options, w: Weights, s: Samples
    ) -> tuple[Outputs, Record]:
        """Run the sequences."""

    def backward(
        self,
        target: Target,
        equations: UnitEquations,
        options: Options,
        w: Weights,
        s: Samples,
        record: Record,
        cotangents: Outputs,
    ) -> tuple[Weights | None, Samples]:
        """The gradients. Of the samples, only `xs`, `state` and `initial` have one."""
