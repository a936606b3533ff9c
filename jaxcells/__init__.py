"""Recurrent cells and stiff ODE solvers for JAX, with every derivative working by default."""

from jaxcells import _stored
from jaxcells.analysis.fixed_points import fixed_points
from jaxcells.analysis.jacobian import state_jacobian
from jaxcells.analysis.lyapunov import lyapunov_exponents
from jaxcells.cells.antisymmetric import AntisymmetricRNNCell
from jaxcells.cells.causal_conv import CausalConv
from jaxcells.cells.cfc import CfCCell
from jaxcells.cells.conv import ConvGRUCell, ConvLSTMCell
from jaxcells.cells.cornn import CoRNNCell
from jaxcells.cells.deltanet import DeltaNetCell
from jaxcells.cells.gated import GatedCell
from jaxcells.cells.gru import GRUCell
from jaxcells.cells.grud import GRUDCell
from jaxcells.cells.indrnn import IndRNNCell
from jaxcells.cells.kronecker import KroneckerCell
from jaxcells.cells.lem import LEMCell
from jaxcells.cells.linear import LinearCell
from jaxcells.cells.lru import LRUCell
from jaxcells.cells.lstm import LSTMCell, LSTMState
from jaxcells.cells.mamba import MambaCell
from jaxcells.cells.mamba2 import Mamba2Cell
from jaxcells.cells.mgu import MGUCell
from jaxcells.cells.minimal import MinGRUCell, MinLSTMCell
from jaxcells.cells.rnn import RNNCell
from jaxcells.cells.s5 import S5Cell
from jaxcells.cells.xlstm import MLSTMCell, SLSTMCell
from jaxcells.continuous.cde import CDECell
from jaxcells.continuous.ctrnn import CTRNN
from jaxcells.continuous.field import Field, ode_function
from jaxcells.continuous.gru_ode import GRUODE
from jaxcells.continuous.ltc import LTC
from jaxcells.continuous.neural_ode import NeuralODE
from jaxcells.continuous.ode_cell import ODECell
from jaxcells.continuous.ode_rnn import ODERNNCell
from jaxcells.continuous.relaxation import Relaxation
from jaxcells.continuous.sde_cell import SDECell
from jaxcells.core.cell import Cell
from jaxcells.core.layer import Layer, setup
from jaxcells.core.mapping import PerSample
from jaxcells.core.wrapper import Wrapper
from jaxcells.layers.as_cell import as_cell
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.chain import Chain
from jaxcells.layers.dense import Dense
from jaxcells.layers.dropout import Dropout
from jaxcells.layers.layer_norm import LayerNorm, RMSNorm
from jaxcells.layers.mixed_precision import MixedPrecision
from jaxcells.layers.recurrence import Recurrence
from jaxcells.layers.reset import reset_state
from jaxcells.layers.residual import Residual
from jaxcells.layers.rollout import rollout
from jaxcells.layers.rtrl import RTRL, RTRLState
from jaxcells.layers.zoneout import Zoneout
from jaxcells.linalg.jacobian import jacobian
from jaxcells.linalg.kron import kron_matvec
from jaxcells.ode.adjoint import InterpolatingAdjoint
from jaxcells.ode.delay.solve import solve_dde
from jaxcells.ode.events.declared import Event, Jumps
from jaxcells.ode.methods.auto import Auto
from jaxcells.ode.methods.classical import RK4, Euler, Heun
from jaxcells.ode.methods.dop853 import DOP853
from jaxcells.ode.methods.dopri5 import Dopri5
from jaxcells.ode.methods.rock4 import ROCK4
from jaxcells.ode.methods.rodas4 import Rodas4
from jaxcells.ode.methods.rodas5p import Rodas5P
from jaxcells.ode.methods.rosenbrock23 import Rosenbrock23
from jaxcells.ode.methods.trapezoid import Trapezoid
from jaxcells.ode.methods.tsit5 import Tsit5
from jaxcells.ode.noise.solve import solve_sde
from jaxcells.ode.path import Path
from jaxcells.ode.solution import Solution
from jaxcells.ode.solve import solve
from jaxcells.ode.status import SolveError, Status
from jaxcells.ode.steady import steady_state

__version__ = "0.3.0"

__all__ = [
    "CTRNN",
    "DOP853",
    "GRUODE",
    "LTC",
    "RK4",
    "ROCK4",
    "RTRL",
    "AntisymmetricRNNCell",
    "Auto",
    "Bidirectional",
    "CDECell",
    "CausalConv",
    "Cell",
    "CfCCell",
    "Chain",
    "CoRNNCell",
    "ConvGRUCell",
    "ConvLSTMCell",
    "DeltaNetCell",
    "Dense",
    "Dopri5",
    "Dropout",
    "Euler",
    "Event",
    "Field",
    "GRUCell",
    "GRUDCell",
    "GatedCell",
    "Heun",
    "IndRNNCell",
    "InterpolatingAdjoint",
    "Jumps",
    "KroneckerCell",
    "LEMCell",
    "LRUCell",
    "LSTMCell",
    "LSTMState",
    "Layer",
    "LayerNorm",
    "LinearCell",
    "MGUCell",
    "MLSTMCell",
    "Mamba2Cell",
    "MambaCell",
    "MinGRUCell",
    "MinLSTMCell",
    "MixedPrecision",
    "NeuralODE",
    "ODECell",
    "ODERNNCell",
    "Path",
    "PerSample",
    "RMSNorm",
    "RNNCell",
    "RTRLState",
    "Recurrence",
    "Relaxation",
    "Residual",
    "Rodas4",
    "Rodas5P",
    "Rosenbrock23",
    "S5Cell",
    "SDECell",
    "SLSTMCell",
    "Solution",
    "SolveError",
    "Status",
    "Trapezoid",
    "Tsit5",
    "Wrapper",
    "Zoneout",
    "as_cell",
    "fixed_points",
    "jacobian",
    "kron_matvec",
    "lyapunov_exponents",
    "ode_function",
    "reset_state",
    "rollout",
    "setup",
    "solve",
    "solve_dde",
    "solve_sde",
    "state_jacobian",
    "steady_state",
]

_stored.register()
