"""`jit`, `vmap`, batching and `Recurrence` must give what the Python loop gave."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.keywords import KEYS
from jaxcells.core.types import Params, PyTree, State
from jaxcells.testing.compare import checking, require_close
from jaxcells.testing.trial import BATCH, STEPS, Trial, pick, quick_jit, result_of


def check_transforms(trial: Trial) -> None:
    """Run the cell in every way, in one compiled program, and compare."""
    cell, call = trial.cell, trial.call

    def whole(params: Params, xs: Array, context: dict[str, Any]) -> PyTree:
        return trial.run(params, None, xs, context)

    def chunks(params: Params, xs: Array, context: dict[str, Any]) -> PyTree:
        def chunk(state: State, part: PyTree) -> PyTree:
            return trial.run(params, state, *part)[::-1]

        halves = jax.tree.map(lambda leaf: jnp.stack(jnp.split(leaf, 2, 1)), (xs, context))
        x, own = pick((xs, context), np.s_[:, 0])
        first = cell._description.start(params, None, x, **own, **trial.shared)
        state, ys = jax.lax.scan(chunk, first, halves)
        return jax.tree.map(lambda y: jnp.concatenate(list(y), 1), ys), state

    one, last, every = (0, -1), np.s_[:, -1], np.s_[:, :]
    looped = result_of((trial.ys, pick(trial.after, last)))
    ways: dict[str, tuple[Any, PyTree, PyTree]] = {
        "jit": (call, trial.inputs(one), trial.result(one)),
        "vmap": (jax.vmap(call, (None, 0, 0, 0)), trial.inputs(last), trial.result(last)),
        f"batch of shape {BATCH, STEPS}": (call, trial.inputs(every), trial.result(every)),
        "scan against a loop": (whole, (trial.xs, trial.context), looped),
        "two chunks against the whole": (chunks, (trial.xs, trial.context), looped),
    }

    def run(params: Params, arguments: dict[str, PyTree]) -> dict[str, PyTree]:
        results = {}
        for name, (function, _, _) in ways.items():
            with checking(cell, name):
                results[name] = result_of(function(params, *arguments[name]))
        return results

    with checking(cell, "jit"):
        results = quick_jit(run)(trial.params, {name: way[1] for name, way in ways.items()})
    for name, (_, _, expected) in ways.items():
        with checking(cell, name):
            require_close(results[name], expected, trial.tolerance)
    if not cell._description.keywords.named.isdisjoint(KEYS):
        with checking(cell, "scan against a loop, with keys"):
            _check_with_keys(trial)


def _check_with_keys(trial: Trial) -> None:
    """Dropout and zoneout are on, and a sequence draws what its steps would."""

    def given(key: Array) -> Trial:
        keys = {"key": key, "sequence_key": jax.random.key(1)}
        return dataclasses.replace(trial, shared=trial.shared | keys)

    key, state, ys = jax.random.key(0), None, []
    for step, own in enumerate(jax.random.split(key, STEPS)):
        inputs = pick((trial.xs, trial.context), np.s_[:, step])
        y, state = jax.device_get(given(own).call(trial.params, state, *inputs))
        ys.append(y)
    looped = jax.tree.map(lambda *steps: np.stack(steps, 1), *ys), state
    scanned = quick_jit(given(key).run)(trial.params, None, trial.xs, trial.context)
    require_close(result_of(scanned), result_of(looped), trial.tolerance)
