"""Layers and cells as modules of Flax, for both Linen and NNX, and Flax's cells as ours."""

from jaxcells.interop.flax.convert import from_flax
from jaxcells.interop.flax.linen import LinenCell, LinenLayer
from jaxcells.interop.flax.nnx import NNXCell, NNXLayer

__all__ = ["LinenCell", "LinenLayer", "NNXCell", "NNXLayer", "from_flax"]
