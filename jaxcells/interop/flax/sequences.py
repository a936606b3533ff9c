"""The layer that `as_layer` makes of a module with an axis of any length."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.failed import failed_unless
from jaxcells.core.batch_axes import known_batch
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description
from jaxcells.core.keywords import KEYS
from jaxcells.core.mapping import PerSample
from jaxcells.core.placement import select
from jaxcells.core.types import Params, PyTree, Shape
from jaxcells.interop.flax.mixing import ignores_padding
from jaxcells.interop.flax.modules import FlaxLayer
from jaxcells.interop.flax.probe import Example, attempt
from jaxcells.layers.padding import kept_steps, without_padding

_STEPS = "lengths", "mask", "resets"
_LONG = 256  # stands in for a symbolic length, when the module is tried on padding


class FlaxSequenceLayer(FlaxLayer):
    """Its outputs are the module's on the kept steps alone. Pickles name this class."""

    def _described(self, inner: list[Description]) -> Description:
        usual, rank = super()._described(inner), len(self.probe.spec.parts[0].shape)
        same_rank = all(len(shape) == len(self.probe.axes) + rank for shape in self.found.results)
        keywords = usual.keywords.changed(add=_STEPS)
        return dataclasses.replace(usual, keywords=keywords, stepwise=self._has_steps and same_rank)

    @property
    def _has_steps(self) -> bool:
        """Whether the first axis is the only free one, and cannot be that of the features."""
        parts = self.probe.spec.parts
        first = all(part.shape[:1] == (None,) and None not in part.shape[1:] for part in parts)
        return first and not self.probe.spec.is_vector

    @property
    def _withheld(self) -> set[str]:
        return super()._withheld - {"mask"}

    def _call(self, params: Params, x: PyTree, **context: Any) -> PyTree:
        batch, shape = self.probe.spec.checked_axes(self, x), jax.tree.leaves(x)[0].shape
        self._check_batch(batch, shape)
        given = {name: context.pop(name) for name in _STEPS if name in context}
        axes_ahead = (np.ndim(value) - (name != "lengths") for name, value in given.items())
        if all(count < len(batch) for count in axes_ahead):  # Each step is a sample of its own.
            return super()._call(params, without_padding(x, self._description, given), **context)
        if "resets" in given or not self._has_steps:
            raise ValueError(
                f"{self!r}: got {' and '.join(given)} for steps within one sample. Expected no "
                "resets, and an input_size such as (None, n), whose first axis alone is free."
            )
        lengths, mask = given.get("lengths"), given.get("mask")
        keep, valid = kept_steps(self, shape[: len(batch) + 1], lengths, mask)
        y = super()._call(params, x, mask=PerSample(keep), **context)
        return failed_unless(valid, y, shared=params, own=x)

    def _check_batch(self, batch: Shape, shape: Shape) -> None:
        known = {axis for axis, size in known_batch().items() if shape[axis:][:1] == (size,)}
        if known and (max(known) >= len(batch) or (self._has_steps and min(known) > 0)):
            raise ValueError(
                f"{self!r}: got x of shape {shape}, where the model around it has its batch along "
                f"axis {max(known)}. Expected the batch axes ahead of the input_size, so neither "
                "time_major nor a single step."
            )

    def _run(
        self, flags: dict[str, Any], params: Params, args: PyTree, arrays: dict[str, Any]
    ) -> PyTree:
        arrays, steps = dict(arrays), jnp.arange(jax.tree.leaves(args)[0].shape[0])
        padding = self.probe.adapter.padding
        if (keep := arrays.pop("mask", None)) is None:
            required = padding(self._with_axis(steps >= 0), False)
            return super()._run(flags, params, args, arrays | required)
        told, by_step = self._on_padding(steps.shape[0], flags | arrays)
        # The kept steps move to the front. An empty sequence keeps a step, or a mean would be 0/0.
        keep = keep.reshape(steps.shape)
        order, first = jnp.argsort(~keep), steps < jnp.maximum(keep.sum(), 1)
        packed = jax.tree.map(lambda x: select(keep, x, jnp.zeros_like(x))[order], args)
        result = super()._run(flags, params, packed, arrays | padding(self._with_axis(first), told))

        def unpacked(y: Array, has_steps: bool) -> Array:
            kept, y = (keep, y[jnp.cumsum(keep) - 1]) if has_steps else (keep.any(), y)
            return select(kept, y, jnp.zeros_like(y))

        leaves, structure = jax.tree.flatten(result)
        return jax.tree.unflatten(structure, map(unpacked, leaves, by_step))

    def _on_padding(self, steps: int, context: dict[str, Any]) -> tuple[bool, list[bool]]:
        """Whether the module is to be told of the padding, and which of its outputs have steps."""
        examples = tuple(Example.of(*item) for item in context.items() if item[0] not in KEYS)
        probe, axis = dataclasses.replace(self.probe, examples=examples), len(self.probe.axes)
        length = _LONG if jax.export.is_symbolic_dim(steps) else steps
        if length > probe.length and attempt(probe, length=length):
            probe = dataclasses.replace(probe, length=length)
        sizes = probe.length, probe.length // 2
        got = "the module's outputs have other steps than its input"
        for told in True, False:
            try:
                long, short = (dataclasses.replace(probe, length=n).findings() for n in sizes)
                pairs = list(zip(long.results, short.results, strict=True))
                changed = [(a, b) for a, b in pairs if a != b]
                if any(
                    ((a[axis], b[axis]), a[axis + 1 :]) != (sizes, b[axis + 1 :])
                    for a, b in changed
                ):
                    break
                if ignores_padding(probe, told):
                    return told, [a != b for a, b in pairs]
                got = "the padding would change the module's outputs for the kept steps"
            except Exception as error:  # Its mask may be of another shape, and yet not be needed.
                got = f"it could not be tried on a shorter sequence ({name_of(error)}: {error})"
        raise ValueError(
            f"{self!r}: got lengths or mask, but {got}. Expected a module that looks only back, "
            "or one that takes and heeds a mask or lengths of its own; or each of its layers in "
            "an as_layer of its own."
        )
