"""Which keywords of a call reach which layer."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from jaxcells.core.types import PyTree

Context: TypeAlias = dict[str, PyTree]

# A `key` is new at every step of a sequence, and a `sequence_key` is the same at all of them.
KEYS = "key", "sequence_key"

# Of difflib's ratio. "lenghts" and "reset" are above it; any lower, and "task" would be "mask".
_MISSPELT_FROM = 0.8


@dataclasses.dataclass(frozen=True)
class Keywords:
    """The keywords that a layer takes."""

    named: frozenset[str] = frozenset()
    any_other: bool = False  # as a `**context` does that has no layer to pass them on to
    # A layer inside takes these, but the method around it has no parameter to receive them.
    blocked: frozenset[str] = frozenset()
    # Those of `named` that it is not handed in a call with `times`, since they then go with these.
    unless_times: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, kind: type, methods: tuple[str, ...], inner: Sequence["Keywords"], leading: int = 4
    ) -> "Keywords":
        """Those of a class whose call runs through `methods` in turn, and then to `inner`.

        They follow so many `leading` parameters: by default `(self, params, state, x)`.
        """
        own, passes_on = _along(kind, methods, leading)
        if not inner:
            return own
        held = functools.reduce(Keywords.joined, inner)
        if passes_on:
            return held.joined(dataclasses.replace(own, any_other=False))
        # The solver offers `t` to every right-hand side, so nobody has asked for it.
        blocked = (own.blocked | held.named | held.blocked) - own.named - {"t"}
        blocked -= held.unless_times
        return cls(own.named, blocked=blocked)

    def __contains__(self, name: str) -> bool:
        return self.any_other or name in self.named

    def __bool__(self) -> bool:
        return self.any_other or bool(self.named)

    def asks_for(self, name: str) -> bool:
        """Whether it, or a layer inside it, names the keyword."""
        return name in self.named or name in self.blocked

    def joined(self, other: "Keywords") -> "Keywords":
        """Those of two layers together."""
        any_other = self.any_other or other.any_other
        named, blocked = self.named | other.named, self.blocked | other.blocked
        unless_times = frozenset(
            name
            for name in self.unless_times | other.unless_times
            if all(name in each.unless_times or name not in each for each in (self, other))
        )
        return Keywords(named, any_other, blocked, unless_times)

    def changed(self, add: Iterable[str] = (), remove: Iterable[str] = ()) -> "Keywords":
        """With so many more names, and so many fewer."""
        return dataclasses.replace(self, named=self.named.difference(remove).union(add))

    def taken(self, owner: object, context: Context) -> Context:
        """The part of `context` that a container hands to the layer. None counts as not given."""
        given = {name: value for name, value in context.items() if value is not None}
        if lost := sorted(self.blocked & given.keys()):
            raise TypeError(
                f"{owner!r} got the keyword {lost[0]!r}, which a layer inside it takes and would "
                f"not receive. Expected every layer around that one to have a parameter "
                f"{lost[0]!r} or **context, and to pass it on."
            )
        withheld = self.unless_times if "times" in given else ()
        return {name: given[name] for name in given if name in self and name not in withheld}

    def checked(self, owner: object, context: Context) -> Context:
        """What has reached the layer itself, refusing any keyword but a key that nothing takes."""
        given = {name: value for name, value in context.items() if value is not None}
        for name in given.keys() - self.named - self.blocked - {*KEYS}:
            if not self.any_other:
                names = ", ".join(sorted(self.named))
                expected = f"only {names}" if names else "no keywords"
                raise TypeError(f"{owner!r} got the keyword {name!r}, but takes {expected}.")
            # Or one layer with a `**context` would hide a typing error from all the others.
            if meant := difflib.get_close_matches(name, self.named, 1, _MISSPELT_FROM):
                raise TypeError(
                    f"{owner!r} got the keyword {name!r}; expected {meant[0]!r}. If it is meant "
                    "for a layer's **context, make it a keyword-only parameter of that layer."
                )
        return {name: given[name] for name in given if name in self or name in self.blocked}


@functools.cache
def keywords_of(method: Callable[..., object]) -> frozenset[str]:
    """The keyword-only parameters of a function."""
    parameters = inspect.signature(method).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


@functools.lru_cache(256)
def _along(kind: type, methods: tuple[str, ...], leading: int) -> tuple[Keywords, bool]:
    """What those methods take, and whether each of them has a `**context`."""
    named, blocked, reached = set[str](), set[str](), True
    for name in methods:
        # An override with a `**context` may pass it to `super()`, so what that names counts too.
        passed, versions = reached, [vars(b)[name] for b in kind.__mro__ if name in vars(b)]
        for method in filter(inspect.isfunction, versions):
            names, has_rest = _parameters(method, leading)
            if passed or not reached:
                (named if passed else blocked).update(names)
            passed &= has_rest
        reached &= inspect.isfunction(versions[0]) and _parameters(versions[0], leading)[1]
    return Keywords(frozenset(named), reached, frozenset(blocked - named)), reached


def _parameters(method: Callable[..., object], leading: int) -> tuple[set[str], bool]:
    """The names after the `leading` ones, and whether there is a `**context`."""
    all_of = list(inspect.signature(method).parameters.values())
    later = {p.name for p in all_of[leading:] if p.kind is p.POSITIONAL_OR_KEYWORD}
    return later | keywords_of(method), any(p.kind is p.VAR_KEYWORD for p in all_of)
