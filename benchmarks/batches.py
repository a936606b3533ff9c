"""Batches of solves and their gradients beside gradsolve, at equal achieved error, in float64.

gradsolve records each member's steps, and differentiates a replay of them. So its gradient is timed
twice: with the recording, and with the steps reused, which holds only near the recorded inputs.

Its `solve` and `grad_closure` compile anew at every call, unless the engine is a fused kernel. To
charge it for none of that, this calls the loops beneath them, and so needs one exact version.
"""

import argparse
import functools
import math
import types
from collections.abc import Callable
from typing import NamedTuple

import gradsolve
import jax
import jax.numpy as jnp
import numpy as np
from gradsolve.api import ENGINE_REGISTRY
from gradsolve.solvers import record_jax, rodas5p_replay, tsit5_replay, vern7_replay
from gradsolve.warp import warp_replay

from benchmarks import timing
from benchmarks.stiff import compare, programs, reference, report
from benchmarks.stiff.problems import Problem, published
from benchmarks.stiff.solvers import DEFAULT, OURS, Result, Solver

PEER, REUSED = "gradsolve", "gradsolve, steps reused"
HEADER = "batch", "", "error", "ms", "peer", "speed over it"
LONGEST = 512  # The most steps in a replay, whose memory grows with them.
FIRST_STEPS = (1e-2, 1e-4)  # As shares of the span. The first is gradsolve's own.
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


class Engine(NamedTuple):
    """One of gradsolve's: a `method` for its loop in JAX, or else a kernel, which may `record`."""

    name: str
    replay: Callable | None = None
    method: object = None
    record: Callable | None = None


# The likely winners come first, so that the sweeps of the rest can stop early.
STIFF = (
    Engine("rodas5p_replay", rodas5p_replay.replay_rodas5p_jax, rodas5p_replay.RODAS5P_METHOD),
    Engine(
        "warp_rosenbrock",
        warp_replay.replay_solve_rosenbrock_jax,
        record=warp_replay.record_rosenbrock,
    ),
    Engine("cuda_rosenbrock23"),
)
NON_STIFF = (
    Engine("warp_ode", warp_replay.replay_solve_jax, record=warp_replay.record),
    Engine("tsit5_replay", warp_replay.replay_solve_jax, tsit5_replay.TSIT5_METHOD),
    Engine("vern7_replay", vern7_replay.replay_vern7_jax, vern7_replay.VERN7_METHOD),
    Engine("cuda_tsit5"),
)


def lorenz():
    """The problem of gradsolve's own benchmarks, which is not stiff."""

    def written_in(xp):
        def f(t, state, args):
            (x, y, z), (sigma, beta, rho) = state, args[0]
            return xp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

        return f

    y0, args = np.array([1.0, 0.0, 0.0]), (np.array([10.0, 8 / 3, 28.0]),)
    return Problem("Lorenz", 1.0, 1.0, y0, args, written_in(jnp), written_in(np), stiff=False)


# gradsolve has hand-written kernels for both, which it finds by these names.
PROBLEMS = {"hires": lambda: published("HIRES"), "lorenz": lorenz}


class Batch:
    """`size` members of a problem, each with its own first state and its own copy of the constants.

    `ours`, `solve` and `gradient` turn a tolerance and a setting into a call that is ready to time.
    """

    def __init__(self, name, size):
        self.problem = problem = PROBLEMS[name]()
        self.on_host = (
            np.resize(reference.starts(problem), (size, problem.y0.size)),
            np.tile(problem.args[0], (size, 1)),
        )
        self.inputs = jax.device_put(self.on_host)
        self.theirs = types.SimpleNamespace(
            name=name,
            dim=problem.y0.size,
            t0=0.0,
            t1=problem.end,
            is_stiff=problem.stiff,
            f_jax=lambda t, y, constants: problem.f(t, y, (constants,)),
        )
        self.engines = []
        for engine in STIFF if problem.stiff else NON_STIFF:
            if ENGINE_REGISTRY[engine.name].supports(self.theirs):
                self.engines.append(engine)
            else:
                print(f"gradsolve's {engine.name} is absent: it needs Warp or nvcc.")

    def ours(self, kind):
        run = jax.vmap(kind(self.problem, DEFAULT).function, (0, 0, None, None))
        program = programs.Program(run, self.inputs[0], self.inputs[1:])
        return program.bind(program.compile(DEFAULT))

    def solve(self, engine, rtol, setting):
        if engine.method:
            choice = jax.device_put((rtol, setting["first step"]))
            return functools.partial(_solve, self.problem, engine.method, *self.inputs, *choice)
        y0, constants = self.on_host
        constants = constants if constants.size else np.zeros((len(y0), 1))  # It wants a column.

        def call():
            found = gradsolve.solve(
                self.theirs, y0, constants, engine=engine.name, **self._options(rtol)
            )
            if found.route.actual != engine.name:
                raise RuntimeError(f"Expected {engine.name} to run, but got {found.route}.")
            steps = found.accepted_steps + found.rejected_steps
            return Result(found.y_final, np.isfinite(found.y_final), steps)

        return call

    def gradient(self, engine, rtol, setting, *, reuse=False, scout=False):
        """A `scout` replays one member, padded, so that one compilation serves every tolerance."""
        if (steps := self._record(engine, rtol, LONGEST)) is None:
            return lambda: Result(None, False, math.inf)
        length = steps.shape[1]
        replay = self._replay(engine.replay, setting["remat"])
        if scout:
            padded = np.pad(steps[:1], ((0, 0), (0, LONGEST - length)))
            return lambda: Result(replay(*(x[:1] for x in self.on_host), padded), True, length)
        steps = jax.device_put(steps)
        room = max(32, 2 ** math.ceil(math.log2(length)))  # A longer buffer slows the recording.

        def call():
            taken = steps if reuse else self._record(engine, rtol, room)
            return Result(replay(*self.inputs, taken), True, length)

        jax.block_until_ready(call())  # It compiles for each length.
        return call

    def _options(self, rtol):
        return {"rtol": rtol, "atol": self.problem.scale * rtol, "device": DEVICE}

    def _record(self, engine, rtol, room):
        """Each member's accepted steps, padded with zeros, or None if some take over `room`."""
        if engine.method:
            _, steps, counts, _, status = jax.device_get(
                _record(self.problem, engine.method, room, *self.inputs, rtol, FIRST_STEPS[0])
            )
            return None if status.any() else steps[:, : counts.max()]
        try:  # Here the limit counts rejected steps too.
            options = self._options(rtol) | {"max_steps": 4 * room}
            steps = engine.record(self.theirs, *self.on_host, **options)[2]
        except RuntimeError as error:
            if "max_steps" not in str(error):
                raise
            return None
        return steps if steps.shape[1] <= room else None

    @functools.cache  # noqa: B019, as there are only a few batches.
    def _replay(self, replay, remat):
        weights = reference.loss_weights(self.problem)

        def loss(y0, constants, steps):
            return (replay(self.theirs, y0, constants, steps, remat=remat) @ weights).sum()

        return jax.jit(jax.grad(loss, (0, 1)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _record(problem, method, room, y0, constants, rtol, first_step):
    """gradsolve's adaptive loop, with the tolerance traced."""
    run = record_jax._record_one_traj(
        method,
        lambda t, y, constants: problem.f(t, y, (constants,)),
        t0=0.0,
        t1=problem.end,
        rtol=rtol,
        atol=problem.scale * rtol,
        dt0=first_step * problem.end,
        max_steps=problem.max_steps,
        cap=room,
        floor=0.0,
    )
    return jax.vmap(run)(y0, constants)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(problem, method, *inputs):
    """The same without its record, which XLA can then drop."""
    y, _, accepted, rejected, status = _record(problem, method, LONGEST, *inputs)
    return Result(y, status == 0, accepted + rejected)


def solves(batch):
    """The sweeps of a solve: ours, and each engine's at each setting."""
    problem = batch.problem
    error, limit = functools.partial(reference.state_error, problem), problem.max_steps
    curves = [compare.sweep(batch.ours(programs.single), DEFAULT, {}, error, limit)]
    for engine in batch.engines:
        bind, grid = functools.partial(batch.solve, engine), {"first step": FIRST_STEPS}
        solver = Solver(PEER, engine.name, bind, grid if engine.method else {})
        jax.block_until_ready(bind(1e-3, solver.settings()[0])())  # It compiles.
        for setting in solver.settings():
            curves.append(compare.sweep(bind, solver, setting, error, limit, curves))
    return curves


def gradients(batch):
    """The same for each member's gradient, in its first state and its constants."""
    problem = batch.problem

    def error(gradient):
        return reference.gradient_error(problem, jax.tree.map(lambda x: np.array(x)[0], gradient))

    curves = [compare.sweep(batch.ours(programs.gradient), DEFAULT, {}, error, problem.max_steps)]
    for engine in (engine for engine in batch.engines if engine.replay):
        # Each tolerance costs a compilation, so only those around the targets are run in full.
        bind = functools.partial(batch.gradient, engine, scout=True)
        scout = compare.sweep(
            bind, Solver(PEER, engine.name, bind), {"remat": True}, error, LONGEST
        )
        near = sorted({p.rtol for t in compare.TARGETS for p in scout.bracket(t)}, reverse=True)
        for library in (PEER, REUSED):
            bind = functools.partial(batch.gradient, engine, reuse=library == REUSED)
            solver = Solver(library, engine.name, bind, {"remat": (True, False)})
            for setting in solver.settings():
                curves.append(compare.sweep(bind, solver, setting, error, LONGEST, curves, near))
    return curves


def rows(name, size, budget):
    """Our time, and our speed over gradsolve's best. The settings that won are printed."""
    batch = Batch(name, size)
    case = f"{size} of {batch.problem.name}"
    for job, sweeps, peers in ("solve", solves, [PEER]), ("gradient", gradients, [PEER, REUSED]):
        race = compare.race(sweeps(batch), budget)
        print(f"\n### {case}: {job}\n\n{report.details(race)}\n", flush=True)
        for target in compare.TARGETS:
            ours = race.cost(OURS, target)
            for peer in peers:
                ratio = f"{race.cost(peer, target) / ours:.2f}×"
                yield case, job, f"{target:.0e}", timing.milliseconds(ours), peer, ratio


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--size", type=int, default=reference.BATCH, help="members of a batch")
    parser.add_argument("--budget", type=float, default=3.0, help="seconds of timing a table")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(timing.environment("gradsolve"), flush=True)
    found = [row for name in options.problems for row in rows(name, options.size, options.budget)]
    print(timing.table(HEADER, found))


if __name__ == "__main__":
    main()
