"""Dtypes, placement and errors. Tracing shows these, so next to nothing is compiled."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcells._jax.values import is_inexact
from jaxcells.core.layer import components, setup
from jaxcells.core.placement import is_complex, real_dtype, varying_axes
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.layers.mixed_precision import MixedPrecision
from jaxcells.testing.compare import Mismatch, checking, named_leaves
from jaxcells.testing.trial import BATCH, Trial, pick, result_of


def check_dtypes(trial: Trial) -> None:
    """Params have the dtype asked for, and results the promotion of params and input."""
    cell, (_, x, context) = trial.cell, trial.inputs(np.s_[:, 0])
    # No complex type has 16 bits, so a complex cell may compute in 32.
    wide = any(map(is_complex, jax.tree.leaves((trial.params, trial.after, trial.ys))))
    wide |= any(isinstance(part, MixedPrecision) for part in components(cell))
    has_floats = any(map(is_inexact, jax.tree.leaves(x)))

    def require(tree: PyTree, dtype: DType) -> None:
        allowed = [dtype, jnp.float32] if wide and dtype == jnp.bfloat16 else [dtype]
        for name, leaf in named_leaves(tree).items():
            if is_inexact(leaf) and real_dtype(leaf.dtype) not in allowed:
                raise Mismatch(
                    f"expected {name} to have the precision of {jnp.dtype(dtype)}, "
                    f"got {leaf.dtype}."
                )

    def zeros(dtype: DType) -> PyTree:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, dtype) if is_inexact(a) else a, x)

    def run(dtype: DType, inputs: list[tuple[DType, DType]]) -> None:
        with checking(cell, f"dtypes, with {jnp.dtype(dtype)} params"):
            params, state = setup(jax.random.key(0), cell, dtype)
            require({"params": params, "initial state": state}, dtype)
        for given, expected in inputs:
            with checking(cell, f"dtypes, with {jnp.dtype(dtype)} params and {jnp.dtype(given)} x"):
                result = trial.call(params, state, zeros(given), context)
                require(result_of(result), expected if has_floats else dtype)

    with checking(cell, "dtypes, with float64 params"):
        require({"params": trial.drawn} | trial.result(0), jnp.float64)
    with warnings.catch_warnings():
        # A solver that was tightened for the other checks asks for more than these dtypes give.
        warnings.filterwarnings("ignore", "solve: rtol=.* is beyond")
        jax.eval_shape(lambda: run(jnp.float32, [(jnp.int32, jnp.float32), (jnp.float64,) * 2]))
        with jax.enable_x64(False):
            jax.eval_shape(lambda: run(jnp.bfloat16, [(jnp.bfloat16,) * 2]))


def check_placement(trial: Trial) -> None:
    """States and outputs follow the input's sharding, manual axes and device."""
    cell = trial.cell
    context = {name: value for name, value in trial.context.items() if name != "dt"}
    mesh = AbstractMesh((BATCH,), ("batch",), axis_types=(AxisType.Explicit,))

    def sharded(params: Params, given: PyTree) -> None:
        for name, leaf in named_leaves(result_of(trial.run(params, None, *given))).items():
            if (spec := jax.typeof(leaf).sharding.spec)[0] != "batch":
                raise Mismatch(f"expected {name} to be sharded along the batch, got {spec}.")

    def manual(params: Params, given: PyTree) -> None:
        for name, leaf in named_leaves(result_of(trial.run(params, None, *given))).items():
            if not varying_axes(leaf):
                raise Mismatch(f"expected {name} to vary along the batch axis, got a constant.")

    split = NamedSharding(mesh, P("batch"))
    xs = jax.tree.map(
        lambda a: ShapeDtypeStruct(a.shape, a.dtype, sharding=split), (trial.xs, context)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        with checking(cell, "placement on an explicit mesh"):
            jax.eval_shape(sharded, trial.params, xs)
        with checking(cell, "placement inside shard_map"):
            mapped = jax.shard_map(manual, in_specs=(P(), P("batch")), out_specs=None)
            jax.eval_shape(mapped, trial.params, xs)
    with checking(cell, "placement on a device"):
        device = jax.local_devices()[-1]
        x, own = pick((trial.xs, context), np.s_[:, 0])
        state = cell._description.start(
            trial.params, None, jax.device_put(x, device), **own, **trial.shared
        )
        for name, leaf in named_leaves({"initial state": state}).items():
            if leaf.devices() != {device}:
                raise Mismatch(f"expected {name} to be on {device}, got {leaf.devices()}.")


def check_errors(trial: Trial) -> None:
    """Wrong shapes and unknown keywords are refused, even where they would broadcast."""
    cell, params = trial.cell, trial.params
    state, x, given = trial.inputs(np.s_[:, -1])

    def refuses(what: str, params: Params, state: State, x: Any, **context: Any) -> None:
        with checking(cell, "shape errors"):
            try:
                jax.eval_shape(
                    functools.partial(trial.call, context=given | context), params, state, x
                )
            except (ValueError, TypeError):
                return
            raise Mismatch(f"expected a ValueError or TypeError for {what}, got a result.")

    def longer(tree: PyTree, axis: int) -> PyTree:
        return jax.tree.map(lambda leaf: np.repeat(np.atleast_1d(leaf), 2, axis), tree)

    widths = [leaf.shape[-1] for leaf in jax.tree.leaves(x) if leaf.ndim > 1]
    if widths:
        refuses("too many features in x", params, state, longer(x, -1))
    if max(widths, default=0) > 1:
        refuses("one feature in x", params, state, pick(x, np.s_[..., :1]))
    if jax.tree.leaves(state):
        refuses("a state with too many units", params, longer(state, -1), x)
        refuses("a state with too many samples", params, longer(state, 0), x)
    if jax.tree.leaves(params):
        refuses("params of the wrong shapes", longer(params, 0), state, x)
    if "dt" in given:
        refuses("a dt with too many samples", params, state, x, dt=np.ones(BATCH + 1))
    refuses("an unknown keyword", params, state, x, no_such_keyword=1.0)
