"""`kron_matvec` against `numpy.kron`."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxcells as jc

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*INTEGERS, "bfloat16", "float16", "float32", "float64", "complex64", "complex128"]
VIEWS = {"plain": lambda a: a, "transposed": lambda a: a.T, "adjoint": lambda a: a.conj().T}


def dense(factors, x):
    matrix = functools.reduce(np.kron, [np.asarray(a).astype(complex) for a in factors])
    return np.asarray(x).astype(complex) @ matrix.T


def whole_numbers(rng, shape, dtype):
    """Small enough that products are exact, so results can be compared for equality."""
    kind = jnp.dtype(dtype).kind
    real, imaginary = rng.integers(0 if kind == "u" else -2, 3, (2, *shape))
    return (real + 1j * imaginary if kind == "c" else real).astype(jnp.dtype(dtype))


def problem(shapes, batch=(), dtype="float32"):
    rng = np.random.default_rng(0)
    x = whole_numbers(rng, (*batch, np.prod([n for _, n in shapes])), dtype)
    return [whole_numbers(rng, shape, dtype) for shape in shapes], x


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_in_every_dtype(x64, dtype):
    # The first two factors are multiplied out, and the third is applied on its own.
    factors, x = problem([(2, 3), (2, 3), (5, 3)], (2,), dtype)
    stored = {name: [view(a).copy() for a in factors] for name, view in VIEWS.items()}

    def products(stored, x):
        return [jc.kron_matvec([*map(VIEWS[name], stored[name])], x) for name in VIEWS]

    expected = dense(factors, x)
    if x.dtype.kind != "c":
        expected = expected.real.astype(np.int64)
    for y in products(jax.device_put(stored), x) + jax.jit(products)(stored, x):
        np.testing.assert_array_equal(y, expected.astype(x.dtype), strict=True)


def check_in_order(mode, names):
    """Call with each view in turn. For a real dtype the two would be one and the same call."""
    for dtype in ("complex128", "complex64"):
        (a, b), x = problem([(2, 3), (7, 2)], dtype=dtype)
        for view in map(VIEWS.get, names):

            def product(stored, b, x, view=view):
                return jc.kron_matvec([view(stored), b], x)

            stored = a.T.copy()
            y = (jax.jit(product) if mode == "jit" else product)(jax.device_put(stored), b, x)
            np.testing.assert_array_equal(y, dense([view(stored), b], x))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["transposed adjoint", "adjoint transposed"])
@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_either_order_of_calls(mode, order):
    # Only a new process is cold: `jax.clear_caches` leaves the kernel libraries' own caches.
    settings = {
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "JAX_ENABLE_X64": "1",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
    }
    call = f"check_in_order({mode!r}, {order.split()})"
    result = subprocess.run(
        [sys.executable, "-c", f"from tests.linalg.test_kron import check_in_order; {call}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "float32", "complex64", "complex128"])
def test_known_product(x64, dtype):
    a, b, eye = (jnp.asarray(np.array(m), dtype) for m in ([[1, 2]], [[3, 4]], np.eye(2)))
    for view in (VIEWS["transposed"], VIEWS["adjoint"]):
        assert jc.kron_matvec([view(a), b], eye).T.tolist() == [[3, 4], [6, 8]]


@pytest.mark.parametrize(
    ("shapes", "batch"),
    [
        ([(3, 2)], ()),
        ([(2, 2)] * 9, (2,)),
        ([(17, 2), (1, 1), (2, 18), (3, 3)], (2, 1, 3)),
        ([(5, 3), (3, 6), (6, 4), (2, 7)], (2, 3)),
        ([(2, 2), (9, 3)], (0,)),
        ([(0, 2), (17, 3)], (2,)),
        ([(2, 0), (17, 3)], (2,)),
    ],
)
def test_shapes(shapes, batch):
    factors, x = problem(shapes, batch)
    np.testing.assert_array_equal(
        jc.kron_matvec(factors, x), dense(factors, x).real.astype(x.dtype), strict=True
    )


@pytest.mark.parametrize(
    ("first", "second", "promoted"),
    [
        ("float32", "int32", "float32"),
        ("complex64", "bfloat16", "complex64"),
        ("int8", "float16", "float16"),
    ],
)
def test_promotion(first, second, promoted):
    factors, _ = problem([(2, 3), (2, 2)], dtype=first)
    _, x = problem([(2, 3), (2, 2)], dtype=second)
    y = jc.kron_matvec(factors, x)
    assert y.dtype == promoted
    np.testing.assert_array_equal(y, dense(factors, x))


def test_bfloat16_is_rounded_once():
    rng = np.random.default_rng(0)
    *factors, x = (rng.normal(size=s).astype(jnp.bfloat16) for s in [(5, 5)] * 3 + [(125,)])
    y = np.asarray(jc.kron_matvec(factors, x), float)
    np.testing.assert_allclose(y, dense(factors, x).real, rtol=2.0**-8, atol=1e-5)


def test_precision_is_highest_and_intermediates_are_small():
    factors, x = problem([(50, 1), (1, 50)])
    text = jax.jit(jc.kron_matvec).lower(factors, x).as_text()
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") == 2
    assert "50x50" not in text


def test_derivatives():
    factors, x = problem([(2, 3), (2, 2), (5, 3)])

    @jax.jit
    def both(factors, x):
        return [mode(jc.kron_matvec, (0, 1))(factors, x) for mode in (jax.jacfwd, jax.jacrev)]

    for by_factors, by_x in both(factors, x):
        np.testing.assert_array_equal(by_x, functools.reduce(np.kron, factors))
        for k, factor in enumerate(factors):
            for i, j in np.ndindex(factor.shape):
                unit = np.zeros_like(factor)
                unit[i, j] = 1
                expected = dense([*factors[:k], unit, *factors[k + 1 :]], x)
                np.testing.assert_array_equal(np.asarray(by_factors[k])[:, i, j], expected)


def test_follows_the_device_of_x():
    factors, x = problem([(2, 3), (9, 2)])
    y = jc.kron_matvec([*map(jnp.asarray, factors)], jax.device_put(x, jax.devices()[2]))
    assert y.devices() == {jax.devices()[2]}


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Auto, jax.P("a")),
        (AxisType.Explicit, jax.P("a")),
        (AxisType.Explicit, jax.P("a", "b")),
    ],
)
def test_follows_the_sharding_of_x(kind, spec):
    factors, x = problem([(2, 6), (9, 4)], (4,))
    sharding = NamedSharding(jax.make_mesh((2, 2), ("a", "b"), (kind, kind)), spec)
    y = jc.kron_matvec(factors, jax.device_put(x, sharding))
    assert y.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(y, dense(factors, x))


def test_sharded_factor_and_a_result_that_cannot_be_split():
    (a, b), x = problem([(3, 2), (3, 2)], (4,))
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Explicit,))
    split = functools.partial(jax.device_put, device=NamedSharding(mesh, jax.P(None, "a")))
    np.testing.assert_array_equal(jc.kron_matvec([split(a), b], split(x)), dense([a, b], x))


def test_inside_shard_map():
    factors, x = problem([(2, 6), (9, 4)], (4,))
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    y = jax.jit(jax.shard_map(jc.kron_matvec, mesh=mesh, **specs))(factors, x)
    np.testing.assert_array_equal(y, dense(factors, x))


@pytest.mark.parametrize(
    ("factors", "x", "error", "message"),
    [
        (np.eye(2), np.ones(2), TypeError, "list or tuple of matrices, got ndarray"),
        ([], np.ones(1), ValueError, "at least one factor"),
        ([[[1.0]]], np.ones(1), TypeError, r"factors\[0\] must be an array, got list"),
        ([np.eye(2), np.ones(2)], np.ones(4), ValueError, r"factors\[1\] to be a matrix.*\(2,\)"),
        ([np.eye(2)], [1.0, 2.0], TypeError, "x must be an array"),
        ([np.ones((2, 3))] * 2, np.ones((9, 4)), ValueError, r"\(\*batch, 9\).*got \(9, 4\)"),
        ([np.eye(1)], np.ones(()), ValueError, r"\(\*batch, 1\).*got \(\)"),
    ],
)
def test_bad_input(factors, x, error, message):
    with pytest.raises(error, match=message):
        jc.kron_matvec(factors, x)
