"""Keras's recurrent layers, with their weights, as ours. Importing this does not import Keras."""

from jaxcells.interop.keras.convert import from_keras

__all__ = ["from_keras"]
