"""A problem's equations in CasADi, compiled to C."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import casadi
import numpy as np
from scipy import sparse

from benchmarks.stiff.problems import Problem

SCALAR = 200  # The most states written out one by one. At 1,000 that compiles ten times slower.

# Called as `LEVEL SOURCE -o OBJECT`. CasADi writes the same C anew for every tolerance.
_CACHING_COMPILER = """
kept="$(cksum < "$2" | tr ' ' -).o"
[ -f "$kept" ] || ${CC:-cc} "$1" -march=native -fPIC -c "$2" -o "$kept" || exit
cp "$kept" "$4"
"""


class System(NamedTuple):
    """The equations as CasADi's integrators take them. Their state is `y[order]`."""

    dae: dict[str, Any]
    order: np.ndarray
    y0: np.ndarray
    constants: np.ndarray


@functools.cache
def system(problem: Problem, ordering: str) -> System:
    """The problem with its states in the order "given", "narrow" or "minimum degree"."""
    size, (constants,) = problem.y0.size, problem.args
    order = _order(problem, ordering)
    kind = casadi.SX if size <= SCALAR else casadi.MX
    t, x, p = kind.sym("t"), kind.sym("x", size), kind.sym("p", constants.size)
    ode = problem.symbolic(casadi.vcat, t, x[np.argsort(order).tolist()], (p,))[order.tolist()]
    return System({"t": t, "x": x, "p": p, "ode": ode}, order, problem.y0[order], constants)


@functools.cache
def callbacks(problem: Problem) -> tuple[Callable[..., Any], Callable[..., Any], sparse.csc_array]:
    """In the narrow order: f(t, y), the Jacobian's non-zeros, and their pattern.

    Each function overwrites the array that it returned before.
    """
    dae, _, _, constants = system(problem, "narrow")
    jacobian = casadi.jacobian(dae["ode"], dae["x"])
    starts, rows = jacobian.sparsity().get_ccs()
    pattern = sparse.csc_array((np.ones(len(rows)), rows, starts), jacobian.shape)
    return _callback(dae, dae["ode"], constants), _callback(dae, jacobian, constants), pattern


@contextlib.contextmanager
def jit(dae: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The options that compile whatever is built in this context, in a temporary folder."""
    # Loops gain from vectorising. Straight-line code only takes far longer to compile.
    level = "-O1" if isinstance(dae["x"], casadi.SX) else "-O3"
    compiler = {"compiler": f"sh compile.sh {level}", "compiler_setup": "", "cleanup": False}
    with contextlib.chdir(_folder().name):
        yield {
            "jit": True,
            "compiler": "shell",
            "jit_options": compiler,
            "jit_temp_suffix": False,
            "jit_cleanup": False,
        }


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "compile.sh").write_text(_CACHING_COMPILER)
    return folder


def _order(problem: Problem, ordering: str) -> np.ndarray:
    if ordering == "narrow":
        return problem.grid.narrow
    if ordering == "minimum degree":
        pattern = problem.grid.sparsity
        structure = pattern.indptr.tolist(), pattern.indices.tolist()
        return np.array(casadi.Sparsity(*pattern.shape, *structure).amd())
    return np.arange(problem.y0.size)


def _callback(dae: dict[str, Any], output: Any, constants: np.ndarray) -> Callable[..., Any]:
    with jit(dae) as options:
        function = casadi.Function("f", [dae["t"], dae["x"], dae["p"]], [output], options)
    # A buffer spares the conversions of an ordinary call, which cost more than the equations.
    buffer, evaluate = function.buffer()
    time, state, result = np.empty(1), np.empty(dae["x"].numel()), np.empty(output.nnz())
    for index, array in enumerate((time, state, constants)):
        buffer.set_arg(index, memoryview(array))
    buffer.set_res(0, memoryview(result))

    def call(t: float, y: np.ndarray, _alive: Any = buffer) -> np.ndarray:
        time[0], state[:] = t, y
        evaluate()
        return result

    return call
