"""The public names and their signatures, as plain data."""

import enum
import importlib
import inspect
from pathlib import Path

from jaxcells.analysis.fixed_points import FixedPoints
from jaxcells.ode.events import EventRecord
from jaxcells.ode.status import Solution, Stats
from jaxcells.ode.steady import SteadyState

SNAPSHOT = Path(__file__).with_name("interface.json")
INTEROP = [f"jaxcells.interop.{name}" for name in ("flax", "torch", "onnx", "keras", "diffrax")]
MODULES = ["jaxcells", "jaxcells.testing", *INTEROP]
# Users get these back, but never need to import them.
RESULTS = (Solution, Stats, FixedPoints, SteadyState, EventRecord)


def interface_of(module):
    """Each public name of a module, and each public member of its classes."""
    imported = importlib.import_module(module)
    objects = {name: getattr(imported, name) for name in imported.__all__}
    if module == "jaxcells":
        objects |= {f"({result.__name__})": result for result in RESULTS}
    entries = {}
    for name, value in objects.items():
        if isinstance(value, enum.EnumType):
            entries |= {f"{name}.{member.name}": member.value for member in value}
            continue
        entries[name] = _parameters(value)
        for base in reversed(value.__mro__) if isinstance(value, type) else ():
            for member, code in (
                vars(base).items() if base.__module__.startswith("jaxcells") else ()
            ):
                public = member == "__call__" or not member.startswith("_")
                if (
                    public
                    and member != "setup"
                    and (inspect.isfunction(code) or isinstance(code, property))
                ):
                    entries[f"{name}.{member}"] = _parameters(code)
    return entries


def _parameters(value):
    """The parameters as text, or None for what is not called."""
    if isinstance(value, property) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    found = []
    for p in inspect.signature(value).parameters.values():
        if p.name in ("parent", "name") and value.__name__.startswith("Linen"):
            continue  # Flax adds these, and may change them.
        mark = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: "keyword "}.get(
            p.kind, ""
        )
        default = (
            ""
            if p.default is p.empty
            else f"={getattr(p.default, '__name__', None) or repr(p.default)}"
        )
        found.append(mark + p.name + default)
    return found


def still_accepts(old, new):
    """Whether every call that the `old` parameters took means the same with the `new` ones."""
    if not isinstance(old, list) or not isinstance(new, list):
        return old == new
    before, after = (
        [p for p in each if not p.startswith(("keyword ", "**"))] for each in (old, new)
    )
    optional = all("=" in p or p.startswith("*") for p in set(new) - set(old))
    return set(old) <= set(new) and after[: len(before)] == before and optional
