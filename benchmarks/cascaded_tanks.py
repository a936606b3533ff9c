"""A neural ODE and a grey box of the cascaded tanks, scored by a free-run simulation.

The benchmark is that of Schoukens, Mattsson, Wigren and Noël. docs/results.md credits the data, and
lists where the models depart from the published ones.

SciPy's trust-region `least_squares` fits a simulation of the whole training record, with
`jax.jacfwd` of a `Tsit5` solve at `rtol = atol = 1e-6`, in float64. The pump's voltage holds each
sample. A seed draws three starts for the neural ODE and four for the grey box, and the one with the
lowest training cost is kept.

The grey box has x₁' = k (u − u₀) − drain₁ − spill₁ and x₂' = c drain₁ + d spill₁ − drain₂ − spill₂,
where drainᵢ = aᵢ √xᵢ + bᵢ xᵢ and spillᵢ = max(xᵢ − 10 V, 0) / 4 s. Its sensor reads x₂ up to 10 V,
through a parabola plus a piecewise linear correction with a knot at each volt.

The data file has a header and 1,024 rows: `t` in seconds, then the pump's voltage `u` and the lower
level `y`, in volts, of the estimation (`_train`) and validation (`_test`) records.
"""

import argparse
import dataclasses
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import least_squares

import jaxcells as jc
from benchmarks import timing

COLUMNS = ("t", "u_train", "y_train", "u_test", "y_test")
FULL = 10.0  # volts: the highest level that the sensor reads
FOLDS = 4
LEAD_IN = 24  # samples that no fold holds out, because they decide the initial state


class Record(NamedTuple):
    """One experiment: seconds, the pump's volts, and the lower tank's level in volts."""

    times: np.ndarray
    voltages: np.ndarray
    levels: np.ndarray


@dataclasses.dataclass(frozen=True)
class GreyBox:
    """Torricelli's law with losses, a weir at the top of each tank, and a sensor's curve."""

    decay: float = 0.5  # the penalty on the curve's corrections
    starts = 4
    evaluations = 40
    published = 0.18
    knots = np.arange(2, FULL + 1)  # the levels between which the corrections are linear

    def init(self, key):
        """Rates of about 1, half-full tanks and no corrections."""
        rough = jnp.exp(0.2 * jax.random.normal(key, (7,)))
        return {
            "rates": rough[:5],
            "start": FULL / 2 * rough[5:],
            "extras": jnp.zeros(5),
            "curve": jnp.zeros(len(self.knots) - 1),
        }

    def field(self, params, x, u):
        """The rise of the upper and the lower level, in volts a second."""
        pump, upper, inflow, lower, caught = params["rates"]
        dead_zone, losses = params["extras"][0], params["extras"][1:3]
        roots = jnp.sqrt(jnp.maximum(x, 1e-6))
        drained = (jnp.stack([upper, lower]) * roots + losses * x / 5) / 20
        spilt = jnp.maximum(x - FULL, 0) / 4
        filled = jnp.stack([pump * (u - dead_zone) / 20, inflow * drained[0] + caught * spilt[0]])
        return filled - drained - spilt

    def sensor(self, params, level):
        """A parabola through the full level, with corrections."""
        (tilt, bend), empty = params["extras"][3:], 1 - level / FULL
        correction = jnp.interp(level, self.knots, jnp.append(params["curve"], 0))
        return level + tilt * empty + bend * empty**2 + correction

    def penalty(self, params):
        """Residuals that hold the model near the plain law."""
        return jnp.append(0.02 * params["extras"], self.decay * params["curve"])


@dataclasses.dataclass(frozen=True)
class NeuralODE:
    """x₁' = NN(x₁, u) and x₂' = NN(x₁, x₂, u), each added to a first-order lag."""

    decay: float = 0.3  # the penalty on the weights
    starts = 3
    evaluations = 60
    published = 0.33
    networks = tuple(
        jc.Chain(jc.Dense(inputs, 8, activation=jax.nn.softplus), jc.Dense(8, 1, use_bias=False))
        for inputs in (2, 3)
    )

    def init(self, key):
        """Random weights and half-full tanks."""
        pairs = zip(self.networks, jax.random.split(key), strict=True)
        return {"weights": [net.init(k, float) for net, k in pairs], "start": jnp.full(2, FULL / 2)}

    def field(self, params, x, u):
        """The rise of the hidden state and of the level, in volts a second."""
        z = jnp.append(u - 3, (x - 5.5) / 2)  # about standardised, on the training record
        parts = zip(self.networks, params["weights"], (z[:2], z), strict=True)
        learned = jnp.concatenate([net(weights, None, seen)[0] for net, weights, seen in parts])
        return (z[:2] - z[1:] + learned) / 40

    def sensor(self, params, level):
        """The second state is the reading."""
        return level

    def penalty(self, params):
        """Residuals that hold the model near the two lags."""
        return self.decay * ravel_pytree(params["weights"])[0]


MODELS = {"neural-ode": NeuralODE, "grey-box": GreyBox}


def load(path):
    """The training and the test record."""
    data = np.genfromtxt(path, delimiter=",", names=True, ndmin=1)
    if not set(COLUMNS) <= set(names := data.dtype.names or ()):
        raise ValueError(f"{path}: expected the columns {list(COLUMNS)}, got {list(names)}.")
    times, *signals = columns = np.array([data[name] for name in COLUMNS])
    if len(times) < LEAD_IN + FOLDS or not np.isfinite(columns).all():
        raise ValueError(
            f"{path}: expected at least {LEAD_IN + FOLDS} rows of finite numbers, got "
            f"{len(times)} rows, and {np.sum(~np.isfinite(columns))} entries that are not."
        )
    return Record(times, *signals[:2]), Record(times, *signals[2:])


@functools.partial(jax.jit, static_argnums=0)
def simulate(model, params, times, voltages):
    """The readings before they saturate, from the fitted initial state and the pump alone."""
    pump = jc.Path(times, voltages, kind="hold")

    def f(t, x, params):
        return model.field(params, x, pump(t))

    sol = jc.solve(f, params["start"], times, params, method=jc.Tsit5(), rtol=1e-6, atol=1e-6)
    return model.sensor(params, sol.ys[:, 1])


def errors(model, params, record):
    """Of a free-run simulation, at each sample."""
    readings = simulate(model, params, record.times, record.voltages)
    return np.minimum(readings, FULL) - record.levels


def residuals(flat, model, record, used):
    """The errors at the `used` samples, and the penalty."""
    params = ravel_pytree(model.init(jax.random.key(0)))[1](flat)
    misses = simulate(model, params, record.times, record.voltages) - record.levels
    # A saturated sample is only a lower bound. Clipping the others too would hide their slopes.
    misses = jnp.where(record.levels < FULL, misses, jnp.minimum(misses, 0))
    return jnp.append(used * misses, model.penalty(params))


RESIDUALS = jax.jit(residuals, static_argnums=1)
SLOPES = jax.jit(jax.jacfwd(residuals), static_argnums=1)


def jacobian(*args):
    """Of the residuals. Where their solve fails it is 0, which ends that start at its cost."""
    slopes = np.array(SLOPES(*args))
    return slopes if np.isfinite(slopes).all() else np.zeros_like(slopes)


def fit(model, seed, record, used):
    """The params of the best start, by trust-region least squares on the whole simulation."""
    results = []
    for key in jax.random.split(jax.random.key(seed), model.starts):
        flat, unravel = ravel_pytree(model.init(key))
        options = {"args": (model, record, used), "max_nfev": model.evaluations, "ftol": 1e-5}
        results.append(least_squares(RESIDUALS, np.array(flat), jacobian, **options))
    return unravel(min(results, key=lambda result: result.cost).x)


def rmse(misses):
    """The root mean square."""
    return np.sqrt(np.mean(np.square(misses)))


def cross_validate(model, seed, train):
    """The RMSE of each quarter of the training record when it is held out, and their mean."""
    samples, scores = np.arange(len(train.times)), []
    for held in np.array_split(samples[LEAD_IN:], FOLDS):
        params = fit(model, seed, train, ~np.isin(samples, held))
        scores.append(rmse(errors(model, params, train)[held]))
    return "held-out quarters " + ", ".join(f"{score:.3f} V" for score in scores), np.mean(scores)


def fit_and_test(model, seed, train, test):
    """The RMSE on both records, and that on the test record."""
    params = fit(model, seed, train, np.ones(len(train.times), bool))
    trained, tested = (rmse(errors(model, params, record)) for record in (train, test))
    return f"training {trained:.3f} V, test {tested:.3f} V", tested


def main(argv=None):
    """Print each seed's RMSE as it finishes, and each model's mean."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cascaded_tanks", description=__doc__
    )
    parser.add_argument("path", help=f"a .csv or .csv.gz with the columns {', '.join(COLUMNS)}")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the starts")
    parser.add_argument("--decay", type=float, help="the penalty, in place of each model's own")
    parser.add_argument(
        "--no-test", action="store_true", help="for tuning: cross-validate on the training record"
    )
    args = parser.parse_args(argv)
    if args.decay is not None and not 0 <= args.decay < np.inf:
        parser.error(f"expected a finite --decay of at least 0, got {args.decay}")

    jax.config.update("jax_enable_x64", True)
    train, test = load(args.path)
    measure = cross_validate if args.no_test else functools.partial(fit_and_test, test=test)
    print(timing.environment("scipy"))
    for name in args.models:
        model, scores = MODELS[name]() if args.decay is None else MODELS[name](args.decay), []
        for seed in args.seeds:
            start = time.process_time()
            line, score = measure(model, seed, train)
            scores.append(score)
            spent = time.process_time() - start
            print(f"{name}, seed {seed}: {line} ({spent:.0f} CPU seconds)", flush=True)
        print(
            f"{name}: mean {'held-out' if args.no_test else 'test'} RMSE {np.mean(scores):.3f} V; "
            f"published test RMSE {model.published} V",
            flush=True,
        )


if __name__ == "__main__":
    main()
