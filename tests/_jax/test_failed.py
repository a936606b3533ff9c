"""A failed result is NaN with every derivative, and spoils nothing once it is masked out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from jaxcells._jax.failed import failed_unless

OK = np.array([True, False, True, True])
X = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
SIGNS = np.array([[1, -1]], np.float32)  # Tangents and cotangents that sum to 0 must count too.


def cubes(w, x, ok=OK):
    """What stands in for the failed row is a constant."""
    return failed_unless(ok, jnp.where(ok[:, None], w**3 * x, 0), shared=w, own=x)


def nested(outer, inner):
    return lambda f: outer(inner(f))


@pytest.mark.parametrize(
    "derivative",
    [jax.jacfwd, jax.jacrev]
    + [nested(a, b) for a in (jax.jacfwd, jax.jacrev) for b in (jax.jacfwd, jax.jacrev)],
)
def test_derivatives_are_nan_unless_the_failure_is_masked_out(derivative):
    def losses(w):
        y = cubes(w, X)
        return jnp.stack([(y * SIGNS).sum(), jnp.where(OK[:, None], y, 0).sum()])

    assert_allclose(jax.jit(derivative(losses))(2.0), [np.nan, 12 * X[OK].sum()])


@pytest.mark.slow
def test_only_the_failed_sample_is_spoilt():
    expected = np.where(OK[:, None], 8 * SIGNS, np.nan)
    signs = np.broadcast_to(SIGNS, X.shape)
    assert_allclose(jax.jvp(lambda x: cubes(2.0, x), (X,), (signs,))[1], expected)
    each = jax.vmap(jax.grad(lambda x, ok: (cubes(2.0, x[None], ok[None]) * SIGNS).sum()))
    assert_allclose(each(X, OK), expected)
    compiled = jax.jit(jax.vmap(lambda x, ok: failed_unless(ok, 8 * x, own=x)))
    assert_allclose(jax.grad(lambda x: (compiled(x, OK) * SIGNS).sum())(X), expected)


@pytest.mark.parametrize("manual", [False, True])
def test_on_a_mesh(manual):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Explicit,))
    x, ok = jax.device_put((X, OK), NamedSharding(mesh, P("i")))
    mapped = jax.shard_map(cubes, mesh=mesh, in_specs=(P(), P("i"), P("i")), out_specs=P("i"))

    def loss(w, x, ok, mask):
        return jnp.where(mask[:, None], (mapped if manual else cubes)(w, x, ok), 0).sum()

    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(loss))
        assert_allclose(gradient(2.0, x, ok, ok), 12 * X[OK].sum())
        assert np.isnan(gradient(2.0, x, ok, ~ok))
