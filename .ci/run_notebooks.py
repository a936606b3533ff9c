"""Execute notebooks at reduced size, or with --save at full size, storing their outputs."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent


def execute(notebook: nbformat.NotebookNode, quick: bool) -> None:
    """Run every cell in a temporary folder. An error in a cell raises."""
    # With no folders to search, a user's own "python3" kernel cannot replace this interpreter.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook,
        km=kernel,
        timeout=900 if quick else None,
        record_timing=False,
        coalesce_streams=True,
    )
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    env.pop("JAXCELLS_QUICK", None)
    if quick:
        env["JAXCELLS_QUICK"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        if os.name == "posix":  # socket files instead of open ports
            kernel.transport, kernel.ip = "ipc", os.path.join(folder, "kernel")
        client.execute(cwd=folder, env=env, cleanup_kc=True)


def check_no_paths(path: Path, notebook: nbformat.NotebookNode) -> None:
    """Refuse outputs that name a folder of this machine, as warnings do."""
    folders = (ROOT, Path.home(), sys.prefix, sys.base_prefix, tempfile.gettempdir())
    for number, cell in enumerate(notebook.cells, 1):
        for output in cell.get("outputs", []):
            text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
            if any(f"{folder}{os.sep}" in text for folder in folders):
                sys.exit(f"{path.name}: not saved, as cell {number} shows a local path:\n{text}")


def main() -> None:
    """Run the notebooks named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="default: all of notebooks/")
    parser.add_argument("--save", action="store_true", help="run at full size and store outputs")
    args = parser.parse_args()
    paths = args.paths or sorted((ROOT / "notebooks").glob("*.ipynb"))
    if not paths:
        parser.error("found no notebooks")
    for path in paths:
        print(f"{path.name} ...", end=" ", flush=True)
        start = time.monotonic()
        notebook = nbformat.read(path, as_version=4)
        execute(notebook, quick=not args.save)
        if args.save:
            check_no_paths(path, notebook)
            nbformat.write(notebook, path)
        print(f"{'saved' if args.save else 'ran'} in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
