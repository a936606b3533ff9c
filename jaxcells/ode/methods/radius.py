"""The spectral radius of ∂f/∂y, by a power iteration that goes on from step to step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.methods.base import Secant
from jaxcells.ode.system import System

# The rounds of a first estimate. After k, that of a Laplacian in 3-D is low by about 1/k.
_FIRST_ROUNDS = 16
# A later one ends when a round changes it by less than this share. Less spends rounds on a radius
# that merely drifts; with more, a mode that has just overtaken the others goes unseen.
_SETTLED = 0.05
_MOST_ROUNDS = 4  # A complex pair never settles.
# The share of every mode that is added at each step, so that none has died out when it turns
# stiff. More would unsettle the estimate of a Jacobian that is far from normal.
_STIR = 1e-3


class Estimate(NamedTuple):
    """The radius, and the last round of the iteration."""

    radius: Array
    secant: Secant  # whose direction has length 1
    stretch: Array  # the length of its image


class _Rounds(NamedTuple):
    taken: Array
    settled: Array
    estimate: Estimate


def first_estimate(system: System, t: Array, y: Array) -> Estimate:
    """The estimate at `(t, y)`, from nothing."""
    return _iterated(system, t, y, _rough(y), jnp.zeros_like(t), _FIRST_ROUNDS, _FIRST_ROUNDS)[0]


def next_estimate(
    system: System, t: Array, y: Array, last: Estimate, hint: Array
) -> tuple[Estimate, Array]:
    """The estimate at `(t, y)`, and its rounds. `hint` is added to the last unit direction."""
    start = (
        last.secant.image / jnp.where(last.stretch > 0, last.stretch, 1) + hint + _STIR * _rough(y)
    )
    return _iterated(system, t, y, start, last.radius, 1, _MOST_ROUNDS)


def length(x: Array) -> Array:
    """The Euclidean norm, also where the squares would leave the range of the dtype."""
    scale = jnp.maximum(jnp.abs(x).max(), jnp.finfo(x.dtype).tiny)
    return scale * jnp.sqrt(jnp.sum(jnp.square(x / scale)))


def _iterated(
    system: System, t: Array, y: Array, start: Array, radius: Array, least: int, most: int
) -> tuple[Estimate, Array]:
    t, y, start, radius = lax.stop_gradient((t, y, start, radius))

    def again(carry: _Rounds) -> _Rounds:
        last = carry.estimate
        direction = last.secant.image / jnp.where(last.stretch > 0, last.stretch, 1)
        image = lax.stop_gradient(system.along(t, y, direction))
        stretch = jnp.linalg.norm(image)
        # Where f has no finite slope, the error estimate alone must keep the step stable.
        finite = jnp.isfinite(stretch)
        image, stretch = jnp.where(finite, image, 0), jnp.where(finite, stretch, 0)
        before, count = jnp.where(carry.taken > 0, last.stretch, radius), carry.taken + 1
        close = jnp.abs(stretch - before) <= _SETTLED * stretch
        # The stretches of an oscillator alternate, as between ω² and 1.
        found = jnp.where(close, stretch, jnp.sqrt(stretch * before))
        settled = (close & (count >= least)) | (count >= most)
        new = _Rounds(count, settled, Estimate(found, Secant(direction, image), stretch))
        return jax.tree.map(lambda old, new: jnp.where(carry.settled, old, new), carry, new)

    blank = Estimate(radius, Secant(start, start), jnp.linalg.norm(start))
    first = vary(_Rounds(jnp.int32(0), jnp.bool_(False), blank), varying_axes(y))
    count, _, estimate = lax.while_loop(lambda carry: unvmap_max(~carry.settled), again, first)
    return estimate, count


def _rough(like: Array) -> Array:
    """A direction with a share of every mode, and a length of about 1."""
    index = lax.iota(jnp.uint32, len(like)) + 1
    # Knuth's multiplicative hash, cut to the 24 bits that float32 holds.
    chirp = (index * index * jnp.uint32(2654435761) >> 8).astype(like.dtype) / 2**24 - 0.5
    return chirp * jnp.sqrt(12 / jnp.asarray(len(like), like.dtype))
