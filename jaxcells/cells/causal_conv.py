"""Convolution along time, for the cell of that name and for the cells that have one inside."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.cell import Breaks, Cell
from jaxcells.core.checks import check_count, check_flag, name_of
from jaxcells.core.initializers import draw_layer
from jaxcells.core.placement import at_least_float32, select
from jaxcells.core.types import DType, Params


@dataclasses.dataclass(frozen=True, repr=False)
class CausalConv(Cell):
    """A convolution along time that sees the present input and the K − 1 before it.

        y[t] = bias + Σⱼ weight[:, :, j] x[t − (K − 1) + j]

    The state is those earlier inputs, oldest first, `(K − 1, I)`, and starts as zeros. So a
    sequence may come in pieces, a dropped step is skipped, and a reset hides what came before it.
    With `parallel=True` all steps are computed at once. Sums are in float32 or wider.

    The params are `weight (O, I / groups, K)` and `bias (O,)`, laid out and drawn as by
    `torch.nn.Conv1d`.

    Args:
        input_size: I, the number of input features.
        output_size: O, the number of output features.
        kernel_size: K.
        groups: Inputs and outputs are divided, in order, into so many groups that do not mix.
        use_bias: Whether there is a bias.

    Example:
        >>> model = jc.Recurrence(jc.CausalConv(1, 1, 2, use_bias=False))
        >>> difference = {"weight": jnp.array([[[-1.0, 1.0]]])}
        >>> ys, past = model(difference, None, jnp.array([[1.0], [4.0], [9.0]]))
        >>> print(ys[:, 0], past)
        [1. 3. 5.] [[9.]]
    """

    input_size: int
    output_size: int
    kernel_size: int
    _: dataclasses.KW_ONLY
    groups: int = 1
    use_bias: bool = True

    def __post_init__(self) -> None:
        sizes = {"input_size": self.input_size, "output_size": self.output_size}
        check_count(self, **sizes, kernel_size=self.kernel_size, groups=self.groups)
        check_flag(self, use_bias=self.use_bias)
        for name, size in sizes.items():
            if size % self.groups:
                raise ValueError(
                    f"{name_of(self)}: expected groups to divide {name}={size}, got {self.groups}."
                )

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        shape = self.output_size, self.input_size // self.groups, self.kernel_size
        return draw_layer(key, shape, dtype, self.use_bias)

    def init_state(self, params: Params, x: Array | None = None) -> Array:
        """The initial state: zeros."""
        return jnp.zeros((self.kernel_size - 1, self.input_size), jnp.float32)

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        taps, past = taps_of_step(state, x)
        return convolved(params, taps), past

    def _sequence_form(
        self, params: Params, state: Array, xs: Array, breaks: Breaks
    ) -> tuple[Array, Array]:
        taps, past = taps_of_sequence(state, xs, breaks)
        return jax.vmap(functools.partial(convolved, params))(taps), past


def convolved(layer: Params, taps: Sequence[Array]) -> Array:
    """One output, in float32 or wider, given the inputs from the oldest to the newest."""
    layer, taps = at_least_float32((layer, taps))
    outputs, width, _ = layer["weight"].shape
    groups = len(taps[0]) // width

    def product(weight: Array, tap: Array) -> Array:
        if width == 1:  # It is elementwise, so that the compiler can fuse all the taps.
            return weight[0] * jnp.repeat(tap, outputs // groups)
        blocks = weight.reshape(width, groups, -1)
        return jnp.einsum("igo,gi->go", blocks, tap.reshape(groups, width)).reshape(-1)

    terms = (product(*pair) for pair in zip(layer["weight"].T, taps, strict=True))
    return sum(terms, layer.get("bias", 0))


def taps_of_step(past: Array, x: Array) -> tuple[list[Array], Array]:
    """The convolution's inputs, oldest first, and its past after the step."""
    return [*past, x], jnp.concatenate([past, x[None]])[1:]


def taps_of_sequence(past: Array, inputs: Array, breaks: Breaks) -> tuple[list[Array], Array]:
    """The convolution's inputs at each step, oldest first, and its past after the last step.

    Each tap is what the next newer one was at the previous kept step.
    """
    taps, last = [inputs], list[Array]()
    if breaks.keep is not None:  # Entry t counts the steps up to the last kept one before t.
        counts = jnp.where(breaks.keep, jnp.arange(1, inputs.shape[0] + 1), 0)
        previous = jnp.pad(jax.lax.cummax(counts), (1, 0))
    for age in reversed(range(len(past))):
        delayed = jnp.concatenate([past[age, None], taps[0]])
        if breaks.keep is not None:
            delayed = delayed.at[previous].get(mode="promise_in_bounds", indices_are_sorted=True)
        tap = delayed[:-1]
        if breaks.reset is not None:
            tap = select(breaks.reset, breaks.initial[age, None], tap)
        taps, last = [tap, *taps], [delayed[-1], *last]
    return taps, jnp.stack(last) if last else past
