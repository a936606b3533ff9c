"""GRU-D and CfC: missing features, options, and irregular sequences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers
from scipy.special import expit

import jaxcells as jc
from tests.conformance.cases.timed import MEAN, cfc, grud
from tests.core.helpers import assert_close, normal, random_params

GRUD, CFC = jc.GRUDCell(2, 3, mean=MEAN), jc.CfCCell(2, 3, backbone_units=5)
NAN = np.nan

TIMES = np.array([[0.5, 0.5, 1.5, 1.75, 4], [-3, NAN, -1, -1, NAN], [NAN] * 5], np.float32)
KEEP = ~np.isnan(TIMES)


def zero_state(cell):
    shapes = jax.eval_shape(cell.init_state, random_params(cell))
    return jax.tree.map(lambda part: np.zeros(part.shape), shapes)


def loop(cell, equations, params, xs, reverse):
    """Each sample alone, over its kept steps only, in float64."""
    ys, ends = np.zeros((*KEEP.shape, 3)), []
    for sample, kept in enumerate(KEEP):
        steps, state = np.flatnonzero(kept)[:: -1 if reverse else 1], zero_state(cell)
        gaps = abs(np.diff(TIMES[sample, steps], prepend=TIMES[sample, steps[:1]]))
        for step, dt in zip(steps, gaps, strict=True):
            ys[sample, step], state = equations(params, state, xs[sample, step], dt=float(dt))
        ends.append(jax.tree.leaves(state))
    return ys, [np.stack(parts) for parts in zip(*ends, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cell", "equations"), [(GRUD, grud), (CFC, cfc)], ids=["GRUD", "CfC"])
def test_irregular_sequences_and_their_gradients_equal_a_loop(cell, equations, reverse):
    params, xs = random_params(cell), np.where(KEEP[..., None], normal(3, 5, 2), NAN)
    if cell is GRUD:
        xs[0, [0, 2, 3], 0] = xs[0, 3:, 1] = xs[1, :, 1] = NAN
        params |= {name: abs(params[name]) for name in ("weight_dx", "weight_dh")}

    def loss(params, xs):
        layer = jc.Recurrence(cell, reverse=reverse)
        ys, state = layer(params, None, xs, mask=KEEP, times=TIMES)
        return ys.sum(), (ys, jax.tree.leaves(state))

    gradients, got = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, xs)
    assert_close(got, loop(cell, equations, params, xs, reverse))
    assert (np.asarray(gradients[1])[np.isnan(xs)] == 0).all()

    leaves, structure = jax.tree.flatten((params, xs))
    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        direction, sums = normal(*gradient.shape, seed=index, dtype=float), []
        for step in (1e-6, -1e-6):
            moved = [*leaves[:index], leaves[index] + step * direction, *leaves[index + 1 :]]
            wide = structure.unflatten([leaf.astype(float) for leaf in moved])
            sums.append(loop(cell, equations, *wide, reverse)[0].sum())
        assert_close((np.asarray(gradient) * direction).sum(), (sums[0] - sums[1]) / 2e-6, 1e-5)


def test_grud_decays_and_imputation_by_hand():
    # Unit 0 shows tanh of the imputed feature. Unit 1 never updates, so it shows its own decay.
    cell = jc.GRUDCell(1, 2, mean=0.25, train_state=True)
    params = jax.tree.map(np.zeros_like, random_params(cell))
    params["bias_ih"][2:4], params["weight_ih"][4] = (100, -100), 1
    params["weight_dx"][0], params["bias_dx"][0] = np.log(2), -np.log(2)
    params["weight_dh"][1], params["hidden_state"][1] = np.log(2), 1
    xs = np.array([NAN, 1.25, NAN, NAN, NAN, -0.75, NAN], np.float32)[:, None]
    ys, state = jc.Recurrence(cell)(params, None, xs, times=np.array([0, 1, 1.5, 3, 4, 5, 7]))

    delta = np.array([0, 1, 0.5, 2, 3, 4, 2])
    # The mean before any observation. Later the excess over it halves for each unit of δ past 1.
    imputed = [0.25, 1.25, 1.25, 0.75, 0.5, -0.75, -0.25]
    assert_close(ys, np.stack([np.tanh(imputed), 0.5 ** delta.cumsum()], 1))
    assert_close((state.deviation, state.age), (np.array([-1.0]), np.array([2.0])))


def test_grud_takes_weights_for_the_opposite_mask_and_gate_as_its_docstring_says():
    theirs, x, h = random_params(GRUD), np.array([NAN, 0.5], "f4"), normal(3)
    theirs |= {name: 0 * theirs[name] for name in theirs if name.endswith(("dx", "dh"))}
    drive = theirs["weight_ih"] @ [MEAN[0], 0.5] + theirs["weight_mh"] @ np.isnan(x)
    drive, u = (drive + theirs["bias_ih"] + theirs["bias_hh"]).reshape(3, 3), theirs["weight_hh"]
    r, z = expit(drive[:2] + (u[:6] @ h).reshape(2, 3))
    expected = z * h + (1 - z) * np.tanh(drive[2] + u[6:] @ (r * h))

    params = jax.tree.map(np.copy, theirs)
    params["bias_ih"] += params["weight_mh"].sum(1)
    params["weight_mh"] *= -1
    for name in ("weight_ih", "weight_hh", "weight_mh", "bias_ih", "bias_hh"):
        params[name][3:6] *= -1
    assert_close(GRUD(params, zero_state(GRUD)._replace(h=h), x)[0], expected)


@pytest.mark.slow
def test_every_input_decay_of_grud_starts_where_it_has_a_gradient():
    params = jax.jit(jc.GRUDCell(16, 2).init)(jax.random.key(0))
    assert min(np.min(params["weight_dx"]), np.min(params["bias_dx"])) > 0


def test_grud_without_bias_is_a_zero_bias():
    bare = jc.GRUDCell(2, 3, mean=MEAN, use_bias=False)
    params, x = random_params(bare), np.array([NAN, 1], np.float32)
    assert not any(name.startswith("bias") for name in params)
    assert_close(bare(params, None, x, dt=0.7)[0], grud(params, zero_state(bare), x, dt=0.7)[0])


@pytest.mark.slow
def test_cfc_initialisers_draw_the_layers_they_name():
    one, two, three = map(initializers.constant, (1, 2, 3))
    deep = jc.CfCCell(2, 3, init_weight=one, init_recurrent_weight=(two,), init_bias=three)
    flat = jc.CfCCell(2, 3, backbone_layers=0, init_bias=(one, two, three, one))
    drawn, heads = jax.jit(lambda key: (deep.init(key), flat.init(key)))(jax.random.key(0))
    expected = {
        "weight_ih": np.full((128, 2), 1),
        "weight_hh": np.full((128, 3), 2),
        "bias_ih": np.full(128, 3),
        "weight_1": np.full((12, 128), 1),
        "bias_1": np.full(12, 3),
    }
    assert_close(drawn, expected)
    assert_close(heads["bias_ih"], np.repeat([1, 2, 3, 1], 3))


@pytest.mark.parametrize("cell", [GRUD, CFC], ids=["GRUD", "CfC"])
def test_a_negative_dt_raises_or_spoils_its_own_sample(cell):
    params, x, dt = random_params(cell), normal(2, 2), np.array([0.5, -0.5], np.float32)
    with pytest.raises(ValueError, match="dt to be 0 or more"):
        cell(params, None, x, dt=dt)
    y = np.asarray(jax.jit(lambda dt: cell(params, None, x, dt=dt)[0])(dt))
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("cell", [GRUD, CFC], ids=["GRUD", "CfC"])
def test_a_negative_dt_has_nan_derivatives_unless_it_is_masked_out(cell):
    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(params, dt, sample):
        return jc.Recurrence(cell)(params, None, normal(2, 3, 2), dt=dt)[0][sample].sum()

    params, dt = random_params(cell), np.array([0.5, -0.5], np.float32)
    assert_close(gradient(params, dt, 0), jax.device_get(gradient(params, abs(dt), 0)))
    of_params, of_dt = gradient(params, dt, 1)
    assert any(np.isnan(leaf).all() for leaf in jax.tree.leaves(of_params))
    assert np.isnan(of_dt).tolist() == [False, True]


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (jc.GRUDCell, {"mean": [0, 1, 2]}, ValueError, r"mean of shape \(\) or \(2,\), got \(3,\)"),
        (jc.GRUDCell, {"mean": [0, NAN]}, ValueError, "finite mean"),
        (jc.GRUDCell, {"mean": None}, TypeError, "concrete numbers, got None"),
        (jc.GRUDCell, {"mean": "0"}, TypeError, "mean to be real numbers"),
        (jc.CfCCell, {"mode": "gated"}, ValueError, "mode must be one of .* got 'gated'"),
        (jc.CfCCell, {"backbone_layers": -1}, ValueError, "backbone_layers .* got -1"),
        (jc.CfCCell, {"backbone_layers": 1.0}, TypeError, "backbone_layers .* got 1.0"),
        (jc.CfCCell, {"backbone_units": 0}, ValueError, "backbone_units .* got 0"),
        (jc.CfCCell, {"backbone_activation": "relu"}, TypeError, "must be a function"),
        (jc.CfCCell, {"init_bias": (None,) * 4}, ValueError, "1 initialisers.*got 4"),
    ],
)
def test_bad_options(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(2, 3, **options)


def test_equal_means_make_equal_cells():
    assert hash(jc.GRUDCell(2, 3, mean=jnp.asarray(MEAN))) == hash(GRUD)
    assert jc.GRUDCell(2, 3, mean=list(MEAN)) == GRUD != jc.GRUDCell(2, 3)


@pytest.mark.parametrize("wrap", [lambda cell: cell, jc.Chain], ids=["cell", "chain"])
@pytest.mark.parametrize("sequence", [jc.Recurrence, jc.Bidirectional])
def test_a_concrete_negative_dt_raises_in_a_sequence(sequence, wrap):
    layer = sequence(wrap(jc.CfCCell(1, 2, backbone_layers=0)))
    params = jax.eval_shape(layer.init, jax.random.key(0))
    with pytest.raises(ValueError, match="expected dt to be 0 or more, got -1"):
        layer(params, None, np.zeros((3, 1), np.float32), dt=-1.0)
