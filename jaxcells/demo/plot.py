"""The figure of a run. Importing this module needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxcells.demo.data import SPEAKERS


def save(
    path: Path,
    losses: Sequence[float],
    epochs: int,
    hs: np.ndarray,
    taus: np.ndarray,
    speakers: np.ndarray,
    predicted: np.ndarray,
) -> None:
    """Draw the loss, the outputs `hs` of one utterance coloured by `taus`, and the confusions."""
    figure = Figure(figsize=(13, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(1, 1.2, 0.9))

    left.plot(np.arange(1, len(losses) + 1) * epochs / len(losses), losses)
    left.set(title="Training loss", xlabel="epoch", ylabel="cross-entropy of a batch")

    shades = ScalarMappable(LogNorm(taus.min(), taus.max()), "viridis")
    for h, colour in zip(hs.T, shades.to_rgba(taus), strict=True):
        middle.plot(np.arange(1, len(h) + 1), h, color=colour, linewidth=1)
    middle.set(title="The units on one test utterance", xlabel="frame", ylabel="h")
    middle.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(shades, ax=middle, label="time constant of h (frames)")

    counts = np.zeros((SPEAKERS, SPEAKERS), int)
    np.add.at(counts, (speakers, predicted), 1)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    right.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.5 else "black"
        right.text(column, row, str(counts[row, column]), ha="center", va="center", color=ink)
    names = [str(speaker + 1) for speaker in range(SPEAKERS)]
    right.set_xticks(range(SPEAKERS), names)
    right.set_yticks(range(SPEAKERS), names)
    right.set(
        title=f"Test split: {counts.trace()} of {counts.sum()} right",
        xlabel="predicted speaker",
        ylabel="true speaker",
    )
    figure.savefig(path, dpi=120)
