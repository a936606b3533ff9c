"""What the bases that users extend, `GatedCell` and `LinearCell`, have in common."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from jaxcells.cells.base import RNNCellBase
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_count, name_of

_UNDER_CONSTRUCTION: list[int] = []


class _Frozen:
    """Equal cells share a compilation, so one that changed would keep its old results."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _constructing(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_unfinished(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._check_unfinished(name)
        super().__delattr__(name)

    def _check_unfinished(self, name: str) -> None:
        if id(self) not in _UNDER_CONSTRUCTION and not built_in(type(self)):
            raise dataclasses.FrozenInstanceError(
                f"{name_of(self)}: cannot change {name!r}, since a cell is frozen. Make a new one."
            )


def _constructing(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _UNDER_CONSTRUCTION.append(id(self))
        try:
            init(self, *args, **kwargs)
        finally:
            _UNDER_CONSTRUCTION.remove(id(self))

    return __init__


def built_in(kind: type) -> type | None:
    """The finished cell of this library that a class extends, if there is one."""
    ours = next(base for base in kind.__mro__ if base.__module__.startswith("jaxcells.cells."))
    return None if inspect.isabstract(ours) else ours


@dataclasses.dataclass(frozen=True, repr=False)
class Extensible(RNNCellBase, Cell, _Frozen):
    """A cell that a subclass defines by a few public names."""

    gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_count(self, gates=self._gates)
        super().__post_init__()

    def _defined(self, name: str) -> Any:
        """One of those names. A subclass of a finished cell may use it for something else."""
        if (kind := built_in(type(self))) is None:
            return getattr(self, name)
        found = getattr(kind, name)
        return functools.partial(found, self) if inspect.isfunction(found) else found

    @property
    def _gates(self) -> int:
        return self._defined("gates")
