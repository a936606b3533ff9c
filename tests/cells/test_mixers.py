"""The Mambas and DeltaNet: their options, and values and gradients against `transformers`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.testing.compare import require_close
from jaxcells.testing.trial import quick_jit
from tests.conformance.cases.mixers import deltanet, mamba, mamba2

XS = np.random.default_rng(0).normal(size=(2, 70, 4)).astype(np.float32)


def shapes_of(cell):
    return jax.eval_shape(cell.init, jax.random.key(0))


def loaded(cell, checkpoint):
    def read(path, _):
        return checkpoint[jax.tree_util.keystr(path, simple=True, separator=".")]

    params = jax.tree.map_with_path(read, shapes_of(cell))
    assert len(jax.tree.leaves(params)) == len(checkpoint)
    return params


def compare(cell, module, renamed=dict):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(1)
    for name, param in module.named_parameters():
        values = 0.5 * rng.normal(size=param.shape) - 2 * (name == "A_log")
        param.data = torch.tensor(values, dtype=torch.float32)
    xs = torch.tensor(XS, requires_grad=True)
    ys = module.eval()(xs)
    ys.sin().mean(1).sum().backward()
    params, gradients = (
        loaded(cell, renamed({name: of(p).numpy() for name, p in module.named_parameters()}))
        for of in (torch.detach, lambda p: p.grad)
    )
    expected = ys.detach().numpy(), (gradients, xs.grad.numpy())

    def ours(params, xs, parallel):
        layer = jc.Recurrence(cell, parallel=parallel)
        ys, pullback = jax.vjp(lambda params, xs: layer(params, None, xs)[0], params, xs)
        return ys, pullback(jnp.cos(ys) / ys.shape[1])

    for got in quick_jit(lambda *args: [ours(*args, flag) for flag in (False, True)])(params, XS):
        require_close(got, expected, 2e-5)


@pytest.mark.slow
def test_mamba_matches_transformers():
    pytest.importorskip("torch")
    models = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    config = models.MambaConfig(hidden_size=4, state_size=3, time_step_rank=2, use_bias=True)
    compare(jc.MambaCell(4, d_state=3, dt_rank=2, bias=True), models.MambaMixer(config, 0))


@pytest.mark.slow
def test_mamba2_matches_transformers():
    pytest.importorskip("torch")
    models = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    options = {"state_size": 3, "expand": 3, "head_dim": 3, "num_heads": 4, "n_groups": 2}
    options |= {"use_bias": True, "time_step_limit": (0.2, 1.5)}
    config = models.Mamba2Config(hidden_size=4, chunk_size=16, **options)
    compare(jc.Mamba2Cell(4, **options), models.Mamba2Mixer(config, 0))


@pytest.mark.slow
def test_deltanet_matches_transformers():
    pytest.importorskip("torch")
    models = pytest.importorskip("transformers.models.olmo_hybrid.modeling_olmo_hybrid")
    config = models.OlmoHybridConfig(
        hidden_size=4,
        num_attention_heads=2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=3,
        linear_value_head_dim=6,
        linear_allow_neg_eigval=True,
    )

    def renamed(checkpoint):
        parts = zip("qkv", np.split(checkpoint.pop("conv1d.weight"), [6, 12]), strict=True)
        return checkpoint | {f"{name}_conv1d.weight": part for name, part in parts}

    cell = jc.DeltaNetCell(4, num_heads=2, num_v_heads=4, head_dim=3, allow_neg_eigval=True)
    compare(cell, models.OlmoHybridGatedDeltaNet(config, 0), renamed)


@pytest.mark.parametrize(
    ("cell", "equations"),
    [
        (jc.MambaCell(1), mamba),
        (jc.MambaCell(2, d_conv=1, expand=1.5, conv_bias=False), mamba),
        (jc.Mamba2Cell(1), mamba2),
        (
            jc.Mamba2Cell(
                2, conv_kernel=1, head_dim=1, time_step_limit=(0.5, 0.9), layer_norm_epsilon=0.1
            ),
            lambda *args: mamba2(*args, limit=(0.5, 0.9), epsilon=0.1),
        ),
        (jc.DeltaNetCell(1), deltanet),
        (
            jc.DeltaNetCell(
                3, use_gate=False, use_short_conv=False, allow_neg_eigval=True, norm_eps=0.1
            ),
            lambda *args: deltanet(*args, most_beta=2, norm_eps=0.1),
        ),
    ],
    ids=["Mamba", "Mamba, bare", "Mamba-2", "Mamba-2, bare", "DeltaNet", "DeltaNet, bare"],
)
def test_options_follow_the_equations(cell, equations, x64):
    rng, shapes = np.random.default_rng(0), shapes_of(cell)
    shapes = shapes, jax.eval_shape(cell.init_state, shapes), np.zeros(cell.input_size)
    args = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
    got, expected = quick_jit(cell)(*args), equations(*args)
    require_close(jax.tree.leaves(got), jax.tree.leaves(expected), 1e-12)


def test_mamba_starts_as_its_authors_do():
    cell = jc.MambaCell(40, dt_min=0.01, dt_init_floor=0.02, dt_init="constant", dt_scale=2)
    params = jax.device_get(quick_jit(cell.init)(jax.random.key(0)))
    assert_allclose(np.exp(params["A_log"]), np.tile(np.arange(1, 17), (80, 1)), rtol=1e-6)
    assert_allclose(params["dt_proj"]["weight"], np.full((80, 3), 2 / 3**0.5), rtol=1e-6)
    assert (params["D"] == 1).all()
    dt = np.logaddexp(0, params["dt_proj"]["bias"])
    assert dt.min() == pytest.approx(0.02, rel=1e-5) and 0.08 < dt.max() < 0.1
    for name, fan in {"in_proj": 40, "conv1d": 4, "x_proj": 80, "out_proj": 80}.items():
        assert 0.95 < np.abs(params[name]["weight"]).max() * fan**0.5 <= 1


def test_mamba2_starts_as_in_transformers():
    cell = jc.Mamba2Cell(40, head_dim=1, time_step_min=0.01, time_step_floor=0.02)
    params = jax.device_get(quick_jit(cell.init)(jax.random.key(0)))
    assert_allclose(np.exp(params["A_log"]), np.arange(1, 81), rtol=1e-6)
    assert (params["D"] == 1).all() and (params["norm"]["weight"] == 1).all()
    dt = np.logaddexp(0, params["dt_bias"])
    assert dt.min() == pytest.approx(0.02, rel=1e-5) and 0.08 < dt.max() < 0.1


def test_deltanet_starts_as_its_authors_do():
    cell = jc.DeltaNetCell(2, num_v_heads=100)
    params = jax.device_get(quick_jit(cell.init)(jax.random.key(0)))
    rates, dt = np.exp(params["A_log"]), np.logaddexp(0, params["dt_bias"])
    assert 0 < rates.min() < 1 and 15 < rates.max() <= 16
    assert 0.001 < dt.min() < 0.002 and 0.05 < dt.max() < 0.1
    assert (params["o_norm"]["weight"] == 1).all()


@pytest.mark.parametrize(
    ("cell", "memory"),
    [
        (jc.DeltaNetCell(2048), (6, 256, 512)),
        (jc.DeltaNetCell(2048, head_dim=128), (12, 128, 256)),
        (jc.DeltaNetCell(64), (3, 16, 32)),
        (jc.Mamba2Cell(768), (24, 64, 128)),
        (jc.Mamba2Cell(50), (2, 50, 128)),
        (jc.Mamba2Cell(8, n_groups=4), (4, 4, 128)),
        (jc.Mamba2Cell(8, num_heads=2), (2, 8, 128)),
    ],
    ids=repr,
)
def test_the_default_heads(cell, memory):
    assert jax.eval_shape(cell.init_state, shapes_of(cell))[1].shape == memory


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (jc.MambaCell, {"d_state": 0}, "d_state must be a positive integer, got 0"),
        (jc.MambaCell, {"dt_rank": "full"}, "dt_rank must be .*, got 'full'"),
        (jc.MambaCell, {"expand": 1.5}, "expand times 3 to be an integer"),
        (jc.MambaCell, {"dt_min": 0.5}, "dt_min ≤ dt_max, got 0.5 and 0.1"),
        (jc.MambaCell, {"dt_init": "normal"}, "dt_init must be one of"),
        (jc.Mamba2Cell, {"state_size": 0}, "state_size must be a positive integer, got 0"),
        (jc.Mamba2Cell, {"head_dim": 0}, "head_dim must be a positive integer, got 0"),
        (jc.Mamba2Cell, {"head_dim": 4}, "input_size, 6, .* got head_dim=4"),
        (jc.Mamba2Cell, {"head_dim": 2, "num_heads": 2}, "got head_dim=2, num_heads=2"),
        (jc.Mamba2Cell, {"num_heads": 3, "n_groups": 2}, "got num_heads=3, n_groups=2"),
        (jc.Mamba2Cell, {"n_groups": 7}, "got n_groups=7"),
        (jc.Mamba2Cell, {"time_step_min": 0.5}, "≤ time_step_max, got 0.5 and 0.1"),
        (jc.Mamba2Cell, {"time_step_limit": (2, 1)}, r"time_step_limit .* got \(2, 1\)"),
        (jc.Mamba2Cell, {"time_step_limit": 1.0}, "time_step_limit .* got 1.0"),
        (jc.DeltaNetCell, {"num_heads": 0}, "num_heads must be a positive integer"),
        (jc.DeltaNetCell, {"num_heads": 2, "num_v_heads": 3}, "multiple of num_heads=2, got 3"),
        (jc.DeltaNetCell, {"expand_v": 0.5}, "expand_v times 3 to be an integer"),
        (jc.DeltaNetCell, {"use_gate": 1}, "use_gate must be True or False"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(3, **options)
