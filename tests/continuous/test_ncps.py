"""CfC and LTC against `ncps`, their authors' implementation, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params

torch = pytest.importorskip("torch")
peer = pytest.importorskip("ncps.torch")
wirings = pytest.importorskip("ncps.wirings")

pytestmark = pytest.mark.usefixtures("x64")

# The batch is as large as the state, where a `dt` along the wrong axis would still broadcast.
X, H = normal(3, 2, dtype=float), 0.5 * normal(3, 3, seed=1, dtype=float)
DT = np.array([0.3, 1.0, 2.0])


def cfc_names(params, mode, layers):
    """Params, or their gradients, as `ncps` lays them out."""
    named = {}
    for kind in ("weight", "bias"):
        first = params[f"{kind}_ih"]
        first = np.hstack([first, params["weight_hh"]]) if kind == "weight" else first
        *hidden, last = first, *(params[f"{kind}_{k + 1}"] for k in range(layers))
        named |= {f"backbone.{2 * k}.{kind}": value for k, value in enumerate(hidden)}
        heads = ["ff1"] if mode == "pure" else ["ff1", "ff2", "time_a", "time_b"]
        blocks = np.split(np.asarray(last), len(heads))
        named |= {f"{head}.{kind}": block for head, block in zip(heads, blocks, strict=True)}
    if mode == "pure":
        named |= {"w_tau": params["rate"][None], "A": params["level"][None]}
    return named


@pytest.mark.parametrize(
    ("mode", "layers", "silu"), [("default", 1, False), ("no_gate", 2, True), ("pure", 0, False)]
)
def test_cfc_values_and_gradients(mode, layers, silu):
    options = {"mode": mode, "backbone_layers": layers, "backbone_units": 5}
    cell = jc.CfCCell(2, 3, **options, **({"backbone_activation": jax.nn.silu} if silu else {}))
    module = peer.CfCCell(2, 3, **options, backbone_activation="silu" if silu else "lecun_tanh")
    params = random_params(cell, float)

    def loss(params, h, x, dt):
        y = cell(params, h, x, dt=dt)[0]
        return jnp.sin(y).sum(), y

    gradient = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))
    (of_params, *of_inputs), y = jax.device_get(gradient(params, H, X, DT))

    named = cfc_names(params, mode, layers)
    module.double().load_state_dict({name: torch.tensor(value) for name, value in named.items()})
    h, x, dt = inputs = [torch.tensor(array, requires_grad=True) for array in (H, X, DT)]
    expected = module(x, h, dt[:, None])[0]
    expected.sin().sum().backward()
    assert_close(y, expected.detach().numpy(), 1e-12)
    assert_close(of_inputs, [array.grad.numpy() for array in inputs], 1e-12)
    theirs = {name: value.grad.numpy() for name, value in module.named_parameters()}
    assert_close(cfc_names(of_params, mode, layers), theirs, 1e-12)


def unfolded(params, unfolds):
    """The state after `DT`, by so many of the peer's first-order substeps."""
    options = {"input_mapping": None, "output_mapping": None, "epsilon": 0}
    module = peer.LTCCell(wirings.FullyConnected(3), 2, ode_unfolds=unfolds, **options).double()
    named = {
        "cm": np.exp(params["log_capacitance"]),
        "gleak": np.exp(params["log_leak"]),
        "vleak": params["bias"],
    }
    for prefix, side in (("sensory_", "ih"), ("", "hh")):
        named[f"{prefix}w"] = np.exp(params[f"log_weight_{side}"]).T
        for theirs, ours in (("sigma", "slope"), ("mu", "midpoint"), ("erev", "reversal")):
            named[prefix + theirs] = params[f"{ours}_{side}"].T
    with torch.no_grad():
        for name, value in named.items():
            getattr(module, name).copy_(torch.tensor(value))
        return module(torch.tensor(X), torch.tensor(H), torch.tensor(DT)[:, None])[1].numpy()


@pytest.mark.slow
def test_ltc_is_the_limit_of_many_unfolds():
    cell = jc.ODECell(jc.LTC(2, 3), rtol=1e-9, atol=1e-9)
    params = jax.device_get(jax.jit(lambda key: cell.init(key, jnp.float64))(jax.random.key(0)))
    y = np.asarray(cell(params, H, X, dt=DT)[0])
    coarse, fine = unfolded(params, 1000), unfolded(params, 2000)
    assert abs(coarse - y).max() / abs(fine - y).max() == pytest.approx(2, abs=0.02)
    assert_close(y, 2 * fine - coarse, 1e-6)
