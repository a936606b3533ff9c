"""The equations of a unit as C++, for both back ends.

No text of the user's gets here. A term is the name of a function from a fixed list and some
integers, and a number is written as its bits.
"""

from collections.abc import Iterable, Iterator

from jaxcells.cells.equations import UnitEquations, UnitFunction


def cell_header(equations: UnitEquations) -> str:
    """`cell.h` with functions of one unit, which holds no sum over the units."""
    functions = {"update": equations.update, "pullback": equations.pullback}
    return header(equations, (line for each in functions.items() for line in _of_one_unit(*each)))


def header(equations: UnitEquations, lines: Iterable[str]) -> str:
    """The cell's sizes and then `lines`. `JC_INLINE` and the functions in `jc` are defined."""
    drives, inputs = equations.drives, equations.update.inputs
    sizes = {
        "GATES": sum(drive.from_x for drive in drives),
        "DRIVES": len(drives),
        "PARTS": len(inputs["state"]),
        "UNITS": len(inputs["unit"]),
        "TRAINED_UNITS": equations.trained_rows,
        "NOISES": len(inputs["noise"]),
    }
    gates = {
        "x_gate": [drive.gate if drive.from_x else -1 for drive in drives],
        "h_gate": [drive.gate if drive.from_h else -1 for drive in drives],
    }
    whole = [
        "#pragma once",
        "namespace cell {",
        *(f"constexpr int {name} = {size};" for name, size in sizes.items()),
        *(
            f"JC_INLINE constexpr int {name}(int d) {{ return "
            + "".join(f"d == {d} ? {gate} : " for d, gate in enumerate(table))
            + "-1; }"
            for name, table in gates.items()
        ),
        *lines,
        "}",
    ]
    return "\n".join(whole) + "\n"


def definition(function: UnitFunction, number: int) -> str:
    """The statement that computes a term from earlier ones."""
    name, args = function.terms[number]
    if name == "number":
        return f"const V v{number} = jc::number<V>({args[0]:#010x}u);"
    return f"const V v{number} = jc::{name}({', '.join(f'v{arg:d}' for arg in args)});"


def _of_one_unit(name: str, function: UnitFunction) -> Iterator[str]:
    inputs = (f"const V* {array}" for array in function.inputs if array != "noise")
    parameters = [*inputs, *(f"V* {array}" for array in function.outputs)]
    yield f"template <class V> JC_INLINE void {name}({', '.join(parameters)}) {{"
    given = function.given()
    for number in function.needed():
        if number in given:
            yield "const V v{} = {}[{}];".format(number, *given[number])
        else:
            yield definition(function, number)
    for array, numbers in function.outputs.items():
        yield from (f"{array}[{i}] = v{number};" for i, number in enumerate(numbers))
    yield "}"
