"""Dtypes, placement and errors. Tracing shows these, so next to nothing is compiled."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcells._jax.values import is_inexact
from jaxcells.core.layer import setup
from jaxcells.core.placement import is_complex, real_dtype, varying_axes
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.layers.recurrence import Recurrence
from jaxcells.testing.compare import Mismatch, checking, named_leaves
from jaxcells.testing.trial import BATCH, Trial, result_of


def check_dtypes(trial: Trial) -> None:
    """Params have the dtype asked for, and results the promotion of params and input."""
    cell, shape = trial.cell, trial.xs[:, 0].shape
    # No complex type has 16 bits, so a complex cell may compute in 32.
    has_complex = any(map(is_complex, jax.tree.leaves((trial.params, trial.after, trial.ys))))

    def require(tree: PyTree, dtype: DType) -> None:
        allowed = [dtype, jnp.float32] if has_complex and dtype == jnp.bfloat16 else [dtype]
        for name, leaf in named_leaves(tree).items():
            if is_inexact(leaf) and real_dtype(leaf.dtype) not in allowed:
                raise Mismatch(
                    f"expected {name} to have the precision of {jnp.dtype(dtype)}, "
                    f"got {leaf.dtype}."
                )

    def run(dtype: DType, inputs: list[tuple[DType, DType]]) -> None:
        with checking(cell, f"dtypes, with {jnp.dtype(dtype)} params"):
            params, state = setup(jax.random.key(0), cell, dtype)
            require({"params": params, "initial state": state}, dtype)
        for given, expected in inputs:
            with checking(cell, f"dtypes, with {jnp.dtype(dtype)} params and {jnp.dtype(given)} x"):
                require(result_of(cell(params, state, jnp.zeros(shape, given))), expected)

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
    cell, rnn = trial.cell, Recurrence(trial.cell)
    mesh = AbstractMesh((BATCH,), ("batch",), axis_types=(AxisType.Explicit,))

    def sharded(params: Params, xs: Array) -> None:
        for name, leaf in named_leaves(result_of(rnn(params, None, xs))).items():
            if (spec := jax.typeof(leaf).sharding.spec)[0] != "batch":
                raise Mismatch(f"expected {name} to be sharded along the batch, got {spec}.")

    def manual(params: Params, xs: Array) -> None:
        for name, leaf in named_leaves(result_of(rnn(params, None, xs))).items():
            if not varying_axes(leaf):
                raise Mismatch(f"expected {name} to vary along the batch axis, got a constant.")

    xs = ShapeDtypeStruct(trial.xs.shape, trial.xs.dtype, sharding=NamedSharding(mesh, P("batch")))
    with jax.sharding.use_abstract_mesh(mesh):
        with checking(cell, "placement on an explicit mesh"):
            jax.eval_shape(sharded, trial.params, xs)
        with checking(cell, "placement inside shard_map"):
            mapped = jax.shard_map(manual, in_specs=(P(), P("batch")), out_specs=None)
            jax.eval_shape(mapped, trial.params, xs)
    with checking(cell, "placement on a device"):
        device = jax.local_devices()[-1]
        state = cell.init_state(trial.params, jax.device_put(trial.xs[:, 0], device))
        for name, leaf in named_leaves({"initial state": state}).items():
            if leaf.devices() != {device}:
                raise Mismatch(f"expected {name} to be on {device}, got {leaf.devices()}.")


def check_errors(trial: Trial) -> None:
    """Wrong shapes and unknown keywords are refused, even where they would broadcast."""
    cell, params = trial.cell, trial.params
    state, x, _ = trial.inputs(np.s_[:, -1])

    def refuses(what: str, params: Params, state: State, x: Any, **context: Any) -> None:
        with checking(cell, "shape errors"):
            try:
                jax.eval_shape(functools.partial(cell, **context), params, state, x)
            except (ValueError, TypeError):
                return
            raise Mismatch(f"expected a ValueError or TypeError for {what}, got a result.")

    def longer(tree: PyTree, axis: int) -> PyTree:
        return jax.tree.map(lambda leaf: np.repeat(np.atleast_1d(leaf), 2, axis), tree)

    refuses("too many features in x", params, state, longer(x, -1))
    if x.shape[-1] > 1:
        refuses("one feature in x", params, state, x[:, :1])
    if jax.tree.leaves(state):
        refuses("a state with too many units", params, longer(state, -1), x)
        refuses("a state with too many samples", params, longer(state, 0), x)
    if jax.tree.leaves(params):
        refuses("params of the wrong shapes", longer(params, 0), state, x)
    if trial.context:
        refuses("a dt with too many samples", params, state, x, dt=np.ones(BATCH + 1))
    refuses("an unknown keyword", params, state, x, no_such_keyword=1.0)
