"""One small checkpoint of each layer: params, state and an input, with the results they gave."""

import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxcells as jc
from tests.compatibility import subclasses

FOLDER = Path(__file__).with_name("checkpoints")

# Add a line for each new layer, and for each option that changes params, state or equations.
LAYERS = """
RNNCell(2, 4)
RNNCell(2, 4, use_bias=False, train_state=True)
LSTMCell(2, 4)
LSTMCell(2, 4, peephole=True, proj_size=3, train_state=True)
GRUCell(2, 4)
GRUCell(2, 4, reset_after=False)
LSTMCell(2, 4, activation=jax.nn.relu, gate_activation=jax.nn.hard_sigmoid)
ConvLSTMCell((4, 3, 2), 2, (2, 3), train_state=True)
ConvGRUCell((5, 2), 2, 3, padding="valid", strides=2, reset_after=False)
MixedPrecision(GRUCell(2, 4))
RTRL(GRUCell(2, 3))
Residual(GRUCell(2, 2))
Zoneout(LSTMCell(2, 4, recurrent_dropout=0.25, layer_norm=True), 0.25)
Wrapper(GRUCell(2, 4))
MGUCell(2, 4)
IndRNNCell(2, 4)
AntisymmetricRNNCell(2, 4)
AntisymmetricRNNCell(2, 4, gated=True)
CoRNNCell(2, 4, train_state=True)
LEMCell(2, 4, train_state=True)
MinGRUCell(2, 4)
MinLSTMCell(2, 4, positive=True)
LRUCell(2, 4, use_bias=True, train_state=True)
S5Cell(2, 4, blocks=2, dt_max=0.5, clip_eigs=True, use_bias=True, train_state=True)
SLSTMCell(2, 4, num_heads=2, train_state=True)
MLSTMCell(2, 4, num_heads=2)
MambaCell(2, d_state=3, bias=True)
Mamba2Cell(2, state_size=3, num_heads=4, n_groups=2, use_bias=True)
DeltaNetCell(2, num_heads=2, num_v_heads=4, conv_bias=True)
DeltaNetCell(2, use_gate=False, use_short_conv=False, allow_neg_eigval=True)
KroneckerCell(2, 4, train_state=True)
CfCCell(2, 4, backbone_units=3)
CfCCell(2, 4, mode="pure", backbone_layers=0)
GRUDCell(2, 4, train_state=True)
Dense(2, 3)
LayerNorm(2)
RMSNorm(2)
CausalConv(2, 4, 3, groups=2)
Chain(Dense(2, 3), Dropout(0.5), GRUCell(3, 4))
Chain(rnn=GRUCell(2, 3), drop=Dropout(0.5), head=Dense(3, 2))
Recurrence(LSTMCell(2, 4))
Bidirectional(GRUCell(2, 4))
Relaxation(LSTMCell(2, 4), tau=0.5, train_tau=True)
Relaxation(GRUCell(2, 4), train_tau=True)
CTRNN(2, 4)
GRUODE(2, 4)
LTC(2, 4)
ODECell(CTRNN(2, 4), method=Tsit5(), fixed_steps=8)
SDECell(CTRNN(2, 4), Dense(4, 4), calculus="ito", steps=2)
ODERNNCell(GRUCell(2, 4), Dense(4, 4), method=Tsit5(), fixed_steps=8)
ODERNNCell(LSTMCell(2, 4), Dense(4, 4), update_first=True, method=Tsit5(), fixed_steps=8)
CDECell(2, 4, Dense(4, 8), method=Tsit5(), fixed_steps=8)
CDECell(2, 4, Dense(4, 8), kind="linear", method=Tsit5(), fixed_steps=8)
NeuralODE(Dense(2, 2), method=Tsit5(), fixed_steps=8)
""".strip().splitlines()


def build(source, **names):
    """What a line of Python makes."""
    modules = {"jax": jax, "jnp": jnp, "np": np, "scipy": scipy, "own": subclasses}
    return eval(source, vars(jc) | modules | names)


def path_of(source):
    return (
        FOLDER / f"{source.partition('(')[0]}-{hashlib.sha256(source.encode()).hexdigest()[:6]}.npz"
    )


def named(tree):
    """The leaves, by their paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def run(layer, params, state, x):
    return (layer.derivative if isinstance(layer, jc.Field) else layer)(params, state, x)


def inputs_for(layer):
    """New arrays for a layer, with no param at a special value."""
    rng = np.random.default_rng(0)
    params, _ = jc.setup(jax.random.key(0), layer)
    params = jax.tree.map(lambda leaf: leaf + np.float32(rng.normal(0, 0.1, leaf.shape)), params)
    first, x = jnp.float32(rng.normal(size=(2, 3, *np.atleast_1d(layer.input_size))))
    state = run(layer, params, None, first)
    return {"params": params, "state": state if isinstance(layer, jc.Field) else state[1], "x": x}


def checkpoint(source):
    layer = build(source)
    inputs = inputs_for(layer)
    return {"source": source} | named(inputs | {"result": run(layer, **inputs)})
