"""A neural CDE, an ODE-RNN or GRU-D on Character Trajectories, with points dropped at random.

The task is that of Table 1 in Kidger, Morrill, Foster and Lyons (2020). docs/results.md credits the
data, and lists where the training departs from theirs.

A dropped point loses all its channels. Time is a fourth channel, and each is normalised by the
training part. Adam runs on batches of 32, and a `Dense` reads the state at the last kept point. The
`CDECell` has 32 units, and a field of a ReLU layer of 32 and a tanh layer. The `ODERNNCell` has a
`GRUCell` of 32 units, and a drift of three tanh layers of 32 and a linear one. The `GRUDCell` has
47 units. `RECIPES` holds the other settings.

In the data file, `values_int16` (342939, 3) holds all series end to end, without leading and
trailing zeros: differentiated x, y and pen force. The scalar `scale`, 1/2048, restores them to
within 2.5e-4. `lengths` (60 to 182) and `labels` (0 to 19) have an entry for each of the 2,858
series.
"""

import argparse
import functools
import itertools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcells as jc

KEYS = ("values_int16", "scale", "lengths", "labels")
HELD_OUT = 0.15  # for validation, and as much again for the test
BATCH = 32
CHANNELS = 4  # the pen's three, and time
CLASSES = 20
MEMORY = 80  # about the mean number of kept points
DROPPED = (30, 50, 70)  # in %


class Recipe(NamedTuple):
    """A model's published test accuracy, in % for each of `DROPPED`, and how it is trained here."""

    published: tuple[float, ...]
    tuned_at: int = 30  # the % dropped when the settings were chosen, which decides the split
    epochs: int = 30
    rate: float = 1e-2  # the first learning rate
    decay: float = 0.0  # of the weights, as in AdamW
    smoothing: float = 0.0  # of the labels
    stretch: float = 0.0  # the deviation of the log of a random factor on a series' channel
    deviation: float = 1.0  # of each normalised channel
    kind: str = "linear"  # of a CDE's path
    layers: int = 1  # the hidden ones of a CDE's field


RECIPES = {
    "CDE": Recipe(
        (99.2, 99.3, 99.4),
        tuned_at=70,
        epochs=60,
        decay=0.2,
        smoothing=0.1,
        stretch=0.1,
        deviation=0.5,
    ),
    "ODE-RNN": Recipe((97.9, 97.5, 96.7)),
    "GRU-D": Recipe((93.2, 92.7, 90.8)),
}


class Series(NamedTuple):
    """Labelled series, with the kept points of each packed at its start."""

    xs: np.ndarray  # (N, T, CHANNELS)
    times: np.ndarray  # (N, T)
    lengths: np.ndarray  # (N,)
    labels: np.ndarray  # (N,)

    def rows(self, index):
        """The series at `index`."""
        return Series(*(part[index] for part in self))


def load(path):
    """Return a list of `(length, 3)` arrays, and their labels."""
    with np.load(path) as file:
        if not set(KEYS) <= set(file):
            raise ValueError(f"{path}: expected the arrays {list(KEYS)}, got {list(file)}.")
        values, scale, lengths, labels = (file[key] for key in KEYS)
    if values.shape != (shape := (int(lengths.sum()), CHANNELS - 1)):
        raise ValueError(f"{path}: expected values_int16 of shape {shape}, got {values.shape}.")
    if labels.shape != lengths.shape or not np.isin(labels, range(CLASSES)).all():
        raise ValueError(
            f"{path}: expected {len(lengths)} labels from 0 to {CLASSES - 1}, got {labels}."
        )
    return np.split(values * scale, np.cumsum(lengths)[:-1]), labels.astype(np.int32)


def thin(rng, series, labels, share, time_step):
    """Drop a share of the points of each series at random, and add the time as a channel."""
    lengths = np.array([len(one) - int(share * len(one)) for one in series], np.int32)
    xs = np.zeros((len(series), lengths.max(), CHANNELS), np.float32)
    for row, one, length in zip(xs, series, lengths, strict=True):
        kept = np.sort(rng.choice(len(one), length, replace=False))
        row[:length] = np.column_stack([one[kept], kept * time_step])
    return Series(xs, xs[..., -1], lengths, labels)


def split(rng, data, deviation):
    """Stratified training, validation and test parts, normalised by the training part."""
    groups = [rng.permutation(np.flatnonzero(data.labels == label)) for label in range(CLASSES)]
    cut = [np.split(group, round(HELD_OUT * len(group)) * np.array([1, 2])) for group in groups]
    test, validation, train = map(np.concatenate, zip(*cut, strict=True))
    seen = data.xs[train][np.arange(data.xs.shape[1]) < data.lengths[train, None]]
    data = data._replace(xs=(data.xs - seen.mean(0)) / seen.std(0) * deviation)
    return data.rows(train), data.rows(validation), data.rows(test)


def long_memory(sign):
    """Gate biases with which a unit starts out keeping its state for up to `MEMORY` steps.

    `sign` is 1 where the update gate weighs the old state, and −1 where it weighs the candidate.
    """

    def update_gate(key, shape, dtype):
        # Halved, because the gate adds two biases.
        return sign * jnp.log(jax.random.uniform(key, shape, dtype, 1, MEMORY)) / 2

    return None, update_gate, None


@functools.cache  # so that the seeds share one compilation
def build(name, kind, layers):
    """A classifier with the paper's number of units, which reads the last kept point's state."""
    if name == "CDE":
        units = 32
        hidden = [jc.Dense(units, units, activation=jax.nn.relu)] * layers
        field = jc.Chain(*hidden, jc.Dense(units, units * CHANNELS, activation=jnp.tanh))
        cell = jc.CDECell(CHANNELS, units, field, kind=kind, method=jc.Tsit5(), fixed_steps=1)
    elif name == "ODE-RNN":
        units = 32
        hidden = [jc.Dense(units, units, activation=jnp.tanh)] * 3
        drift = jc.Chain(*hidden, jc.Dense(units, units))
        gru = jc.GRUCell(CHANNELS, units, init_bias=long_memory(1))
        cell = jc.ODERNNCell(gru, drift, method=jc.Tsit5(), fixed_steps=1)
    else:
        units = 47
        cell = jc.GRUDCell(CHANNELS, units, init_bias=long_memory(-1))
    sequence = jc.Recurrence(cell, return_sequence=False)
    return jc.Chain(sequence, jc.Dense(units, CLASSES))


@functools.partial(jax.jit, static_argnums=0)
def evaluate(model, params, data, smoothing=0.0):
    """The mean cross-entropy and the accuracy."""
    logits, _ = model(params, None, data.xs, lengths=data.lengths, times=data.times)
    targets = optax.smooth_labels(jax.nn.one_hot(data.labels, CLASSES), smoothing)
    losses = optax.softmax_cross_entropy(logits, targets)
    return losses.mean(), (logits.argmax(-1) == data.labels).mean()


ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())


@functools.partial(jax.jit, static_argnums=0)
def run_epoch(model, params, moments, batches, rate, decay, smoothing):
    """One step of Adam for each batch."""

    def step(carry, batch):
        params, moments = carry
        grads, _ = jax.grad(evaluate, 1, has_aux=True)(model, params, batch, smoothing)
        updates, moments = ADAM.update(grads, moments)
        params = jax.tree.map(lambda p, u: p - rate * (u + decay * p), params, updates)
        return (params, moments), None

    return jax.lax.scan(step, (params, moments), batches)[0]


def fit(model, seed, rng, train, validation, recipe, verbose):
    """Return the best epoch on the validation part, its accuracy there, and its params."""
    params = model.init(jax.random.key(seed))
    moments, history, count = ADAM.init(params), [], len(train.labels)
    for epoch in range(1, recipe.epochs + 1):
        order = rng.permutation(count)[: count - count % BATCH].reshape(-1, BATCH)
        batches = train.rows(order)
        if recipe.stretch:
            noise = rng.standard_normal((*order.shape, 1, CHANNELS), np.float32)
            batches = batches._replace(xs=batches.xs * np.exp(recipe.stretch * noise))
        rate = recipe.rate * (1 + np.cos(np.pi * (epoch - 1) / recipe.epochs)) / 2
        params, moments = run_epoch(
            model, params, moments, batches, rate, recipe.decay, recipe.smoothing
        )
        loss, accuracy = map(float, evaluate(model, params, validation))
        if not np.isfinite(loss):
            raise FloatingPointError(f"The validation loss is {loss} after epoch {epoch}.")
        history.append((accuracy, -loss, epoch, params))
        if verbose:
            print(f"  epoch {epoch}: validation loss {loss:.3f}, {accuracy:.1%}", flush=True)
    accuracy, _, epoch, params = max(history)
    return epoch, accuracy, params


def measure(name, dropped, seed, series, labels, args):
    """Train one model, print its line, and return the accuracy of the last part scored."""
    start, rng = time.process_time(), np.random.default_rng(0)
    given = {option: value for option in Recipe._fields if (value := vars(args).get(option))}
    recipe = RECIPES[name]._replace(**given)
    model = build(name, recipe.kind, recipe.layers)
    data = thin(np.random.default_rng(0), series, labels, dropped / 100, args.time_step)
    # The split is drawn after the points dropped in tuning. So it is the same for all seeds and
    # shares, or tuning on one would see the test series of another.
    thin(rng, series, labels, recipe.tuned_at / 100, args.time_step)
    train, validation, test = split(rng, data, recipe.deviation)
    epoch, accuracy, params = fit(model, seed, rng, train, validation, recipe, args.verbose)
    line = f"  seed {seed}: epoch {epoch} of {recipe.epochs}, validation {accuracy:.2%}"
    if not args.no_test:
        accuracy = float(evaluate(model, params, test)[1])
        line += f", test {accuracy:.2%}"
    print(f"{line} ({time.process_time() - start:.0f} CPU seconds)", flush=True)
    return accuracy


def main(argv=None):
    """Print each seed's result as it finishes, and each model's mean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help=f"an .npz file with the arrays {', '.join(KEYS)}")
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=["CDE"])
    parser.add_argument(
        "--dropped", nargs="+", type=int, choices=DROPPED, default=DROPPED, help="in %%"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the weights")
    parser.add_argument("--epochs", type=int, help="in place of each model's own")
    parser.add_argument("--rate", type=float, help="the first learning rate")
    parser.add_argument("--kind", choices=("linear", "cubic"), help="of the CDE's path")
    parser.add_argument("--layers", type=int, help="the hidden ones of the CDE's field")
    parser.add_argument("--time-step", type=float, default=0.01, help="between undropped points")
    parser.add_argument("--no-test", action="store_true", help="for tuning: skip the test part")
    parser.add_argument("--verbose", action="store_true", help="print every epoch")
    args = parser.parse_args(argv)
    for option in ("epochs", "rate", "layers", "time_step"):
        if (value := getattr(args, option)) is not None and not value > 0:
            parser.error(f"expected a positive --{option.replace('_', '-')}, got {value}")

    series, labels = load(args.path)
    for name, dropped in itertools.product(args.models, args.dropped):
        print(f"{name}, {dropped}% dropped", flush=True)
        runs = [measure(name, dropped, seed, series, labels, args) for seed in args.seeds]
        scores = 100 * np.array(runs)
        spread = f" ± {scores.std(ddof=1):.2f}" if len(scores) > 1 else ""
        part = "validation" if args.no_test else "test"
        print(
            f"  mean {part} accuracy {scores.mean():.2f}%{spread}; "
            f"published test accuracy {RECIPES[name].published[DROPPED.index(dropped)]}%",
            flush=True,
        )


if __name__ == "__main__":
    main()
