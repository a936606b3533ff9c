"""The job from start to end, and what it prints."""

import time
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxcells as jc
from jaxcells.core.types import Params
from jaxcells.demo import data, model, training
from jaxcells.demo.steps import Work, count_steps


def run(epochs: int, seed: int, plot_path: Path | None) -> None:
    """Train, count the solver's steps, and print the test accuracy last."""
    train, test = data.load()
    train, test = data.standardised(train, train), data.standardised(test, train)
    params = model.init(jax.random.key(seed))
    (device,) = jax.tree.leaves(params)[0].devices()
    print(f"device: {device.platform}:{device.id} ({device.device_kind})")
    print(
        f"data: Japanese Vowels, {len(train.lengths)} training and {len(test.lengths)} test series"
    )
    print(f"model: LSTM of {model.UNITS} units in continuous time, {_spread(params)}", flush=True)

    start = time.perf_counter()
    params, losses = _train(params, train, epochs, seed)
    print(f"trained in {time.perf_counter() - start:.0f} s, with compilation; {_spread(params)}")
    predicted = training.predict(params, test)
    work = _report_steps(params, test)

    if plot_path is not None:
        from jaxcells.demo import plot

        hs, taus = work.hs[0, : test.lengths[0]], model.time_constants(params)["h"]
        plot.save(plot_path, losses, epochs, hs, taus, test.speakers, predicted)
        print(f"plot: {plot_path}")
    print(f"test accuracy: {np.mean(predicted == test.speakers):.1%}")


def _train(
    params: Params, recordings: data.Recordings, epochs: int, seed: int
) -> tuple[Params, list[float]]:
    updates = training.train(params, recordings, epochs, np.random.default_rng(seed))
    losses = []
    total = training.count_updates(recordings, epochs)
    with tqdm(total=total, desc="compiling", unit="batch", mininterval=0.5) as bar:
        for update in updates:
            params, loss = update
            losses.append(loss)
            bar.set_description("training", refresh=False)
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update()
    return params, losses


def _report_steps(params: Params, test: data.Recordings) -> Work:
    """Print the steps of the model's own solver, and of an explicit one; return the former's."""
    frames = int(test.lengths.sum())
    own = count_steps(params, test, **dict(model.CELL.solve_options))
    print(f"solver steps over the {frames:,} test frames:")
    print(f"  Rosenbrock23, fixed steps, as trained: {_tally(own, frames)}", flush=True)
    explicit = count_steps(params, test, method=jc.Tsit5())
    if np.isfinite(explicit.hs).all():
        gap = (own.hs - explicit.hs)[test.real]
        print(f"  Tsit5, explicit and adaptive:          {_tally(explicit, frames)}")
        first, second = (
            np.argmax(np.asarray(model.read_out(params, work.hs, test.lengths)), 1)
            for work in (own, explicit)
        )
        print(
            f"  the two differ in h by {np.sqrt(np.mean(gap**2)):.2g} (RMS), and name the same "
            f"speaker for {np.sum(first == second)} of {len(first)} series"
        )
    else:
        print("  Tsit5, explicit and adaptive:          did not finish")
    return own


def _tally(work: Work, frames: int) -> str:
    each = (work.accepted + work.rejected) / frames
    return f"{work.accepted:,} accepted, {work.rejected:,} rejected ({each:.1f} a frame)"


def _spread(params: Params) -> str:
    taus = np.concatenate(list(model.time_constants(params).values()))
    return f"time constants from {taus.min():.2g} to {taus.max():.3g} frames"
