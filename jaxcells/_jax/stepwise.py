"""Whether a function of a sequence gives the same results one step at a time.

The function is traced at a symbolic length, so the shape of every value shows which axis is time.
Each equation must be known to leave the steps apart and alike. No values are needed, so mixing that
only some input or some length would bring out is found too.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxcells._jax import jaxprs
from jaxcells._jax.jaxprs import bodies, name_of
from jaxcells._jax.kinds import COMPARISONS
from jaxcells._jax.smooth import ELEMENTWISE
from jaxcells._jax.values import PyTree

(LENGTH,) = jax.export.symbolic_shape("T")

# These would change the length of the time axis, or drop it, if they worked along it.
_SAFE_AT_FULL_LENGTH = COMPARISONS | frozenset(
    f"""{ELEMENTWISE} abs and atan2 bitcast_convert_type ceil clamp copy eq floor is_finite max min
    ne nextafter not or rem round select_n shift_left shift_right_arithmetic shift_right_logical
    sign xor argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    dot_general broadcast_in_dim concatenate dynamic_slice slice split squeeze stack tile transpose
    unstack device_put name reshard sharding_constraint stop_gradient""".split()
)
_CUMULATIVE = "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"
_RECURRENT = "jaxcells_recurrent"


@dataclasses.dataclass(frozen=True)
class _Carried:
    """A leaf of the state, before or after the recurrent layer that it belongs to."""

    index: int
    advanced: bool = False


# What a value is: a leaf of the state, why it is unfit, one of the two below, or None if ordinary.
_Label: TypeAlias = _Carried | str | object | None
_KEY, _LAST = object(), object()  # a key that is new at each step; what comes of a last step alone


def time_axis(value: PyTree) -> int | None:
    """The axis of the value whose size is `LENGTH`."""
    return next((axis for axis, size in enumerate(value.shape) if size == LENGTH), None)


def recurrent(state: PyTree, reads: PyTree, outputs: PyTree) -> tuple[PyTree, PyTree]:
    """Stands in for a layer that carries `state` from step to step, with outputs of such shapes."""

    def call(state: PyTree, reads: PyTree) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), (state, outputs))

    call.__name__ = f"{_RECURRENT}_{len(jax.tree.leaves(state))}"
    state, y = jax.jit(call)(state, reads)
    return y, state


def why_not_stepwise(
    function: Callable[..., tuple[PyTree, PyTree]], state: PyTree, key: PyTree, rest: PyTree
) -> tuple[str | None, PyTree]:
    """What stops `y, state = function(state, key, rest)` from being stepped; and `y`'s shapes."""
    traced, (y, _) = jax.make_jaxpr(function, return_shape=True)(state, key, rest)
    count, keys, others = (len(jax.tree.leaves(tree)) for tree in (state, key, rest))
    given = [*map(_Carried, range(count)), *[_KEY] * keys, *[None] * others]
    results = _Reader().call(traced, given)
    split = len(jax.tree.leaves(y))
    reasons = [label for label in results if isinstance(label, str)]
    expected = [_Carried(index, advanced=True) for index in range(count)]
    in_outputs = any(isinstance(label, _Carried) for label in results[:split])
    if in_outputs or results[split:] != expected:
        reasons.append("its state is not just that of the Recurrences in it, handed on as it is")
    return next(iter(reasons), None), y


class _Reader:
    """Labels the values of a jaxpr. An equation counts only if a result is computed from it."""

    def __init__(self) -> None:
        self.advanced = set[_Label]()

    def call(self, closed: jaxprs.AnyJaxpr, args: Sequence[_Label]) -> list[_Label]:
        constants = [None] * (len(jaxprs.inputs_of(closed)) - len(args))
        return jaxprs.walk(closed, [*constants, *args], self._equation, lambda literal: None)

    def _equation(self, eqn: JaxprEqn, args: list[_Label]) -> list[_Label]:
        name = name_of(eqn)
        if name == "jit" and eqn.params["name"].startswith(_RECURRENT):
            return self._recurrent(eqn, args, int(eqn.params["name"].rpartition("_")[2]))
        if name in (*jaxprs.CALLS, *jaxprs.CUSTOM_RULES) or jaxprs.is_class(eqn):
            return self.call(bodies(eqn)[0], args)
        if name == "dynamic_slice" and (axis := time_axis(eqn.invars[0].aval)) is not None:
            args[1 + axis] = None  # A slice of every step begins at the first, whatever it is told.
        label = _unfit(eqn, args) or _label(eqn, keyed=_KEY in args)
        return [_LAST if _LAST in args and not isinstance(label, str) else label] * len(eqn.outvars)

    def _recurrent(self, eqn: JaxprEqn, args: list[_Label], count: int) -> list[_Label]:
        reason, after = _unfit(eqn, args[count:]), list[_Label]()
        for part in args[:count]:
            if isinstance(part, _Carried) and not part.advanced and part not in self.advanced:
                after.append(_Carried(part.index, advanced=True))
            else:
                reason = reason or "it does not hand each part of its state to one layer, as it is"
            self.advanced.add(part)
        outputs = (_LAST if time_axis(var.aval) is None else None for var in eqn.outvars[count:])
        return [reason] * len(eqn.outvars) if reason else [*after, *outputs]


def _unfit(eqn: JaxprEqn, args: Sequence[_Label]) -> str | None:
    """Why the equation may not read these values."""
    has_steps = any(time_axis(var.aval) is not None for var in (*eqn.invars, *eqn.outvars))
    for label in args:
        if isinstance(label, _Carried):
            return "it reads or changes a state that is carried from step to step"
        if label is _LAST and has_steps:
            return "it gives the output of the last step to earlier ones"
        if isinstance(label, str):
            return label
    return None


def _label(eqn: JaxprEqn, keyed: bool) -> _Label:
    """That of the results of an equation whose arguments are fit."""
    name = name_of(eqn)
    if name == "random_bits" and keyed:
        at_each_step = time_axis(eqn.outvars[0].aval) is not None
        return None if at_each_step else "given a key, it draws once for all steps"
    inside = [each for body in bodies(eqn) for each in jaxprs.equations(body)]
    for each in eqn, *inside:
        if name_of(each) == "dim_as_value":
            return "it reads the length of the sequence"
        draws = keyed and name_of(each) == "random_bits"
        if draws or not _keeps_steps_apart(each):
            return f"its {name_of(each)} may mix steps, or tell them apart"
    return _KEY if keyed else None


def _keeps_steps_apart(eqn: JaxprEqn) -> bool:
    """Whether step t of each result is one and the same function of step t of the arguments.

    Of a call, a branch or a loop this leaves the equations inside it to be judged.
    """
    name, params = name_of(eqn), eqn.params
    given, made = ([var.aval.shape for var in each] for each in (eqn.invars, eqn.outvars))  # type: ignore[attr-defined]
    symbolic = [[n for n in shape if jax.export.is_symbolic_dim(n)] for shape in given + made]
    if name == "scan" and jax.export.is_symbolic_dim(params["length"]):
        return False
    if not any(symbolic) or name in (*jaxprs.CALLS, *jaxprs.CUSTOM_RULES, "cond", "scan", "while"):
        return True
    if any(sizes not in ([], [LENGTH]) for sizes in symbolic) or not all(symbolic[len(given) :]):
        return False
    if name == "iota":
        return made[0][params["dimension"]] != LENGTH
    if name in _SAFE_AT_FULL_LENGTH:
        return name == "broadcast_in_dim" or any(symbolic[: len(given)])
    if not given or (axis := time_axis(eqn.invars[0].aval)) is None:
        return name == "gather" and LENGTH in given[1]  # Each step looks up rows of one table.
    if name == "reshape":
        ahead = math.prod(made[0][: made[0].index(LENGTH)])
        return params["dimensions"] is None and ahead == math.prod(given[0][:axis])
    return _spares_axis(eqn, given, axis)


def _spares_axis(eqn: JaxprEqn, given: list[tuple[int, ...]], axis: int) -> bool:
    """Whether an operation that can work along an axis and keep its length spares this one."""
    name, params = name_of(eqn), eqn.params
    numbers = params.get("dimension_numbers")
    if name in (*_CUMULATIVE, "top_k"):
        return axis != params.get("axis", -1) % len(given[0])
    if name == "sort":
        return axis != params["dimension"]
    if name == "rev":
        return axis not in params["dimensions"]
    if name == "fft":
        return axis < len(given[0]) - len(params["fft_lengths"])
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "conv_general_dilated":
        return axis == params["dimension_numbers"].lhs_spec[0] and LENGTH not in given[1]
    if name == "dynamic_update_slice":
        return LENGTH in given[1]
    if name == "gather" and numbers:
        return params["slice_sizes"][axis] == LENGTH or axis in numbers.operand_batching_dims
    if name.startswith("scatter") and numbers:
        return LENGTH in given[2] and axis not in numbers.scatter_dims_to_operand_dims
    return False
