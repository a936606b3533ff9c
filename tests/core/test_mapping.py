"""Keys inside `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcells as jc


class Noise(jc.Cell):
    input_size = 1

    def init(self, key, dtype=jnp.float32):
        return {}

    def init_state(self, params, x=None):
        return jnp.zeros(1)

    def step(self, params, state, x, *, key=None):
        return jax.random.uniform(key, (1,)), state


@pytest.mark.parametrize("layer", [Noise(), jc.Recurrence(Noise())], ids=["cell", "sequence"])
def test_shards_that_are_given_one_key_draw_different_noise(layer):
    def noise(x):
        return layer({}, None, x, key=jax.random.key(0))[0]

    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(noise, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    drawn = np.asarray(jax.jit(mapped)(np.zeros((4, 2, 1), np.float32)))
    assert len(np.unique(drawn)) == drawn.size
