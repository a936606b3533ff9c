"""Layers and cells as modules of Flax, for both Linen and NNX, and Flax's modules as ours."""

from jaxcells.interop.flax.convert import from_flax
from jaxcells.interop.flax.linen import LinenCell, LinenLayer
from jaxcells.interop.flax.nnx import NNXCell, NNXLayer
from jaxcells.interop.flax.wrap_module import as_layer

__all__ = ["LinenCell", "LinenLayer", "NNXCell", "NNXLayer", "as_layer", "from_flax"]
