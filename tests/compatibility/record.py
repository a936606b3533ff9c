"""Add what is new to the snapshot and the checkpoints. Nothing already recorded is changed."""

import json

import numpy as np

from tests.compatibility import interface, saved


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


if __name__ == "__main__":
    main()
