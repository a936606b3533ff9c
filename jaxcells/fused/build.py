"""Compiling a library into the user's cache folder, and loading it."""

import ctypes
import functools
import hashlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import platformdirs

NATIVE = Path(__file__).with_name("native")


class Recipe(NamedTuple):
    """A library to build, from a file in `native` and a generated `cell.h`."""

    platform: str  # as `jax.ffi.register_ffi_target` names it
    command: tuple[str, ...]  # the compiler and its flags, without files
    source: str
    header: str
    machine: str  # all else that the result depends on: the compiler's version, the processor


class Library:
    """A loaded library. Calling it with a symbol gives the name of that FFI target."""

    def __init__(self, path: Path, platform: str) -> None:
        self._library, self._platform = ctypes.CDLL(str(path)), platform
        self._prefix, self._registered = f"jaxcells_{path.stem[:24]}", set[str]()

    def __call__(self, symbol: str) -> str:
        name = f"{self._prefix}_{id(self):x}_{symbol}"
        if name not in self._registered:
            handler = jax.ffi.pycapsule(getattr(self._library, symbol))
            jax.ffi.register_ffi_target(name, handler, platform=self._platform)
            self._registered.add(name)
        return name


_LOADED: dict[Recipe, Library] = {}


def load(recipe: Recipe, check: Callable[[Library], None]) -> Library:
    """The library from the cache or, if no intact one is there, a new one that passed `check`.

    An entry is named after its recipe and its own bytes, and arrives by a rename. So processes
    that race need no lock, and a damaged entry is seen before it is loaded.
    """
    if recipe in _LOADED:
        return _LOADED[recipe]
    sources = [path.read_text("utf-8") for path in sorted(NATIVE.iterdir()) if path.is_file()]
    key = _digest(repr((recipe, sources, jax.lib.__version__)).encode())
    folder = platformdirs.user_cache_path("jaxcells", ensure_exists=True)
    for path in folder.glob(f"{key}-*.so"):
        if path.stem == f"{key}-{_digest(path.read_bytes())}":
            return _LOADED.setdefault(recipe, Library(path, recipe.platform))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = compile_in(Path(scratch), recipe).rename(Path(scratch, f"{key}.so"))
        library = Library(built, recipe.platform)
        check(library)
        built.replace(folder / f"{key}-{_digest(built.read_bytes())}.so")
    return _LOADED.setdefault(recipe, library)


def compile_in(folder: Path, recipe: Recipe) -> Path:
    """Build the library in `folder`."""
    (folder / "cell.h").write_text(recipe.header, "utf-8")
    result, includes = folder / "kernel.so", (folder, jax.ffi.include_dir())
    files = *(f"-I{path}" for path in includes), str(NATIVE / recipe.source), "-o", str(result)
    _run((*recipe.command, *files))
    return result


@functools.cache
def output_of(command: tuple[str, ...]) -> str:
    """What a compiler prints about itself."""
    return _run(command)


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ValueError(
            f"fused=True: expected a compiler, but {command[0]!r} cannot be run "
            f"({error.strerror}). Install one, or use fused=False, which needs none."
        ) from None
    if done.returncode:
        raise ValueError(f"fused=True: {shlex.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
