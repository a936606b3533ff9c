"""The convolution of one sample, with derivatives that are fast inside a loop on a CPU.

Inside a loop, XLA's CPU backend is fast for one layout of a convolution alone, and a gradient needs
others, which take tens of times as long. There the derivatives are matrix products instead.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxcells._jax.values import explicit_mesh
from jaxcells.core.types import Shape


def convolve(x: Array, weight: Array, strides: Shape, padding: str) -> Array:
    """Cross-correlate `x (*spatial, in)` with `weight (out, in, *kernel)`, channels last."""
    kernel = jnp.transpose(weight, (*range(2, weight.ndim), 1, 0))
    if (
        mesh := explicit_mesh(x)
    ) is not None:  # JAX has a rule only for a whole kernel on the mesh.
        kernel = jax.sharding.reshard(kernel, NamedSharding(mesh, PartitionSpec()))
    pads = jax.lax.padtype_to_pads(x.shape[:-1], kernel.shape[:-2], strides, padding.upper())
    window = _Window(strides, tuple(pads))

    def on_cpu(*operands: Array) -> Array:
        value = window.native(*jax.lax.stop_gradient(operands))
        return _sloped_by_patches(window, value, *operands)

    x = x.astype(kernel.dtype)
    return jax.lax.platform_dependent(x, kernel, cpu=on_cpu, default=window.native)


class _Window(NamedTuple):
    """How a `kernel (*sizes, in, out)` moves over `x`, and two ways to the same result."""

    strides: Shape
    pads: tuple[tuple[int, int], ...]

    def native(self, x: Array, kernel: Array) -> Array:
        axes = "DHW"[-len(self.strides) :]
        layouts = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        return jax.lax.conv_general_dilated(x[None], kernel, *self, dimension_numbers=layouts)[0]

    def by_patches(self, x: Array, kernel: Array) -> Array:
        """One product, with all that the kernel covers at each place laid along the channels."""
        x = jnp.pad(x, [*self.pads, (0, 0)])
        for axis, stride in reversed(list(enumerate(self.strides))):
            span = x.shape[axis] - kernel.shape[axis] + 1
            shifted = [
                jax.lax.slice_in_dim(x, start, start + span, stride, axis)
                for start in range(kernel.shape[axis])
            ]
            x = jnp.concatenate(shifted, -1)
        return x @ kernel.reshape(-1, kernel.shape[-1])


# The value is an argument, so that `MixedPrecision` narrows it under a derivative too.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sloped_by_patches(window: _Window, value: Array, x: Array, kernel: Array) -> Array:
    return value


@_sloped_by_patches.defjvp
def _(
    window: _Window, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # The patches are many times the size of `x`, so a gradient makes them again.
    product = jax.checkpoint(window.by_patches, prevent_cse=False)
    return _sloped_by_patches(window, *primals), jax.jvp(product, primals[1:], tangents[1:])[1]
