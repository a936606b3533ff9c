"""Training through the solver, and prediction."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from jaxcells.core.types import Params
from jaxcells.demo import model
from jaxcells.demo.data import SPEAKERS, Recordings

# Chosen by the training loss and a held-out third of the training split, not by the test split.
EPOCHS = 25
BATCH_SIZE = 27
LEARNING_RATE = 1e-2
INPUT_NOISE = 0.5
LABEL_SMOOTHING = 0.1

_DIRECTION = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())


class NotFiniteError(ArithmeticError):
    """The model gave NaN or infinity."""


def count_updates(recordings: Recordings, epochs: int) -> int:
    """How many times `train` yields."""
    return epochs * (len(recordings.lengths) // BATCH_SIZE)


def train(
    params: Params, recordings: Recordings, epochs: int, rng: np.random.Generator
) -> Iterator[tuple[Params, float]]:
    """Run Adam with a cosine decay; yield the new params and the batch's loss at each update.

    Raises:
        NotFiniteError: If a loss is NaN or infinite.
    """
    total = count_updates(recordings, epochs)
    rates = LEARNING_RATE * (1 + np.cos(np.pi * np.arange(total) / total)) / 2
    moments = _DIRECTION.init(params)
    for index, batch in enumerate(_noisy_batches(recordings, epochs, rng)):
        params, moments, loss = _update(params, moments, batch, np.float32(rates[index]))
        if not np.isfinite(loss):
            raise NotFiniteError(
                f"the loss is {float(loss)} at update {index + 1} of {total}: training diverged "
                "or a solve failed. Try another --seed."
            )
        yield params, float(loss)


def predict(params: Params, recordings: Recordings) -> np.ndarray:
    """The most likely speaker of each utterance.

    Raises:
        NotFiniteError: If a score is NaN or infinite.
    """
    scores = np.asarray(_logits(params, recordings))
    if failed := np.count_nonzero(~np.isfinite(scores).all(1)):
        raise NotFiniteError(
            f"the scores of {failed} of {len(scores)} utterances are not finite: training "
            "diverged or a solve failed. Try another --seed."
        )
    return scores.argmax(1)


def _noisy_batches(
    recordings: Recordings, epochs: int, rng: np.random.Generator
) -> Iterator[Recordings]:
    for _ in range(epochs):
        order = rng.permutation(len(recordings.lengths))
        for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
            batch = recordings.take(order[start : start + BATCH_SIZE])
            noise = INPUT_NOISE * rng.standard_normal(batch.frames.shape, np.float32)
            yield batch._replace(frames=batch.frames + noise)


def _loss(params: Params, batch: Recordings) -> Array:
    targets = optax.smooth_labels(jax.nn.one_hot(batch.speakers, SPEAKERS), LABEL_SMOOTHING)
    return optax.softmax_cross_entropy(model.logits(params, batch), targets).mean()


@jax.jit
def _update(
    params: Params, moments: Any, batch: Recordings, rate: Array
) -> tuple[Params, Any, Array]:
    loss, gradient = jax.value_and_grad(_loss)(params, batch)
    direction, moments = _DIRECTION.update(gradient, moments)
    params = jax.tree.map(lambda p, d: p - rate * d, params, direction)
    return model.restrained(params), moments, loss


_logits = jax.jit(model.logits)
