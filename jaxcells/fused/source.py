"""The equations of a unit as C++, for both back ends.

No text of the user's gets here. A term is the name of a function from a fixed list and some
integers, and a number is written as its bits.
"""

from collections.abc import Iterator

from jaxcells.cells.equations import UnitEquations


def cell_header(equations: UnitEquations) -> str:
    """`cell.h`. The file that includes it has defined `JC_INLINE` and the functions in `jc`."""
    drives, inputs = equations.drives, equations.inputs
    sizes = {
        "GATES": sum(drive.from_x for drive in drives),
        "DRIVES": len(drives),
        "PARTS": len(inputs["state"]),
        "UNITS": len(inputs["unit"]),
        "TRAINED_UNITS": len(equations.gradients["d_unit"]),
    }
    gates = {
        "x_gate": [drive.gate if drive.from_x else -1 for drive in drives],
        "h_gate": [drive.gate if drive.from_h else -1 for drive in drives],
    }
    given = {name: inputs[name] for name in ("state", "drive", "unit")}
    lines = [
        "#pragma once",
        "namespace cell {",
        *(f"constexpr int {name} = {size};" for name, size in sizes.items()),
        *(
            f"JC_INLINE constexpr int {name}(int d) {{ return "
            + "".join(f"d == {d} ? {gate} : " for d, gate in enumerate(table))
            + "-1; }"
            for name, table in gates.items()
        ),
        *_function("update", equations, given, {"next": equations.next}),
        *_function("pullback", equations, inputs, equations.gradients),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _function(
    name: str, equations: UnitEquations, inputs: dict[str, list[int]], outputs: dict[str, list[int]]
) -> Iterator[str]:
    parameters = [*(f"const V* {array}" for array in inputs), *(f"V* {array}" for array in outputs)]
    yield f"template <class V> JC_INLINE void {name}({', '.join(parameters)}) {{"
    given = {n: f"{array}[{i}]" for array, numbers in inputs.items() for i, n in enumerate(numbers)}
    needed = {number for numbers in outputs.values() for number in numbers}
    for number in reversed(range(len(equations.terms))):
        if number in needed and number not in given:
            needed |= equations.terms[number].operands()
    for number in sorted(needed):
        function, args = equations.terms[number]
        if number in given:
            value = given[number]
        elif function == "number":
            value = f"jc::number<V>({args[0]:#010x}u)"
        else:
            value = f"jc::{function}({', '.join(f'v{arg:d}' for arg in args)})"
        yield f"  const V v{number} = {value};"
    for array, numbers in outputs.items():
        yield from (f"  {array}[{i}] = v{number};" for i, number in enumerate(numbers))
    yield "}"
