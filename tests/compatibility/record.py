"""Add what is new to the names, the checkpoints and the pickles. Nothing recorded is changed."""

import argparse

import numpy as np

import jaxcells as jc
from tests.compatibility import interface, pickled, saved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", action="store_true", help="pickle every line for this version")
    folder = pickled.FOLDER / jc.__version__ if parser.parse_args().release else pickled.FOLDER
    folder.mkdir(exist_ok=True)

    recorded, shown = interface.recorded(), interface.shown()
    with interface.RECORD.open("a") as file:
        for module in interface.MODULES:
            for name, words in interface.offered(module).items():
                # An option is an attribute too, which is no promise of its own.
                words = {word for word in words & shown if f"{word[1:]}=" not in words}
                if (new := words - recorded.get(name, set())) or name not in recorded:
                    print(name, *sorted(new), file=file)
    for source in saved.LAYERS:
        if not saved.path_of(source).exists():
            np.savez_compressed(saved.path_of(source), **saved.checkpoint(source))
    for source in pickled.SOURCES:
        if not (path := folder / pickled.path_of(source).name).exists():
            path.write_bytes(pickled.pickle_of(source))


if __name__ == "__main__":
    main()
