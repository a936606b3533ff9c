"""The Mambas, channel by channel, and DeltaNet with its transition matrix written out."""

import functools

import numpy as np
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case


def linear(layer, x):
    return layer["weight"] @ x + layer.get("bias", 0)


def silu(x):
    return x * expit(x)


def convolved(layer, window):
    pairs = zip(window.T, layer["weight"][:, 0], strict=True)
    return silu(np.concatenate([np.correlate(*pair) for pair in pairs]) + layer.get("bias", 0))


def causal_conv(params, state, x):
    window, (outputs, width, _) = np.vstack([state, x]), params["weight"].shape
    groups = np.split(window.T, len(x) // width)
    y = [(w * groups[o * len(groups) // outputs]).sum() for o, w in enumerate(params["weight"])]
    return np.array(y) + params.get("bias", 0), window[1:]


def mamba(params, state, x):
    size = params["A_log"].shape[1]
    p, z = np.split(linear(params["in_proj"], x), 2)
    window = np.vstack([state.conv_state, p])
    u = convolved(params["conv1d"], window)
    r, b, c = np.split(linear(params["x_proj"], u), [-2 * size, -size])
    dt = np.logaddexp(0, linear(params["dt_proj"], r))
    h = np.array(
        [
            np.diag(np.exp(-dt[e] * np.exp(params["A_log"][e]))) @ old + dt[e] * b * u[e]
            for e, old in enumerate(state.ssm_state)
        ]
    )
    return linear(params["out_proj"], (h @ c + params["D"] * u) * silu(z)), (window[1:], h)


def mamba2(params, state, x, groups=1, limit=(0, np.inf), epsilon=1e-5):
    heads, width, size = state.ssm_state.shape
    z, p, r = np.split(linear(params["in_proj"], x), [heads * width, -heads])
    window = np.vstack([state.conv_state, p])
    u, b, c = np.split(convolved(params["conv1d"], window), [heads * width, -groups * size])
    dt = np.clip(np.logaddexp(0, r + params["dt_bias"]), *limit)
    h, o = np.array(state.ssm_state), np.zeros(len(u))
    for e, (i, j) in enumerate(np.ndindex(heads, width)):
        own_b, own_c = (np.split(a, groups)[i * groups // heads] for a in (b, c))
        h[i, j] = np.exp(-dt[i] * np.exp(params["A_log"][i])) * h[i, j] + dt[i] * u[e] * own_b
        o[e] = (h[i, j] @ own_c + params["D"][i] * u[e]) * silu(z[e])
    o = np.concatenate([part / np.sqrt(np.mean(part**2) + epsilon) for part in np.split(o, groups)])
    return linear(params["out_proj"], params["norm"]["weight"] * o), (window[1:], h)


def deltanet(params, state, x, most_beta=1, norm_eps=1e-5):
    heads, size, _ = state.recurrent_state.shape
    projected = [linear(params[f"{name}_proj"], x) for name in "qkv"]
    window = np.vstack([state.conv_state, np.concatenate(projected)])
    parts = np.split(window, np.cumsum([len(part) for part in projected[:2]]), 1)
    q, k, v = (
        convolved(params[f"{name}_conv1d"], part) if "q_conv1d" in params else silu(part[0])
        for name, part in zip("qkv", parts, strict=True)
    )
    q, k, v = q.reshape(-1, size), k.reshape(-1, size), v.reshape(heads, -1)
    dt = np.logaddexp(0, linear(params["a_proj"], x) + params["dt_bias"])
    alpha = np.exp(-np.exp(params["A_log"]) * dt)
    beta = most_beta * expit(linear(params["b_proj"], x))

    def head(i):
        query, key = (a[i * len(a) // heads] for a in (q, k))
        query, key = (a / np.sqrt(a @ a + 1e-6) for a in (query, key))
        transition = alpha[i] * (np.eye(size) - beta[i] * np.outer(key, key))
        memory = transition @ state.recurrent_state[i] + beta[i] * np.outer(key, v[i])
        o = memory.T @ query / np.sqrt(size)
        return params["o_norm"]["weight"] * o / np.sqrt(np.mean(o**2) + norm_eps), memory

    o, memory = map(np.array, zip(*map(head, range(heads)), strict=True))
    gate = silu(linear(params["g_proj"], x)) if "g_proj" in params else 1
    return linear(params["o_proj"], o.ravel() * gate), (window[1:], memory)


CASES = [
    Case(jc.CausalConv(4, 6, 3, groups=2), causal_conv),
    Case(jc.MambaCell(2, d_state=3, d_conv=3, bias=True), mamba),
    Case(
        jc.Mamba2Cell(2, state_size=3, expand=4, num_heads=4, n_groups=2, use_bias=True),
        functools.partial(mamba2, groups=2),
    ),
    Case(jc.DeltaNetCell(2, num_heads=2, num_v_heads=4, head_dim=2, conv_bias=True), deltanet),
]
