"""What only running a module shows: whether it mixes samples, and whether padding changes it.

It runs at random params, since a gate that starts at zero hides what lies behind it.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxcells._jax.values import apart, is_inexact
from jaxcells.core.checks import name_of
from jaxcells.core.placement import select
from jaxcells.core.types import Params, PyTree
from jaxcells.interop.flax.adapter import RefusalError

if TYPE_CHECKING:
    from jaxcells.interop.flax.probe import Probe

# The signs of the params and of the input in each draw; 0 for both signs. Where all is positive, no
# ReLU is off and no logarithm fails. Where the input is negative, padding is its maximum.
_SIGNS = (0, 0), (0, 0), (1, 1), (1, -1)

Pair = tuple[PyTree, PyTree]


def check_samples_apart(probe: "Probe") -> None:
    """Refuse a module for which the first axis of the probe's input is no batch axis."""
    adapter, (count,) = probe.adapter, probe.axes
    chosen = np.random.default_rng(0).permutation(count) < count // 2

    def compare(params: Params, inputs: PyTree) -> list[Pair]:
        def run(key: Array | None, inputs: PyTree) -> PyTree:
            return adapter.call(params, key, inputs[0], probe.context() | inputs[1])[0]

        def alone(inputs: PyTree) -> PyTree:
            args, own = jax.tree.map(lambda leaf: leaf[None], inputs)
            context = dataclasses.replace(probe, axes=(1,)).context() | own
            return adapter.call(params, None, args, context)[0]

        # Values show what has no derivative: integers, an argmax, a position along the axis.
        noisy = functools.partial(run, jax.random.key(0))
        try:
            together = run(None, inputs)
        except ValueError:  # It needs a key, and its noise differs with the shape.
            others = select(jnp.asarray(chosen), inputs, jax.tree.map(jnp.flip, inputs))
            pair = jax.tree.map(lambda y: y[chosen], (noisy(inputs), noisy(others)))
        else:
            each = jax.vmap(alone)(inputs)
            pair = together, jax.tree.map(lambda a, b: b.reshape(a.shape), together, each)
        return [pair, _derivative(noisy, inputs, chosen)]

    try:
        if _agree(compare, probe):
            return
        got = "the module mixes along the axis that was added for it as a batch of one"
    except Exception as error:
        got = f"cannot tell whether the module mixes along a batch axis ({name_of(error)}: {error})"
    raise RefusalError(
        f"{adapter.name}: {got}. Expected an input_size such as (None, n) if it reads a sequence, "
        "batched=False if it works along axis 0 of one sample, or batched=True if that is a batch."
    )


def _derivative(run: Callable[[PyTree], PyTree], inputs: PyTree, chosen: np.ndarray) -> Pair:
    """Where the chosen samples' outputs depend on the other samples, however weakly; and zeros."""

    def total(inputs: PyTree) -> Array:
        leaves = filter(is_inexact, jax.tree.leaves(run(inputs)))
        return sum((jnp.sin(y[chosen].real.astype(float)).sum() for y in leaves), jnp.zeros(()))

    try:
        slopes = jax.tree.leaves(jax.grad(total, allow_int=True)(inputs))
    except (ValueError, TypeError, NotImplementedError):  # A while loop has no gradient.
        slopes = []
    reached = [abs(slope[~chosen]) > 0 for slope in slopes if is_inexact(slope)]
    return reached, jax.tree.map(jnp.zeros_like, reached)


def ignores_padding(probe: "Probe", told: bool) -> bool:
    """Whether zeros after a sequence change none of its outputs, if the module is `told` or not."""
    adapter, axis = probe.adapter, len(probe.axes)

    def compare(params: Params, inputs: PyTree) -> list[Pair]:
        def run(args: PyTree, keep: Array, told: bool) -> PyTree:
            context = probe.context() | adapter.padding(keep, told)
            return adapter.call(params, None, args, context)[0]

        args, pairs = inputs[0], []
        for length in 1, probe.length // 2 + 1:  # Only in a short one does a maximum find a zero.
            keep = jnp.arange(probe.length).reshape(*probe.axes, -1) < length
            cut = operator.itemgetter((slice(None),) * axis + (slice(length),))
            short = run(jax.tree.map(cut, args), cut(keep), False)
            long = run(select(keep, args, jax.tree.map(jnp.zeros_like, args)), keep, told)
            kept = jax.tree.map(lambda a, b: b[tuple(map(slice, a.shape))], short, long)
            pairs.append((short, kept))
        return pairs

    return _agree(compare, probe)


def _agree(compare: Callable[[Params, PyTree], list[Pair]], probe: "Probe") -> bool:
    """Whether the two sides of each pair agree to half their digits, at every random draw."""
    wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def trial() -> bool:
        params, *inputs = probe.arguments()
        run, random, verdicts = jax.jit(compare), np.random.default_rng(0), []
        for signs in _SIGNS:
            weight, value = (functools.partial(_drawn, random, sign) for sign in signs)
            weights = jax.tree.map(lambda a, f=weight: f(a, math.prod(a.shape[:-1])), params)
            sides = zip(*jax.device_get(run(weights, jax.tree.map(value, inputs))), strict=True)
            pairs = list(zip(*map(jax.tree.leaves, sides), strict=True))
            if all(np.isfinite(a).all() for a, _ in pairs):
                verdicts += [all(_close(*pair) for pair in pairs)]
        if not verdicts:
            raise ValueError("at random params its outputs are not finite")
        return all(verdicts)

    with_settings = jax.enable_x64(wide)(jax.default_matmul_precision("highest")(trial))
    return apart(jax.numpy_rank_promotion("allow")(with_settings))


def _drawn(
    random: np.random.Generator, sign: int, like: ShapeDtypeStruct, fan_in: int = 1
) -> np.ndarray:
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        return random.integers(2, size=like.shape).astype(like.dtype)  # ids that any table has
    values = random.standard_normal(like.shape, np.float32)
    return np.asarray(sign * abs(values) / fan_in if sign else values / fan_in**0.5, like.dtype)


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.array_equal(a, b)
    return bool(np.all(abs(a - b) <= float(jnp.finfo(a.dtype).eps) ** 0.5 * abs(a).max(initial=0)))
