"""The equations as C++ loops over the units of one sample.

A sum over the units ends a loop, since what reads it must wait for the last unit. So a function
has several stages, and a term that a later stage needs is held in a row of scratch. A pushforward
has the stages of its values once, and those of its tangents for each direction.
"""

from collections.abc import Iterator

from jaxcells.cells.equations import UnitEquations, UnitFunction
from jaxcells.fused.source import definition, header

_SUMMED_OVER_STEPS = "d_unit"
# These end a loop too. With one after another in it, the processor finds too little to do at once.
_SLOW = frozenset({"exp", "expm1", "log", "log1p", "logistic", "tanh"})


def cpu_header(equations: UnitEquations, **functions: UnitFunction) -> str:
    """`cell.h` with these functions."""
    staged = {name: _Stages(function) for name, function in functions.items()}
    lines = [
        "using namespace cpu;",
        "using V = Floats;",
        f"constexpr int HELD = {max(len(stages.held) for stages in staged.values())};",
        *(line for name, stages in staged.items() for line in stages.lines(name)),
    ]
    return header(equations, lines)


class _Stages:
    """The stage in which each term of a function is computed."""

    def __init__(self, function: UnitFunction) -> None:
        self.function, self.given = function, function.given()
        self.operands = {
            n: set() if n in self.given else function.terms[n].operands() for n in function.needed()
        }
        self.sums = {n for n in self.operands if function.terms[n].name == "sum"}
        self.uniform, self.tangents = set[int](), set[int]()  # the first are equal for all units
        for n, operands in self.operands.items():
            if n in self.sums or (n not in self.given and operands <= self.uniform):
                self.uniform.add(n)
            if operands & self.tangents or (n in self.given and _is_tangent(self.given[n][0])):
                self.tangents.add(n)

        self.slow = {n for n in self.operands if function.terms[n].name in _SLOW} - self.uniform
        self.stage: dict[int, int] = {}
        self._as_early_as_possible([n for n in self.operands if n not in self.tangents], 0)
        directed = any(map(_is_tangent, function.inputs))
        self.of_values = max(self.stage.values(), default=0) + 1
        self._as_early_as_possible(sorted(self.tangents), self.of_values)
        self.last = max([self.of_values - (not directed), *self.stage.values()])
        # Results may overwrite the inputs, so they wait for the last stage. Sums over steps do not.
        self.stores = [
            (self.stage[n] if array == _SUMMED_OVER_STEPS else self.last, array, row, n)
            for array, numbers in function.outputs.items()
            for row, n in enumerate(numbers)
        ]
        self.held = self._as_late_as_possible()

    def _as_early_as_possible(self, terms: list[int], first: int) -> None:
        for n in terms:
            ready = max([first, *(self.stage[k] + (k in self.slow) for k in self.operands[n])])
            self.stage[n] = ready + (n in self.sums)

    def _as_late_as_possible(self) -> list[int]:
        """Move each term of a unit to its first reader, so that few are held. Return those."""
        read_in: dict[int, set[int]] = {n: set() for n in self.operands}
        for stage, _, _, n in self.stores:
            read_in[n].add(stage)
        held = []
        for n in reversed(self.operands):
            if n not in self.uniform and n not in self.given:
                limit = self.last if n in self.tangents else self.of_values - 1
                latest = min(limit, min(read_in[n]) - (n in self.slow))
                self.stage[n] = max(self.stage[n], latest)
                held += [n] * (max(read_in[n]) > self.stage[n])
            for operand in self.operands[n]:
                read_in[operand].add(self.stage[n] - (n in self.sums))
        return held

    def lines(self, name: str) -> Iterator[str]:
        """The function."""
        inputs, outputs = self.function.inputs, self.function.outputs
        directed = [array for array in (*inputs, *outputs) if _is_tangent(array)]

        def parameter(array: str) -> str:
            entry = "const " * (array in inputs) + ("bool" if array == "noise" else "float")
            return f"{'Directions' if array in directed else 'Rows'}<{entry}> {array}"

        counts = "int64_t size, " + "int64_t directions, " * bool(directed)
        arrays = ", ".join(map(parameter, (*inputs, *outputs)))
        yield f"JC_INLINE void {name}({counts}V* held, {arrays}) {{"
        for stage in range(self.last + 1):
            if stage == self.of_values:
                yield f"for (; directions--; {', '.join(f'++{array}' for array in directed)}) {{"
            yield from self._stage(stage)
        yield "}" * (1 + bool(directed))

    def _stage(self, stage: int) -> Iterator[str]:
        own = [n for n in self.operands if self.stage[n] == stage and n not in self.given]
        sums = {n: min(self.operands[n]) for n in sorted(self.sums) if self.stage[n] == stage + 1}
        stores = {(array, row): n for at, array, row, n in self.stores if at == stage}
        of_units = [n for n in own if n not in self.uniform]
        read = {*sums.values(), *stores.values()}.union(*(self.operands[n] for n in of_units))

        def held(n: int) -> str:
            return f"held[lanes.index() * HELD + {self.held.index(n)}]"

        yield from (definition(self.function, n) for n in own if n in self.uniform - self.sums)
        yield from (f"V v{n}{{}};" for n in sums)
        yield "for (Lanes lanes(size); lanes; ++lanes) {"
        for n in sorted(read - self.uniform - set(of_units)):
            value = "lanes.load({}[{}])".format(*self.given[n]) if n in self.given else held(n)
            yield f"const V v{n} = {value};"
        yield from (definition(self.function, n) for n in of_units)
        yield from (f"v{n} += lanes.only_units(v{term});" for n, term in sums.items())
        yield from (f"{held(n)} = v{n};" for n in of_units if n in self.held)
        for (array, row), n in stores.items():
            verb = "add" if array == _SUMMED_OVER_STEPS else "store"
            yield f"lanes.{verb}({array}[{row}], v{n});"
        yield "}"
        yield from (f"v{n} = simd::total(v{n});" for n in sums)


def _is_tangent(array: str) -> bool:
    return array.startswith("t_")
