"""What users pickle: layers with their options, functions of fields, states and results."""

import contextlib
import os
import pickle
from pathlib import Path

import jax

import jaxcells as jc
from tests.compatibility import saved

FOLDER = Path(__file__).with_name("pickles")

# Add a line for each new class, and for each new kind of value that an option takes.
LAYERS = """
RNNCell(2, 3, activation=jax.nn.relu, use_bias=False, init_weight=jax.nn.initializers.ones)
LSTMCell(2, 3, peephole=True, proj_size=2, init_bias=(None, jax.nn.initializers.ones, None, None))
GRUCell(2, 3, reset_after=False, train_state=True)
GRUCell(2, 3, activation=jax.nn.soft_sign, gate_activation=jax.nn.hard_sigmoid)
ConvLSTMCell((4, 3, 2), 2, (2, 3), train_state=True)
ConvGRUCell((5, 2), 2, 3, padding="valid", strides=2, reset_after=False)
MixedPrecision(Chain(Dense(2, 3), Dropout(0.5, broadcast_dims=(-1,))), jnp.float16)
MGUCell(2, 3, use_bias=False)
IndRNNCell(2, 3, activation=jnp.tanh)
AntisymmetricRNNCell(2, 3, gated=True, step_size=0.5, gamma=0.1)
CoRNNCell(2, 3, step_size=0.2, epsilon=0.5)
LEMCell(2, 3, step_size=0.5)
MinGRUCell(2, 3, positive=True)
MinLSTMCell(2, 3, positive=True)
LRUCell(2, 3, output_size=2, r_min=0.4, r_max=0.9)
S5Cell(2, 4, blocks=2, dt_max=0.5, clip_eigs=True, use_bias=True, train_state=True)
SLSTMCell(2, 4, num_heads=2)
MLSTMCell(2, 4, num_heads=2)
MambaCell(2, d_state=3, bias=True)
Mamba2Cell(2, state_size=3, num_heads=4, n_groups=2, use_bias=True)
CausalConv(2, 4, 3, groups=2)
RMSNorm(2, epsilon=0.1)
DeltaNetCell(2, num_heads=2, num_v_heads=4, conv_bias=True)
DeltaNetCell(2, use_gate=False, use_short_conv=False, allow_neg_eigval=True)
KroneckerCell(2, 4, factor_sizes=(2, 2), output_size=3)
CfCCell(2, 3, backbone_units=3)
CfCCell(2, 3, mode="no_gate", backbone_units=3, backbone_activation=jax.nn.silu)
GRUDCell(2, 3, mean=np.array([0.5, -1.0]))
Chain(Dense(2, 3, activation=jax.nn.gelu), LayerNorm(3, epsilon=0.1), jnp.tanh, Dropout(0.5))
Recurrence(LSTMCell(2, 3), reverse=True, return_sequence=False, checkpoint=True)
Recurrence(MinGRUCell(2, 3), parallel=True, time_major=True)
Bidirectional(GRUCell(2, 3), RNNCell(2, 3), merge="sum")
Relaxation(LSTMCell(2, 3), tau=LSTMState(h=np.array([0.5, 1.0, 2.0]), c=3.0), train_tau=True)
Relaxation(Chain(GRUCell(2, 3), RNNCell(3, 2)), tau={"layer_0": 0.5, "layer_1": [1.0, 2.0]})
CTRNN(2, 3, activation=jax.nn.softplus, tau=[0.5, 1.0, 2.0], train_tau=False)
LTC(2, 3, train_state=True)
ODECell(GRUODE(2, 3), method=Rosenbrock23(), fixed_steps=4, jac_sparsity=np.ones((3, 3), bool))
ODECell(GRUODE(2, 3), method=Rosenbrock23(), fixed_steps=2, mass_matrix=2 * scipy.sparse.eye(3))
ODECell(Relaxation(Chain(RNNCell(2, 2))), method=Rodas4(), rtol=1e-6, atol={"layer_0": 1e-7})
ODECell(CTRNN(2, 2), method=ROCK4())
ODECell(CTRNN(2, 2), method=Auto())
SDECell(CTRNN(2, 2), jnp.sin, calculus="ito", steps=2, method=Trapezoid())
ODERNNCell(GRUCell(2, 3), jnp.sin, method=Rodas5P(), fixed_steps=2, mass_matrix=2 * np.eye(3))
ODERNNCell(LSTMCell(2, 3), jnp.sin, update_first=True, method=Tsit5(), fixed_steps=2)
CDECell(2, 3, Dense(3, 6, activation=jnp.tanh), kind="linear", method=Tsit5(), fixed_steps=4)
NeuralODE(Dense(2, 2), ts=(0, 0.5, 1), method=Tsit5(), rtol=1e-6, adjoint=InterpolatingAdjoint())
Chain(*(NeuralODE(Dense(2, 2), method=m, fixed_steps=1) \
for m in (DOP853(), Dopri5(), RK4(), Euler())))
NeuralODE(Dense(2, 2), method=Heun(), fixed_steps=1)
NeuralODE(Dense(2, 2), ts=(0, 0.5, 1), return_sequence=True, method=Euler(), fixed_steps=1)
LSTMCell(2, 3, activation=jax.nn.relu)
ConvLSTMCell((3, 2), 2, 2, gate_activation=jax.nn.hard_sigmoid)
ConvGRUCell((3, 2), 2, 2, activation=jnp.sin)
own.Plain(2, 3)
own.Plain(2, 3, activation=jnp.sin)
own.Scaled(2, 3, 0.5)
own.Scaled(2, 3, 0.5, gate_activation=jax.nn.hard_sigmoid)
Recurrence(own.Square(2, peephole=True))
own.PicklesItself(2)
own.PicklesItself(2, activation=jax.nn.gelu, gate_activation=jax.nn.softmax)
own.Damped(2, 3, activation=jnp.sin)
own.Squashed(2, 3, activation=jnp.cos)
own.Shifted(2, 3, 0.5)
own.Coupled(2, 3, train_state=True)
own.Summed(2, 3, gates=3, activation=jnp.sin)
own.Average(2, 0.25)
own.Decaying(GRUCell(2, 3))
own.Decaying(GRUCell(2, 3), update_first=True)
own.Total(2, jnp.sin)
own.Gain(jnp.sin)
own.Leak(2, 0.25)
RTRL(GRUCell(2, 3))
Residual(GRUCell(2, 2))
Zoneout(LSTMCell(2, 3, recurrent_dropout=0.25, layer_norm=True), 0.25)
Wrapper(GRUCell(2, 3))
Chain(rnn=GRUCell(2, 3), act=jnp.tanh, head=Dense(3, 2))
as_cell(Chain(rnn=Recurrence(GRUCell(2, 3)), act=jnp.tanh))
""".strip().splitlines()
# Each has an override that was ignored when it was recorded, and now computes as the other does.
OVERRIDING = {
    "own.ReluMethod(2, 3)": "LSTMCell(2, 3, activation=jax.nn.relu)",
    "own.HardGates(2, 3)": "GRUCell(2, 3, gate_activation=jax.nn.hard_sigmoid)",
    "own.WithField(2, 3, jnp.sin)": "LSTMCell(2, 3, activation=jnp.sin)",
    "own.Assigned(jnp.sin)": "GRUCell(2, 3, activation=jnp.sin)",
    "own.Renamed(2, 3)": "own.Damped(2, 3)",
    "own.UpdatesFirst(GRUCell(2, 3))": "own.Decaying(GRUCell(2, 3), update_first=True)",
}
LAYERS += OVERRIDING
FUNCTIONS = """
ode_function(CTRNN(2, 3, activation=jax.nn.relu))
ode_function(Relaxation(LSTMCell(2, 3), tau=0.5), jnp.array([1.0, -2.0]))
""".strip().splitlines()
VALUES = """
LSTMState(h=jnp.arange(2.0), c=jnp.ones(2))
solve(lambda t, y, _: {"y": -y["y"]}, {"y": 1.0}, (0.0, 1.0), method=Tsit5(), fixed_steps=4)
fixed_points(RNNCell(1, 1, use_bias=False), {"weight_ih": np.float32([[1]]), \
"weight_hh": np.float32([[2]])}, np.float32([[1]]), np.float32([0]))
steady_state(lambda t, y, _: {"y": 1 - y["y"]}, {"y": 0.0})
Path([0, 1, 3, 4, np.nan], [[1, 2], [np.nan, 0], [2, 1], [0, 5], [9, 9]], kind="cubic")
tuple(Status(number) for number in range(5))
tuple([Status.EVENT, Status.MAX_EVENTS])
Event(max, min, direction=-1, terminal=True)
Jumps([1.0], max)
ode_function(Dense(2, 2))
PerSample({"memory": jnp.arange(2.0)})
solve(lambda t, y, _: -y, 1.0, (0.0, 1.0), method=Tsit5(), fixed_steps=1, max_steps=1, dense=True, \
events=Jumps([0.5], lambda t, y, _, i: 2 * y))
SolveError("solve failed with MAX_STEPS")
own.Total({"token": jax.ShapeDtypeStruct((), jnp.int32)})
""".strip().splitlines()
# A later solver may take other steps, so these are compared with what was read from them.
SOLUTIONS = """
solve(lambda t, y, _: -y, 1.0, (0.0, 0.5, 1.0), method=Tsit5())
solve(lambda t, y, _: y * y, 1.0, (0.0, 0.5, 2.0), method=Tsit5(), throw=False)
jax.vmap(lambda k: solve(lambda t, y, k: k * y, 1.0, (0.0, 1.0), k, method=Tsit5()))(jnp.ones(2))
solve(lambda t, y, _: LSTMState(y.c, -y.h), LSTMState(1.0, 0.0), (0.0, 1.0), method=Rodas4(), \
max_steps=16, dense=True)
solve(lambda t, y, _: -y, 1.0, (0.0, 0.5, 2.0), method=Tsit5(), max_events=2, \
events=Event(lambda t, y, _: y - 0.5, terminal=True))
steady_state(lambda t, y, _: 1 + y * y, 0.0, throw=False)
solve_sde(*2 * [lambda t, y, _: y], 1.0, (0.0, 1.0), key=jax.random.key(0), dt=0.5, calculus="ito")
""".strip().splitlines()
# What another library's model became, by the package that loading needs. Only results are compared.
CONVERTED = {
    "from_keras(keras.Sequential([keras.Input((None, 2)), keras.layers.LSTM(2, activation='gelu', "
    "return_sequences=True, go_backwards=True), keras.layers.Dense(2, 'leaky_relu')]))[0]": "jax",
    "from_keras(keras.Sequential([keras.Input((None, 2)), keras.layers.Bidirectional("
    "keras.layers.GRU(2, recurrent_activation='hard_sigmoid'), merge_mode='mul')]))[0]": "jax",
    "GRUCell(2, 3, gate_activation=HardSigmoid(0.2, 0.5))": "onnx",
    "from_flax(nnx.LSTMCell(2, 3, activation_fn=jax.nn.relu, rngs=nnx.Rngs(0)))[0]": "jax",
    "as_layer(linen.Dense(3), 2)": "flax",
    "as_layer(linen.GRUCell(3), 2)": "flax",
}
SOURCES = [*LAYERS, *FUNCTIONS, *VALUES, *SOLUTIONS, *CONVERTED]


def path_of(source):
    return FOLDER / saved.path_of(source).with_suffix(".pkl").name


def use(value, inputs):
    """What a layer, a field or a field's function gives."""
    if isinstance(value, jc.Layer | jc.Field):
        return saved.run(value, **inputs)
    return value(0.0, inputs["state"], inputs["params"])


def read(solution):
    """What a program reads from a solution, as plain lists."""
    names = "ts", "ys", "y", "status", "ok", "stats", "events", "t_end", "y_end", "brownian"
    found = {name: getattr(solution, name) for name in names if hasattr(solution, name)}
    with contextlib.suppress(AttributeError, ValueError):  # It was not dense.
        found["evaluate"] = solution.evaluate(0.3)
    return {name: leaf.tolist() for name, leaf in saved.named(found).items()}


def converters():
    """The names that the sources in `CONVERTED` use."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras
    from flax import linen, nnx

    from jaxcells.interop.flax import as_layer, from_flax
    from jaxcells.interop.keras import from_keras
    from jaxcells.interop.onnx.activations import HardSigmoid

    functions = as_layer, from_flax, from_keras, HardSigmoid
    return {each.__name__.rpartition(".")[2]: each for each in (keras, linen, nnx, *functions)}


def pickle_of(source):
    """The value with its source and, if it can be called, inputs and their result."""
    value = saved.build(source, **(converters() if source in CONVERTED else {}))
    inputs, result = None, read(value) if source in SOLUTIONS else None
    if source in LAYERS or source in CONVERTED:
        inputs = saved.inputs_for(value)
    elif source in FUNCTIONS:
        inputs = saved.inputs_for(value.field)
        inputs["state"] = jax.tree.map(lambda leaf: leaf[0], inputs["state"])
    if inputs is not None:
        result = use(value, inputs)
    entry = {"source": source, "value": value, "inputs": inputs, "result": result}
    return pickle.dumps(entry, protocol=4)
