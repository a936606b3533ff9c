"""The LSTM and the GRU with convolutions in place of their products."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.activations import WithActivations
from jaxcells.cells.base import RNNCellBase
from jaxcells.cells.convolution import convolve
from jaxcells.cells.gru import gru_update
from jaxcells.cells.lstm import LSTMState, lstm_update
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_choice, check_count, name_of
from jaxcells.core.initializers import draw_gates
from jaxcells.core.types import DType, Params, Shape


@dataclasses.dataclass(frozen=True, repr=False)
class _ConvCell(RNNCellBase, Cell):
    """`hidden_size` channels at each place of a grid."""

    input_size: Any
    kernel_size: Any
    _: dataclasses.KW_ONLY
    padding: str = "same"
    strides: Any = 1

    def __post_init__(self) -> None:
        size = self.input_size
        if not isinstance(size, tuple | list) or not 2 <= len(size) <= 4:
            raise (ValueError if isinstance(size, tuple | list) else TypeError)(
                f"{name_of(self)}: expected input_size as (*spatial, channels) with 1 to 3 spatial "
                f"axes, got {size!r}."
            )
        for name, axes in ("input_size", 0), ("kernel_size", -1), ("strides", -1):
            object.__setattr__(self, name, self._checked_sizes(name, len(size) + axes))
        if set(self.strides) == {1}:
            object.__setattr__(self, "strides", 1)
        check_count(self, hidden_size=self.hidden_size)
        check_choice(self, "padding", self.padding, ("same", "valid"))
        if min(self._grid) < 1:
            raise ValueError(
                f"{name_of(self)}: with padding='valid', expected a kernel_size within the input's "
                f"{self.input_size[:-1]}, got {self.kernel_size}."
            )
        self._check_shared_options()

    def _checked_sizes(self, name: str, count: int) -> Shape:
        """An option as so many positive integers. A single one stands for all."""
        given = getattr(self, name)
        sizes = given if isinstance(given, tuple | list) else (given,) * count
        if len(sizes) != count:
            raise ValueError(
                f"{name_of(self)}: expected {name} to be one integer, or {count} for the "
                f"input_size {self.input_size}, got {given!r}."
            )
        for size in sizes:
            check_count(self, **{f"each of {name}": size})
        return tuple(map(int, sizes))

    @property
    def _input_strides(self) -> Shape:
        return (1,) * len(self.kernel_size) if self.strides == 1 else self.strides

    @property
    def _grid(self) -> Shape:
        """The spatial shape of the state."""
        axes = zip(self.input_size[:-1], self.kernel_size, self._input_strides, strict=True)
        return tuple((n - (k if self.padding == "valid" else 1)) // s + 1 for n, k, s in axes)

    def _state_shapes(self) -> dict[str, Shape]:
        return dict.fromkeys(super()._state_shapes(), (*self._grid, self.hidden_size))

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        kernel, size = self.kernel_size, self.hidden_size
        blocks = {
            "weight_ih": (self.init_weight, (size, self.input_size[-1], *kernel[::-1])),
            "weight_hh": (self.init_recurrent_weight, (size, size, *kernel[::-1])),
        }
        if self.use_bias:
            blocks |= dict.fromkeys(("bias_ih", "bias_hh"), (self.init_bias, (size,)))
        params = {}
        for (name, (init, shape)), own in zip(
            blocks.items(), jax.random.split(key, 4), strict=False
        ):
            # An initialiser is given the reversed shape, which must be (*kernel, in, out).
            drawn = draw_gates(own, init, self._gates, shape, dtype, size * math.prod(kernel))
            spatial = range(2, drawn.ndim)
            params[name] = jnp.moveaxis(drawn, spatial, spatial[::-1])
        return params

    def _convolved(self, params: Params, suffix: str, x: Array, rows: slice = slice(None)) -> Array:
        """What `affine` is to a vector. The padding and the strides are for the input alone."""
        weight, bias = params[f"weight_{suffix}"][rows], params.get(f"bias_{suffix}")
        if suffix == "ih":
            y = convolve(x, weight, self._input_strides, self.padding)
        else:
            y = convolve(x, weight, (1,) * len(self.kernel_size), "same")
        return y if bias is None else y + jax.lax.broadcast_to_rank(bias[rows], y.ndim)


@dataclasses.dataclass(frozen=True, repr=False)
class ConvLSTMCell(WithActivations, _ConvCell):
    """The convolutional LSTM (Shi et al. 2015), without peepholes, as in Keras and Flax.

        i, f, g, o = W ∗ x + b_ih + U ∗ h + b_hh
        c′ = σ(f) c + σ(i) tanh(g)
        h′ = σ(o) tanh(c′)

    ∗ is a cross-correlation, as in every deep-learning library. The state is `LSTMState(h, c)`,
    each `(*grid, H)`, and the output is `h`. The params are `weight_ih (4H, C, *kernel_size)`,
    `weight_hh (4H, H, *kernel_size)`, `bias_ih (4H,)` and `bias_hh (4H,)`, in the gate order
    i, f, g, o. By default they are uniform on ±1/√(H·K), for a kernel of K places; an initialiser
    is given the shape `(*kernel_size, in, H)`. The other shared options are as for `LSTMCell`.

    Args:
        input_size: `(*spatial, C)`, with 1 to 3 spatial axes and the channels last.
        hidden_size: H, the number of channels of the state.
        kernel_size: One size, or one for each spatial axis. An even one reaches one place further
            towards the end of its axis than towards the start.
        padding: Of the input: `"same"`, with zeros, or `"valid"`, for none. `h` is always padded.
        strides: Over the input: one, or one for each spatial axis. Along an axis of n places, the
            grid has ⌈n / stride⌉, or with `"valid"` ⌈(n − kernel + 1) / stride⌉.
        activation: The function in place of tanh.
        gate_activation: The function in place of σ.

    Example:
        >>> model = jc.Recurrence(jc.ConvLSTMCell((8, 8, 1), 4, kernel_size=3, strides=2))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> ys, state = model(params, state, jnp.ones((5, 8, 8, 1)))  # 5 frames
        >>> ys.shape, state.c.shape
        ((5, 4, 4, 4), (4, 4, 4))
    """

    _state_type = LSTMState
    _gates = 4

    def step(self, params: Params, state: LSTMState, x: Array) -> tuple[Array, LSTMState]:
        """Return the output and the new state of one sample."""
        drive = self._convolved(params, "ih", x) + self._convolved(params, "hh", state.h)
        state = lstm_update(self, state.c, drive)
        return state.h, state


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ConvGRUCell(WithActivations, _ConvCell):
    """The convolutional GRU (Ballas, Yao, Pal and Courville 2016).

        r = σ(W_r ∗ x + b_ir + U_r ∗ h + b_hr)
        z = σ(W_z ∗ x + b_iz + U_z ∗ h + b_hz)
        n = tanh(W_n ∗ x + b_in + r (U_n ∗ h + b_hn))
        h′ = (1 − z) n + z h

    The state and the output are `h (*grid, H)`. The params are `weight_ih (3H, C, *kernel_size)`,
    `weight_hh (3H, H, *kernel_size)`, `bias_ih (3H,)` and `bias_hh (3H,)`, in the gate order
    r, z, n. The other arguments are as for `ConvLSTMCell`.

    Args:
        reset_after: True applies r after the convolution, as above and in `GRUCell`. False gives
            the paper's n = tanh(W_n ∗ x + b_in + U_n ∗ (r h) + b_hn).

    Example:
        >>> model = jc.Recurrence(jc.ConvGRUCell((7, 1), 1, kernel_size=3, use_bias=False))
        >>> xs = jnp.zeros((3, 7, 1)).at[0, 3].set(1)  # one pulse, in the middle
        >>> ys, _ = model(*jc.setup(jax.random.key(0), model), xs)
        >>> print((ys[..., 0] != 0).astype(int))  # It spreads by a place at each step.
        [[0 0 1 1 1 0 0]
         [0 1 1 1 1 1 0]
         [1 1 1 1 1 1 1]]
    """

    reset_after: bool = True

    _gates = 3

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        rows = slice(None if self.reset_after else 2 * self.hidden_size)
        drives = self._convolved(params, "ih", x), self._convolved(params, "hh", state, rows)
        activations = self.activation, self.gate_activation
        h = gru_update(params, state, *drives, activations, self.reset_after, self._convolved)
        return h, h
