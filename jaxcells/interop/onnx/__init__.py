"""Recurrent layers from ONNX models."""

from jaxcells.interop.onnx.convert import from_onnx

__all__ = ["from_onnx"]
