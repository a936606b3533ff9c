"""The Flax wrappers under Flax's transforms, with real dropout, and through Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxcells as jc
from jaxcells.interop.flax import LinenCell, LinenLayer, NNXCell, NNXLayer

KEY = jax.random.key(0)
XS = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
LENGTHS = np.array([4, 1, 3])
KEPT = (np.arange(4) < LENGTHS[:, None])[..., None]
CELL = jc.RNNCell(2, 3, train_state=True)
DROPOUT, ONES = jc.Dropout(0.5), np.ones((2, 3, 64), np.float32)


def randomised(shapes, seed=1):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda s: random.uniform(-1, 1, s.shape).astype(s.dtype), shapes)


PARAMS, BACKWARD = (randomised(jax.eval_shape(CELL.init, KEY), seed) for seed in (1, 2))


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), actual, expected)


def nnx_with(wrapper, layer, params):
    graph, state = nnx.split(nnx.eval_shape(lambda: wrapper(layer, rngs=nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, {"layer": params})
    return nnx.merge(graph, state)


def gradient_and_outputs(run):
    def loss(params):
        ys = run(params)
        return (ys**2).sum(), ys

    return jax.jit(jax.grad(loss, has_aux=True))(PARAMS)


@pytest.fixture(scope="module")
def bare():
    return gradient_and_outputs(lambda params: jc.Recurrence(CELL)(params, None, XS)[0])


def scanned(cell_class, **split):
    axes = {"in_axes": 1, "out_axes": 1, "variable_broadcast": "params"}
    return linen.scan(cell_class, split_rngs={"params": False, **split}, **axes)


@pytest.mark.parametrize("cell_class", [LinenCell, linen.remat(LinenCell)], ids=["plain", "remat"])
def test_linen_scan(cell_class, bare):
    module = scanned(cell_class)(CELL)

    def run(params):
        return module.apply({"params": {"layer": params}}, CELL.init_state(params, XS[:, 0]), XS)[1]

    assert_close(gradient_and_outputs(run), bare)
    drawn = jax.eval_shape(module.init, KEY, np.zeros((3, 3), np.float32), XS)
    assert drawn == {"params": {"layer": jax.eval_shape(CELL.init, KEY)}}


@pytest.mark.slow
def test_linen_remat_of_a_layer_and_of_a_cell_inside_rnn(bare):
    layer = linen.remat(LinenLayer)(jc.Recurrence(CELL))
    rnn = linen.RNN(linen.remat(LinenCell)(CELL))
    for run in (
        lambda params: layer.apply({"params": {"layer": params}}, XS)[0],
        lambda params: rnn.apply({"params": {"cell": {"layer": params}}}, XS),
    ):
        assert_close(gradient_and_outputs(run), bare)


@pytest.mark.parametrize("as_cell", [True, False])
def test_nnx_jit_and_grad(as_cell, bare):
    def loss(model):
        ys = model(XS) if as_cell else model(XS)[0]
        return (ys**2).sum(), ys

    if as_cell:
        model = nnx.RNN(nnx_with(NNXCell, CELL, PARAMS))
    else:
        model = nnx_with(NNXLayer, jc.Recurrence(CELL), PARAMS)
    gradient, ys = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    gradient = nnx.to_pure_dict(gradient["cell"] if as_cell else gradient)
    assert_close((gradient["layer"], ys), bare)


def test_both_bidirectionals_equal_ours():
    options = {"seq_lengths": LENGTHS, "return_carry": True}

    @jax.jit
    def run(forward, backward):
        variables = {
            "forward_rnn": {"cell": {"layer": forward}},
            "backward_rnn": {"cell": {"layer": backward}},
        }
        of_linen = linen.Bidirectional(linen.RNN(LinenCell(CELL)), linen.RNN(LinenCell(CELL)))
        rnns = (nnx.RNN(nnx_with(NNXCell, CELL, params)) for params in (forward, backward))
        params = {"forward": forward, "backward": backward}
        return jc.Bidirectional(CELL)(params, None, XS, lengths=LENGTHS), [
            of_linen.apply({"params": variables}, XS, **options),
            nnx.Bidirectional(*rnns)(XS, **options),
        ]

    (expected, state), results = run(PARAMS, BACKWARD)
    for carry, ys in results:
        assert_close(np.where(KEPT, ys, 0), expected)
        assert_close(carry, (state["forward"], state["backward"]))


def assert_fresh_masks(*outputs):
    """Ones went in. Half are dropped, and no two samples, steps or calls share a mask."""
    rows = np.reshape(outputs, (-1, 64))
    assert set(rows.ravel()) == {0, 2} and 0.4 < np.mean(rows == 0) < 0.6
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_linen_dropout_in_scan_and_remat():
    module = scanned(linen.remat(LinenCell), dropout=True)(DROPOUT, deterministic=False)

    @jax.jit
    def run(key):
        def total(xs):
            _, ys = module.apply({"params": {"layer": {}}}, None, xs, rngs={"dropout": key})
            return ys.sum(), ys

        return jax.grad(total, has_aux=True)(ONES)

    gradient, ys = run(KEY)
    assert_fresh_masks(ys, run(jax.random.key(1))[1])
    np.testing.assert_array_equal(run(KEY)[1], ys)
    np.testing.assert_array_equal(gradient, ys)  # the recomputed mask is the same one
    off = LinenLayer(DROPOUT, deterministic=True)
    ys, _ = off.apply({"params": {"layer": {}}}, ONES, rngs={"dropout": KEY})
    np.testing.assert_array_equal(ys, ONES)


@pytest.mark.slow
def test_nnx_dropout_advances_under_jit_and_stops_in_eval():
    rngs = nnx.Rngs(params=0, dropout=1)
    rnn, layer = nnx.RNN(NNXCell(DROPOUT, rngs=rngs)), NNXLayer(DROPOUT, rngs=rngs)
    run = nnx.jit(lambda rnn, layer: jnp.stack([rnn(ONES), layer(ONES)[0]]))
    assert_fresh_masks(run(rnn, layer), run(rnn, layer))
    rnn.eval()
    layer.eval()
    np.testing.assert_array_equal(run(rnn, layer), [ONES, ONES])


def through_orbax(path, tree, target):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", target)


NOISY = jc.Chain(jc.Dense(2, 16), DROPOUT)


def test_linen_variables_go_through_orbax(tmp_path):
    module = LinenLayer(NOISY)
    shapes = jax.eval_shape(module.init, KEY, XS)
    variables, blank = (jax.device_put(randomised(shapes, seed)) for seed in (1, 2))
    restored = through_orbax(tmp_path, variables, blank)
    expected, _ = NOISY(variables["params"]["layer"], None, XS)
    np.testing.assert_array_equal(module.apply(restored, XS)[0], expected)


@pytest.mark.slow
def test_an_nnx_model_resumes_from_orbax_with_its_dropout_stream(tmp_path):
    model, other = (NNXLayer(NOISY, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    first, _ = model(XS)
    nnx.update(other, through_orbax(tmp_path, nnx.state(model), nnx.state(other)))
    second, _ = model(XS)
    assert np.any(first != second)
    np.testing.assert_array_equal(other(XS)[0], second)
