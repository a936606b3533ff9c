"""Weights from and to PyTorch's recurrent modules. Importing this does not import PyTorch."""

from jaxcells.interop.torch.reading import from_torch
from jaxcells.interop.torch.writing import to_torch

__all__ = ["from_torch", "to_torch"]
