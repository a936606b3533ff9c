"""Train an LSTM on padded sequences, with each batch split over processes and their devices.

Without flags it runs as one process. See docs/gpu.md for several.
"""

import argparse

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxcells as jc

BATCH, MAX_LENGTH = 32, 12
MODEL = jc.Chain(jc.Recurrence(jc.LSTMCell(1, 16), return_sequence=False), jc.Dense(16, 1))
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def load_sample(index):
    """A padded sequence, its length and its mean, which is the target. Put your own data here."""
    rng = np.random.default_rng(index)
    length = rng.integers(1, MAX_LENGTH + 1, dtype=np.int32)
    xs = np.zeros((MAX_LENGTH, 1), np.float32)
    xs[:length] = rng.normal(size=(length, 1))
    return xs, length, xs[:length].mean(0)


def load_batch(step, rows, sharding):
    """The whole batch of a step, of which this process reads and holds only its `rows`."""
    samples = [load_sample(step * BATCH + row) for row in rows]
    columns = map(np.stack, zip(*samples, strict=True))
    return [jax.make_array_from_process_local_data(sharding, column) for column in columns]


def initial_params():
    """The same in every process, because the key is."""
    return MODEL.init(jax.random.key(0))


def loss_of(params, xs, lengths, targets):
    """The mean over the whole batch, so the compiler averages the gradient over all devices."""
    predictions, _ = MODEL(params, None, xs, lengths=lengths)
    return optax.squared_error(predictions, targets).mean()


@jax.jit
def update(params, opt_state, batch):
    loss, grads = jax.value_and_grad(loss_of)(params, *batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def train(steps):
    if BATCH % jax.device_count():
        raise ValueError(f"Got {jax.device_count()} devices; expected a divisor of {BATCH}.")
    mesh = Mesh(jax.devices(), ("batch",))
    split = NamedSharding(mesh, PartitionSpec("batch"))
    replicated = NamedSharding(mesh, PartitionSpec())
    rows = np.split(np.arange(BATCH), jax.process_count())[jax.process_index()]
    print(f"loading rows {rows[0]} to {rows[-1]} of each batch")

    params = jax.jit(initial_params, out_shardings=replicated)()
    opt_state = jax.jit(OPTIMIZER.init, out_shardings=replicated)(params)
    for step in range(steps):
        params, opt_state, loss = update(params, opt_state, load_batch(step, rows, split))
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step}: loss {float(loss):.5f}")
    return params


def named_arrays(params):
    """The params as NumPy arrays, under names such as "layer_1/bias"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", metavar="IP:PORT", help="where process 0 listens")
    parser.add_argument("--num-processes", type=int, help="how many processes take part")
    parser.add_argument("--process-id", type=int, help="which of them this is, from 0")
    parser.add_argument("--steps", type=int, default=100, help="the number of updates")
    parser.add_argument("--output", metavar="FILE.npz", help="where to save the trained params")
    args = parser.parse_args(argv)

    cluster = (args.coordinator, args.num_processes, args.process_id)
    if cluster != (None, None, None):
        if None in cluster:
            parser.error(
                "expected all or none of --coordinator, --num-processes and --process-id, "
                f"got {cluster}"
            )
        # This must come before the first computation.
        jax.distributed.initialize(
            *cluster,
            coordinator_bind_address=args.coordinator,  # The default is every interface.
            cluster_detection_method="deactivate",
        )

    params = train(args.steps)
    if args.output:
        np.savez(args.output, **named_arrays(params))


if __name__ == "__main__":
    main()
