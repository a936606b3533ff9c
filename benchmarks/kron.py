"""`kron_matvec` against the dense product at 4096 units: python -m benchmarks.kron"""

import functools

import jax
import numpy as np

import jaxcells as jc
from benchmarks import timing

UNITS = 4096
FACTORS = ((12, 2), (4, 8), (2, 64))  # how many, and their size
BATCHES = (1, 32)


@jax.jit
def by_rows(matrix, x):
    """The product with a matrix that is already formed."""
    return x @ matrix.T


@jax.jit
def by_columns(transposed, x):
    """The same, with the matrix stored transposed."""
    return x @ transposed


def normal(rng, shape, dtype):
    """Real or complex normal numbers."""
    real, imaginary = rng.normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def rows(count, size, dtype):
    """One row of the table for each batch size. The dense product gets its faster layout."""
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(normal(rng, (size, size), dtype))[0] for _ in range(count)]
    matrix = functools.reduce(lambda right, left: np.kron(left, right), factors[::-1])
    factors, matrix, transposed = jax.device_put((factors, matrix, matrix.T.copy()))
    kron = jax.jit(jc.kron_matvec)
    for batch in BATCHES:
        x = jax.device_put(normal(rng, (batch, UNITS), dtype))
        np.testing.assert_allclose(kron(factors, x), by_rows(matrix, x), atol=1e-4)
        calls = {
            "kron": functools.partial(kron, factors, x),
            "rows": functools.partial(by_rows, matrix, x),
            "columns": functools.partial(by_columns, transposed, x),
        }
        # In turns, the dense products empty the processor's caches. Repeated, they stay warm.
        in_turns = timing.medians(calls, budget=0.4)
        repeated = {name: timing.medians({0: call}, budget=0.1)[0] for name, call in calls.items()}
        yield f"{count} of {size}×{size}", dtype, batch, *compared(in_turns), *compared(repeated)


def compared(times):
    """The time of `kron_matvec`, and its speed over the dense product."""
    dense, kron = min(times["rows"], times["columns"]), times["kron"]
    return timing.milliseconds(kron), f"{dense / kron:.1f}×"


def main():
    """Print the table."""
    results = [
        row for dtype in ("float32", "complex64") for case in FACTORS for row in rows(*case, dtype)
    ]
    print(timing.environment(), end="\n\n")
    header = "factors", "dtype", "batch", "in turns, ms", "speed", "repeated, ms", "speed"
    print(timing.table(header, results))


if __name__ == "__main__":
    main()
