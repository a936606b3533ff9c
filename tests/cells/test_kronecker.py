"""What is particular to `KroneckerCell`: factors, the penalty, modReLU and the complex state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.conformance.cases.kronecker import equations

KEY = jax.random.key(0)


def shapes_of(cell, dtype=jnp.float32):
    return jax.eval_shape(lambda: jc.setup(KEY, cell, dtype))


def random_params(cell, dtype=np.float32):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda p: rng.normal(size=p.shape).astype(dtype), shapes_of(cell)[0])


def factors_of(params):
    names = sorted(name[:-5] for name in params if name.startswith("weight_hh"))[::2]
    return [
        np.array(params[f"{n}_real"], float) + 1j * np.array(params[f"{n}_imag"], float)
        for n in names
    ]


@pytest.mark.parametrize(
    ("units", "sizes"), [(1, [1]), (7, [7]), (9, [3, 3]), (60, [2, 2, 3, 5]), (4096, [2] * 12)]
)
def test_default_factors_are_prime(units, sizes):
    params, _ = shapes_of(jc.KroneckerCell(2, units, use_bias=False))
    assert len(params) == 3 + 2 * len(sizes)
    assert [len(params[f"weight_hh_{k}_real"]) for k in range(len(sizes))] == sizes
    assert params["weight_ho"].shape == (units, 2 * units)


def test_stored_format():
    cell = jc.KroneckerCell(2, 12, factor_sizes=[4, 3], output_size=5, train_state=True)
    assert hash(cell) == hash(eval(repr(cell), vars(jc)))
    params, state = shapes_of(cell)
    pairs = {
        "weight_ih": (12, 2),
        "weight_hh_0": (4, 4),
        "weight_hh_1": (3, 3),
        "hidden_state": (12,),
    }
    expected = {
        f"{name}_{part}": shape for name, shape in pairs.items() for part in ("real", "imag")
    }
    expected |= {"bias": (12,), "weight_ho": (5, 24), "bias_ho": (5,)}
    assert jax.tree.map(jnp.shape, params) == expected
    assert state is None


@pytest.mark.slow
def test_starts_unitary_and_keeps_the_norm():
    cell = jc.KroneckerCell(2, 6)
    params = jax.jit(cell.init)(KEY)
    for u in factors_of(params):
        np.testing.assert_allclose(u.conj().T @ u, np.eye(len(u)), atol=1e-6)
        assert np.abs(u.imag).max() > 0.1
    assert cell.penalty(params) < 1e-11
    h = np.arange(6, dtype=np.complex64) + 1j
    _, new = cell(params, h, np.zeros(2, np.float32))
    np.testing.assert_allclose(np.linalg.norm(new), np.linalg.norm(h), rtol=1e-6)


def test_initialisers():
    constant = jax.nn.initializers.constant
    options = {
        "init_weight": constant(1),
        "init_recurrent_weight": constant(2),
        "init_bias": constant(3),
    }
    params = jax.jit(jc.KroneckerCell(2, 2, **options).init)(KEY)
    assert {name: np.unique(value).item() for name, value in params.items()} == {
        "weight_ih_real": 1,
        "weight_ih_imag": 1,
        "weight_ho": 1,
        "weight_hh_0_real": 2,
        "weight_hh_0_imag": 0,
        "bias": 3,
        "bias_ho": 3,
    }


def test_penalty_and_its_gradient(x64):
    cell = jc.KroneckerCell(2, 6)
    params = random_params(cell, float)
    value, gradient = jax.jit(jax.value_and_grad(cell.penalty))(params)
    errors = [(u, u.conj().T @ u - np.eye(len(u))) for u in factors_of(params)]
    np.testing.assert_allclose(value, sum(np.linalg.norm(e) ** 2 for _, e in errors), rtol=1e-12)
    for got, (u, error) in zip(factors_of(gradient), errors, strict=True):
        np.testing.assert_allclose(got, 4 * u @ error, rtol=1e-12)
    with pytest.raises(ValueError, match="KroneckerCell: expected params"):
        cell.penalty({"cell": params})


def test_sequence_from_a_trained_state_with_unequal_factors(x64):
    cell = jc.KroneckerCell(2, 30, factor_sizes=(3, 2, 5), output_size=3, train_state=True)
    params = random_params(cell, float)
    params["bias"] = 10 * params["bias"]
    xs = np.random.default_rng(1).normal(size=(3, 2))
    ys, state = jc.Recurrence(cell)(params, None, xs)
    h, cut_off = params["hidden_state_real"] + 1j * params["hidden_state_imag"], 0
    for x, got in zip(xs, np.asarray(ys), strict=True):
        y, h = equations(params, h, x)
        cut_off += np.sum(h == 0)
        np.testing.assert_allclose(got, y, rtol=1e-10)
    np.testing.assert_allclose(state, h, rtol=1e-10)
    assert cut_off > 0


@pytest.mark.parametrize(
    ("dtype", "real", "complex_"),
    [
        ("bfloat16", "bfloat16", "complex64"),
        ("float16", "float16", "complex64"),
        ("float32", "float32", "complex64"),
        ("float64", "float64", "complex128"),
        ("complex64", "float32", "complex64"),
    ],
)
def test_dtypes(x64, dtype, real, complex_):
    cell = jc.KroneckerCell(2, 4)
    params, state = shapes_of(cell, dtype)
    y, new = jax.eval_shape(cell, params, state, jax.ShapeDtypeStruct((3, 2), real))
    penalty = jax.eval_shape(cell.penalty, params)
    assert {leaf.dtype.name for leaf in [*params.values(), y, penalty]} == {real}
    assert state.dtype == new.dtype == complex_


def test_complex_input():
    cell = jc.KroneckerCell(2, 4)
    params, x = random_params(cell), np.array([1 + 2j, -1j], np.complex64)
    for got, expected in zip(cell(params, None, x), equations(params, np.zeros(4), x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


@jax.jit
def mod_relu_derivatives(parts, bias):
    """One unit with U = 0 and W = (1, i), so that z is the input."""
    cell = jc.KroneckerCell(2, 1, output_size=2)
    params = jax.tree.map(jnp.zeros_like, shapes_of(cell)[0])
    params |= {
        "weight_ih_real": jnp.eye(1, 2),
        "weight_ih_imag": jnp.eye(1, 2, 1),
        "weight_ho": jnp.eye(2),
    }

    def f(v):
        return cell(params | {"bias": v[2:]}, None, v[:2])[0]

    v = jnp.append(parts, bias)
    return f(v), jax.jacfwd(f)(v), jax.jacrev(f)(v), jax.hessian(f)(v), jax.jacrev(jax.jacrev(f))(v)


@pytest.mark.parametrize("bias", [-0.5, 0.0, 0.5])
def test_mod_relu_at_zero(bias):
    value, forward, reverse, *second = mod_relu_derivatives(np.zeros(2, np.float32), bias)
    np.testing.assert_array_equal(value, 0)
    np.testing.assert_array_equal([forward, reverse], [np.eye(2, 3) * (bias >= 0)] * 2)
    np.testing.assert_array_equal(second, 0)


@pytest.mark.parametrize("bias", [-0.5, 0.0, 0.5])
def test_mod_relu_is_finite_at_every_scale(bias):
    for power in range(-40, 36):
        results = mod_relu_derivatives(np.float32([3 * 10.0**power, -4 * 10.0**power]), bias)
        assert all(np.isfinite(result).all() for result in results), power
        if power >= -12:
            expected = max(0, 5 * 10.0**power + bias) * np.array([0.6, -0.8])
            np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=1e-7)


def test_mod_relu_passes_nan_on():
    assert np.isnan(mod_relu_derivatives(np.float32([np.nan, 0]), -0.5)[0]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"factor_sizes": (2, 2)}, ValueError, r"product is hidden_size, 6, got \(2, 2\)"),
        ({"factor_sizes": ()}, ValueError, "one or more factor_sizes"),
        ({"factor_sizes": (-2, -3)}, ValueError, r"factor_sizes\[0\] must be a positive integer"),
        ({"factor_sizes": (2, 3.0)}, TypeError, r"factor_sizes\[1\] must be a positive integer"),
        ({"factor_sizes": 6}, TypeError, "tuple of integers, got 6"),
        ({"output_size": 0}, ValueError, "output_size must be a positive integer"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jc.KroneckerCell(2, 6, **options)
