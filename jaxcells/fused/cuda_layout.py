"""How a block of CUDA threads divides the recurrent weights, and where it keeps them."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxcells.cells.equations import UnitEquations

WARP = 32
MAX_SIZE = 1024  # Each unit has a thread, and a block has no more.


class Layout(NamedTuple):
    """The constants of `native/cuda_product.h`. A quad is four weights of each gate."""

    size: int
    width: int
    slices: int
    quads_in_registers: int
    quads_in_shared: int
    shared_bytes: int

    @property
    def threads(self) -> int:
        """Those of a block."""
        return self.slices * self.width

    @property
    def quads_in_global(self) -> int:
        """What a thread has to read again at every step."""
        return self.width // (4 * self.slices) - self.quads_in_registers - self.quads_in_shared

    def flags(self) -> tuple[str, ...]:
        """The compiler's definitions."""
        return tuple(f"-DJC_{name.upper()}={value}" for name, value in self._asdict().items())


def padded(size: int) -> int:
    """The width for `size` units: whole warps."""
    return -(-size // WARP) * WARP


def layout_for(equations: UnitEquations, size: int, architectures: Iterable[int]) -> Layout:
    """Fill the registers, then the shared memory that all of these (90 for sm_90) have."""
    if size > MAX_SIZE:
        raise ValueError(
            f"fused=True: got hidden_size={size}; expected at most {MAX_SIZE} on a GPU. "
            "Use fused=False."
        )
    gates, width = equations.drives[-1].gate + 1, padded(size)
    # Up to 256 threads may have 255 registers each, and so fill the register file. More threads
    # would each spend some of it on their own addresses and inputs.
    slices = 4 if width <= 64 else 2 if width <= 128 else 1
    threads, quads = slices * width, width // (4 * slices)
    scratch, limit = 4 * gates * threads, min(map(_shared_limit, architectures))
    if scratch > limit:
        raise ValueError(
            f"fused=True: got {gates} gates of {size} units, which need {scratch} bytes of shared "
            f"memory; expected at most the {limit} of this GPU. Use fused=False."
        )
    quad_bytes = 16 * gates * threads
    room = (_register_limit(threads) - _working_registers(equations)) // (4 * gates)
    # Unless all fit, one quad's registers are for the weights on their way from memory.
    in_registers = quads if quads <= room else max(room - 1, 0)
    in_shared = min(quads - in_registers, (limit - scratch) // quad_bytes)
    return Layout(size, width, slices, in_registers, in_shared, scratch + in_shared * quad_bytes)


def _shared_limit(architecture: int) -> int:
    """The bytes of shared memory that a block may opt in to."""
    known = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
    return 1024 * known.get(architecture, 99 if architecture > 80 else 48)


def _register_limit(threads: int) -> int:
    """Warps are dealt to four schedulers, each of which has 512 registers for a lane."""
    warps = -(-threads // (4 * WARP))
    return min(255, 512 // warps // 8 * 8)


def _working_registers(equations: UnitEquations) -> int:
    """An estimate of those that hold no weights. If it is too low, the kernel is only slower."""
    values = sum(len(equations.update.inputs[name]) for name in ("state", "drive", "unit"))
    return 36 + 4 * values
