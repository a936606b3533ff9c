"""The public names, with those of their options and members that the manual shows."""

import collections
import importlib
import inspect
import re
from pathlib import Path

from jaxcells.analysis.fixed_points import FixedPoints
from jaxcells.ode.events.declared import EventRecord
from jaxcells.ode.status import Stats
from jaxcells.ode.steady import SteadyState

RECORD = Path(__file__).with_name("interface.txt")
INTEROP = [f"jaxcells.interop.{name}" for name in ("flax", "torch", "onnx", "keras", "diffrax")]
MODULES = ["jaxcells", "jaxcells.testing", *INTEROP]
# Users get these back, but never need to import them.
RESULTS = (Stats, FixedPoints, SteadyState, EventRecord)


def offered(module):
    """For each public name, its options as `option=` and its members as `.member`."""
    imported = importlib.import_module(module)
    objects = {name: getattr(imported, name) for name in imported.__all__}
    if module == "jaxcells":
        objects |= {result.__name__: result for result in RESULTS}
    return {f"{module}:{name}": _words(value) for name, value in objects.items()}


def _words(value):
    functions, members = [value], []
    if isinstance(value, type):
        ours = [base for base in value.__mro__ if base.__module__.startswith("jaxcells")]
        members = [name for base in ours for name in (*vars(base), *inspect.get_annotations(base))]
        members += getattr(value, "__members__", ())
        functions = [vars(base).get(name) for base in ours for name in ("__init__", "__call__")]
    options = [
        parameter.name
        for function in filter(None, functions)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is not parameter.empty or parameter.kind is parameter.KEYWORD_ONLY
    ]
    words = {f"{name}=" for name in options} | {f".{name}" for name in members}
    return {word for word in words if not word.startswith(("_", "._"))}


def shown():
    """Every `option=` and `.member` in the manual."""
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    named = re.findall(r"`(\w+)[`(]|def (\w+)", text)
    spelt = {form for pair in named for form in (f"{''.join(pair)}=", f".{''.join(pair)}")}
    return spelt | set(re.findall(r"\w+=", text)) | set(re.findall(r"\.\w+", text))


def recorded():
    """The words of each name, which may have several lines."""
    words = collections.defaultdict(set)
    for name, *rest in map(str.split, RECORD.read_text().splitlines()):
        words[name].update(rest)
    return dict(words)
