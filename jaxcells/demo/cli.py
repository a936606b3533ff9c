"""The command line. Everything is checked before training starts."""

import argparse
import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxcells.demo import job, training

_FORMATS = (".png", ".pdf", ".svg")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the job. Exits with 2 for bad arguments, and with 1 if the run fails."""
    parser = argparse.ArgumentParser(
        prog="python -m jaxcells",
        description="Train a continuous-time LSTM, through a stiff Rosenbrock solver, to identify "
        "the speaker in the Japanese Vowels recordings.",
        epilog="Data: Kudo, Toyama and Shimbo (1999), doi:10.24432/C5NS47, CC BY 4.0.",
    )
    parser.add_argument(
        "--epochs",
        type=_integer(1, 100_000),
        default=training.EPOCHS,
        metavar="N",
        help="passes over the training split (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=_integer(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="seed of the weights, the batches and the noise (default: %(default)s)",
    )
    parser.add_argument(
        "--plot",
        type=_plot_path,
        metavar="FILE",
        help=f"save a figure of the run ({', '.join(_FORMATS)}); needs the extra jaxcells[plot]",
    )
    options = parser.parse_args(argv)
    try:
        job.run(options.epochs, options.seed, options.plot)
    except (training.NotFiniteError, OSError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog}: interrupted\n")


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(
                f"expected an integer from {low} to {high}, got {text!r}"
            )
        return int(text)

    return parse


def _plot_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if path.suffix.lower() not in _FORMATS:
        raise argparse.ArgumentTypeError(
            f"expected a file name ending in one of {', '.join(_FORMATS)}, got {text!r}"
        )
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise argparse.ArgumentTypeError(
            f"needs matplotlib ({error}). Install the extra jaxcells[plot]; in a checkout, run "
            "pip install '.[plot]'"
        ) from error
    try:
        # Only opening the file shows that it can be written. Appending leaves an old one intact.
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from error
    return path
