"""The LRU against LRU-pytorch and a linear filter; its start values and its complex state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params


def joined(params, name):
    return np.asarray(params[f"{name}_real"]) + 1j * np.asarray(params[f"{name}_imag"])


def modes(params):
    return np.exp(-np.exp(params["nu_log"]) + 1j * np.exp(params["theta_log"]))


@pytest.mark.slow
def test_values_and_gradients_equal_lru_pytorch():
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("LRU_pytorch")
    cell = jc.LRUCell(2, 4, output_size=3)
    params, xs = random_params(cell), normal(2, 5, 2)

    def loss(params):
        ys, _ = jc.Recurrence(cell)(params, None, xs)
        return jnp.sin(ys).sum(), ys

    def renamed(params):
        b, c = joined(params, "weight_ih"), joined(params, "weight_ho")
        logs = {name: value for name, value in params.items() if name.endswith("_log")}
        return {"B": b, "C": c, "D": params["weight_io"], **logs}

    gradient, ys = jax.jit(jax.grad(loss, has_aux=True))(params)

    module = peer.LRU(2, 3, 4)
    module.load_state_dict({name: torch.tensor(value) for name, value in renamed(params).items()})
    expected = module(torch.tensor(xs))
    expected.sin().sum().backward()
    of_params = {
        name: value.grad.resolve_conj().numpy() for name, value in module.named_parameters()
    }
    assert_close((ys, renamed(gradient)), (expected.detach().numpy(), of_params), 1e-5)


def test_each_mode_is_a_first_order_filter_from_the_trained_state(x64):
    cell = jc.LRUCell(2, 3, train_state=True)
    params, xs = random_params(cell, float), normal(50, 2, dtype=float)
    drives = np.exp(params["gamma_log"])[:, None] * (joined(params, "weight_ih") @ xs.T)
    each = zip(modes(params), drives, joined(params, "hidden_state"), strict=True)
    hs = np.array([signal.lfilter([1], [1, -a], b, zi=[a * h])[0] for a, b, h in each])
    ys = (joined(params, "weight_ho") @ hs).real.T + xs @ params["weight_io"].T
    assert_close(jc.Recurrence(cell)(params, None, xs), (ys, hs[:, -1]), 1e-12)


@pytest.mark.slow
def test_start_values_fill_the_sector_evenly_and_keep_the_power_of_the_input():
    cell = jc.LRUCell(2, 2000, output_size=1, r_min=0.4, r_max=0.9, max_phase=1.5)
    params = jax.tree.map(np.asarray, jax.jit(cell.init)(jax.random.key(0)))
    squared, phase = np.abs(modes(params)) ** 2, np.angle(modes(params))
    for values, low, high in [(squared, 0.16, 0.81), (phase, 0, 1.5)]:
        assert low - 1e-6 < values.min() and values.max() < high + 1e-6
        assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 0.01
    assert_close(np.exp(2 * params["gamma_log"]), 1 - squared)
    assert (np.abs(joined(params, "weight_ih")) ** 2).sum(1).mean() == pytest.approx(1, abs=0.05)


def test_a_slow_mode_still_decays_in_bfloat16():
    cell = jc.LRUCell(2, 3)
    params = random_params(cell, jnp.bfloat16) | {"nu_log": np.full(3, -8, jnp.bfloat16)}
    y, h = cell(params, np.ones(3, np.complex64), np.zeros(2, jnp.bfloat16))
    assert (y.dtype, h.dtype) == (jnp.bfloat16, jnp.complex64)
    assert_close(np.abs(h), np.full(3, np.exp(-np.exp(-8))))


@pytest.mark.parametrize(
    "options",
    [
        {"r_min": -0.1},
        {"r_min": 1.0},
        {"r_max": 1.1},
        {"r_max": 0.0},
        {"r_min": 0.6, "r_max": 0.5},
        {"max_phase": 0.0},
        {"output_size": 0},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"LRUCell: .*{next(iter(options))}"):
        jc.LRUCell(2, 3, **options)
