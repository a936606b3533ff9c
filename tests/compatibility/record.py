"""Add what is new to the snapshot, the checkpoints and the pickles. Nothing recorded is changed."""

import json

import numpy as np

from tests.compatibility import interface, pickled, saved


def main():
    path = interface.SNAPSHOT
    snapshot = json.loads(path.read_text()) if path.exists() else {}
    for module in interface.MODULES:
        recorded = snapshot.setdefault(module, {})
        for name, now in interface.interface_of(module).items():
            if interface.still_accepts(recorded.get(name, now), now):
                recorded[name] = now
    modules = (
        f'"{module}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in sorted(entries.items()))
        + "\n}"
        for module, entries in snapshot.items()
    )
    path.write_text("{\n" + ",\n".join(modules) + "\n}\n")
    for source in saved.LAYERS:
        if not saved.path_of(source).exists():
            np.savez_compressed(saved.path_of(source), **saved.checkpoint(source))
    for source in pickled.SOURCES:
        if not pickled.path_of(source).exists():
            pickled.path_of(source).write_bytes(pickled.pickle_of(source))


if __name__ == "__main__":
    main()
