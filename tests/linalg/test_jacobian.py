"""`jacobian`, against matrices written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.linalg.sparse.colouring import colours_of
from jaxcells.linalg.sparse.pattern import Pattern


def jacobian(f, x, **options):
    return jax.jit(lambda x: jc.jacobian(f, x, **options))(x)


@pytest.mark.parametrize("chunk_size", [None, 1, 4, 50])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_random_sparse_function(chunk_size, sparse):
    rng = np.random.default_rng(chunk_size or 0)
    weights, x = rng.normal(size=(7, 11)) * (rng.random((7, 11)) < 0.3), rng.normal(size=11)
    pattern = weights != 0 if sparse else None
    got = jacobian(lambda x: jnp.sin(weights @ x), x, chunk_size=chunk_size, sparsity=pattern)
    assert_allclose(got, np.cos(weights @ x)[:, None] * weights, atol=1e-5)


def test_the_order_of_pytrees_and_complex_values():
    got = jacobian(lambda x: (x["b"] * x["a"].conj(), x["b"] ** 2), {"b": 3.0, "a": 1 + 2j})
    assert_allclose(got, [[3, 1, 0], [0, 6, 0], [0, -2, -3]])


@pytest.mark.parametrize("scale", [1, 1e-3], ids=["like the others", "in a small row"])
def test_a_missed_entry_makes_its_row_nan(scale):
    matrix = np.array([[1, 0, 0], [0, scale, scale], [0, 0, 3]], np.float32)
    got = jacobian(lambda x: matrix @ x, np.ones(3), sparsity=np.eye(3, dtype=bool))
    assert np.isnan(got[1]).all()
    assert_allclose(got[::2], matrix[::2])


def test_colours_share_no_row_and_a_band_needs_only_its_width():
    for seed in range(20):
        mask = np.random.default_rng(seed).random((15, 20)) < 0.15
        colours = colours_of(Pattern.of("test", "mask", mask, mask.shape))
        assert all(len(set(colours[row])) == row.sum() for row in mask)
    band = np.abs(np.subtract.outer(np.arange(30), np.arange(30))) <= 2
    assert colours_of(Pattern.of("test", "band", band, band.shape)).max() + 1 == 5


def test_refusals():
    x = jnp.ones(2)
    with pytest.raises(TypeError, match="floating or complex"):
        jc.jacobian(jnp.sin, jnp.arange(2))
    with pytest.raises(ValueError, match="chunk_size"):
        jc.jacobian(jnp.sin, x, chunk_size=0)
    with pytest.raises(ValueError, match="sparsity"):
        jc.jacobian(jnp.sin, x, sparsity=np.eye(3))
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(lambda pattern: jc.jacobian(jnp.sin, x, sparsity=pattern))(np.eye(2))
