"""The names that pickles hold, and what earlier releases stored. No other file knows of them.

A pickle of one of our objects names `jaxcells._restore` and the bare name of a class, so it pins
no module. Up to 0.2.0 it named the module, as a pickle of the class itself still does.
"""

import copyreg
import dataclasses
import enum
import importlib
import inspect
import sys
import types
from typing import cast

import jax
import jax.numpy as jnp

import jaxcells
from jaxcells.analysis.fixed_points import FixedPoints
from jaxcells.cells.activations import WithActivations
from jaxcells.cells.cfc import lecun_tanh
from jaxcells.cells.cornn import CoRNNState
from jaxcells.cells.deltanet import DeltaNetState
from jaxcells.cells.grud import GRUDState
from jaxcells.cells.lem import LEMState
from jaxcells.cells.mamba import MambaState
from jaxcells.cells.xlstm import MLSTMState, SLSTMState
from jaxcells.continuous.cde import CDEState
from jaxcells.continuous.drift import LayerFunction
from jaxcells.continuous.field import FieldFunction
from jaxcells.core import pickling, static
from jaxcells.core.inputs import SizeDict
from jaxcells.core.types import PyTree
from jaxcells.layers.as_cell import AsCell
from jaxcells.layers.stateless import Function
from jaxcells.linalg.ravel import Layout
from jaxcells.ode.events.declared import Event, EventRecord, Jumps
from jaxcells.ode.solution import DenseOutput, Solution, Stats
from jaxcells.ode.status import Cause
from jaxcells.ode.steady import SteadyState

# What pickles hold besides the exported classes.
_UNEXPORTED: tuple[type, ...] = (
    *(CDEState, CoRNNState, DeltaNetState, GRUDState, LEMState, MambaState, MLSTMState, SLSTMState),
    *(DenseOutput, EventRecord, FieldFunction, FixedPoints, Layout, Stats, SteadyState),
    *(LayerFunction, SizeDict, pickling._Named, static._FrozenDict, static._FrozenSparse),
    *(AsCell, Cause, Function),
)


class _TupleSolution:
    """Up to 0.2.0, a solve without events or dense output gave a tuple that had no end."""

    def __new__(cls, ts: jax.Array, ys: PyTree, status: jax.Array, stats: Stats) -> Solution:  # type: ignore[misc]
        def last(saves: jax.Array) -> jax.Array:
            return jnp.take(saves, -1, jnp.ndim(status))

        t_end = jnp.where(status == 0, last(ts), jnp.nan)
        return Solution(ts, ys, status, stats, (), t_end, jax.tree.map(last, ys))


# A line for each class that is moved, renamed or merged: "jaxcells.old.module.OldName": NewClass.
# Pickle calls its `__new__`, and then sets what was stored. If that no longer fits, give a stand-in
# whose `__new__` returns the new object.
MOVED: dict[str, type] = {
    "jaxcells.ode.events.Event": Event,
    "jaxcells.ode.events.EventRecord": EventRecord,
    "jaxcells.ode.events.Jumps": Jumps,
    "jaxcells.ode.extended.DenseOutput": DenseOutput,
    "jaxcells.ode.extended.ExtendedSolution": Solution,
    "jaxcells.ode.status.Solution": _TupleSolution,
    "jaxcells.ode.status.Stats": Stats,
}

_CLASSES: dict[str, type] = {}


def register() -> None:
    """Give every class its name in pickles, and put what has moved where old ones look for it."""
    for path, kind in MOVED.items():
        module, _, name = path.rpartition(".")
        setattr(_module(module), name, kind)
        _CLASSES[name] = kind
    exported = (getattr(jaxcells, name) for name in jaxcells.__all__)
    for kind in (*filter(inspect.isclass, exported), *_UNEXPORTED):
        _CLASSES[kind.__name__] = kind
        copyreg.pickle(kind, _reduce)
    for function in (_restore, lecun_tanh):
        function.__module__, function.__qualname__ = "jaxcells", "_" + function.__name__.lstrip("_")
        setattr(jaxcells, function.__qualname__, function)
    pickling.AFTER_LOADING[:] = _migrate, _fill_in_later_fields


def _module(name: str) -> types.ModuleType:
    """The module, or an empty one in its place if it is gone."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        _module(name.rpartition(".")[0]).__dict__.setdefault("__path__", [])
        return sys.modules.setdefault(name, types.ModuleType(name))


def _reduce(value: object) -> tuple:
    """What pickle would store, with a name in place of the class."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _restore, (kind.__name__, value.value)
    make, args, *state = cast(tuple, value.__reduce_ex__(4))
    return _restore, (kind.__name__, *(args if make is kind else args[1:])), *state


def _restore(name: str, *args: object) -> object:
    if name not in _CLASSES:
        raise ImportError(f"The pickle holds a {name}, which needs a later version of jaxcells.")
    kind = _CLASSES[name]
    return kind.__new__(kind, *args)


def _migrate(layer: object) -> None:
    """0.2.0 kept three options in private fields, out of the way of a subclass's own."""
    stored = vars(layer)
    if isinstance(layer, WithActivations) and (pair := stored.pop("_other_activations", None)):
        for name, function in zip(("activation", "gate_activation"), pair, strict=True):
            if function is not getattr(WithActivations, name):
                stored.setdefault(name, function)
    if isinstance(layer, jaxcells.ODERNNCell):
        stored.pop("_update_first", None)  # If it was true, `update_first` was stored too.


def _fill_in_later_fields(layer: object) -> None:
    """A field that was added since gets its default, unless a subclass overrides it."""
    for field in dataclasses.fields(layer) if dataclasses.is_dataclass(layer) else ():
        if inspect.getattr_static(layer, field.name, dataclasses.MISSING) is not field.default:
            continue
        if callable(field.default_factory):
            vars(layer)[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            vars(layer)[field.name] = field.default
