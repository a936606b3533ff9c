"""Importing the optional packages."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra of jaxcells installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. It comes with the extra "
            f'jaxcells[{extra}]: in a clone, run pip install ".[{extra}]".',
            name=error.name,
        ) from error
