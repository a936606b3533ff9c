"""The sparse product, in each of the ways that it is lowered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcells._jax.sparse import Sparse

LENGTHS = {"even": [2, 0, 3, 1], "uneven": [30, 0, 1, 2, 1], "long": [1, 300, 0, 2, 40]}


def example(lengths, columns=7):
    rng = np.random.default_rng(0)
    rows = tuple(
        tuple((float(rng.choice([1, -1, 0.5])), int(rng.integers(1, columns))) for _ in range(n))
        for n in lengths
    )
    dense = np.zeros((len(rows), columns))
    for i, row in enumerate(rows):
        for coefficient, column in row:
            dense[i, column] += coefficient
    return Sparse(rows, columns), dense


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_it_is_the_dense_product(lengths):
    matrix, dense = example(lengths)
    x = np.arange(7.0, dtype=np.float32)

    def product(x):
        return matrix.times(x[:3], x[3:])

    # No row reads the first column.
    np.testing.assert_array_equal(product(np.r_[np.inf, x[1:]].astype(x.dtype)), dense @ x)
    np.testing.assert_array_equal(jax.jit(jax.jacfwd(product))(x), dense)
    np.testing.assert_array_equal(jax.jit(jax.jacrev(product))(x), dense)


@pytest.mark.slow
def test_only_some_parts_may_be_mapped_or_differentiated():
    matrix, dense = example(LENGTHS["even"])
    heads, tail = jnp.arange(6.0).reshape(2, 3), jnp.arange(4.0)
    mapped = jax.vmap(matrix.times, (0, None))(heads, tail)
    np.testing.assert_array_equal(mapped, [dense @ np.r_[head, tail] for head in heads])
    np.testing.assert_array_equal(jax.jacrev(matrix.times, 1)(heads[0], tail), dense[:, 3:])
