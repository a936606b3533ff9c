"""The Japanese Vowels recordings. `japanese_vowels.md` gives their source and licence."""

from importlib import resources
from typing import Any, NamedTuple

import numpy as np

CHANNELS = 12
SPEAKERS = 9


class Recordings(NamedTuple):
    """Utterances, padded with zeros to one length.

    Attributes:
        frames: `(count, T, CHANNELS)` cepstral coefficients.
        lengths: `(count,)` numbers of real frames.
        speakers: `(count,)` labels, from 0 to `SPEAKERS − 1`.
    """

    frames: Any
    lengths: Any
    speakers: Any

    def take(self, index: Any) -> "Recordings":
        """The utterances at `index`."""
        return Recordings(*(part[index] for part in self))

    @property
    def real(self) -> Any:
        """`(count, T)` booleans, false on the padding."""
        return self.lengths[:, None] > np.arange(self.frames.shape[1])[None]


def load() -> tuple[Recordings, Recordings]:
    """The standard training and test splits, as published."""
    path = resources.files("jaxcells.demo") / "japanese_vowels.npz"
    with path.open("rb") as file, np.load(file) as stored:
        return _padded(stored, "train"), _padded(stored, "test")


def standardised(recordings: Recordings, reference: Recordings) -> Recordings:
    """Shift and scale each channel by its mean and deviation over the frames of `reference`."""
    frames = reference.frames[reference.real]
    scaled = (recordings.frames - frames.mean(0)) / frames.std(0)
    return recordings._replace(frames=(scaled * recordings.real[..., None]).astype(np.float32))


def _padded(stored: Any, split: str) -> Recordings:
    lengths = stored[f"{split}_lengths"].astype(np.int32)
    speakers = stored[f"{split}_speakers"].astype(np.int32) - 1
    recordings = Recordings(np.zeros((len(lengths), lengths.max(), CHANNELS)), lengths, speakers)
    recordings.frames[recordings.real] = stored[f"{split}_millionths"] / 1e6
    return recordings
