"""Compiling a library into the user's cache folder, and loading it."""

import ctypes
import functools
import hashlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import platformdirs

NATIVE = Path(__file__).with_name("native")
_NAME = "jaxcells"


class Recipe(NamedTuple):
    """A library to build, from files in `native` and a generated `cell.h`."""

    platform: str  # as `jax.ffi.register_ffi_target` names it
    command: tuple[str, ...]  # the compiler and its flags, without files
    sources: tuple[str, ...]
    header: str
    machine: str  # all else that the result depends on: the compiler's version, the processor


class Library:
    """A loaded library. Calling it with a symbol gives the name of that FFI target."""

    def __init__(self, path: Path, platform: str) -> None:
        self._library, self._platform = ctypes.CDLL(str(path)), platform
        self._prefix = f"jaxcells_{path.stem[:24]}"  # by content, so the same in every process

    def __call__(self, symbol: str) -> str:
        name = f"{self._prefix}_{symbol}"
        if name not in _REGISTERED:
            handler = jax.ffi.pycapsule(getattr(self._library, symbol))
            jax.ffi.register_ffi_target(name, handler, platform=self._platform)
            _REGISTERED.add(name)
        return name


_LOADED: dict[Recipe, Library] = {}
_FAILED: dict[Recipe, str] = {}  # so that each program does not wait for the same failure again
_REGISTERED: set[str] = set()  # XLA refuses a second copy of a library under the same name.


def load(recipe: Recipe, check: Callable[[Library], None]) -> Library:
    """The library from the cache or, if no intact one is there, a new one that passed `check`.

    An entry is named after its recipe and its own bytes, and arrives by a rename. So processes
    that race need no lock, and a damaged entry is seen before it is loaded.
    """
    if recipe in _FAILED:
        raise ValueError(_FAILED[recipe])
    if recipe not in _LOADED:
        try:
            _LOADED.setdefault(recipe, _from_cache(cache_folder(), recipe, check))
        except ValueError as error:
            _FAILED[recipe] = str(error)
            raise
        except OSError as error:
            raise OSError(
                f"fused=True: expected to keep kernels in {platformdirs.user_cache_path(_NAME)} "
                f"and load them from there, got: {error}. Set XDG_CACHE_HOME to a folder that you "
                "can write, or use fused=False."
            ) from error
    return _LOADED[recipe]


def cache_folder() -> Path:
    """Where the libraries are kept. It is made if need be."""
    return platformdirs.user_cache_path(_NAME, ensure_exists=True)


def _from_cache(folder: Path, recipe: Recipe, check: Callable[[Library], None]) -> Library:
    sources = [path.read_text("utf-8") for path in sorted(NATIVE.iterdir()) if path.is_file()]
    key = _digest(repr((recipe, sources, jax.lib.__version__)).encode())
    for path in folder.glob(f"{key}-*.so"):
        if path.stem == f"{key}-{_digest(path.read_bytes())}":
            return Library(path, recipe.platform)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = compile_in(Path(scratch), recipe).rename(Path(scratch, f"{key}.so"))
        library = Library(built, recipe.platform)
        check(library)
        built.replace(folder / f"{key}-{_digest(built.read_bytes())}.so")
    return library


def compile_in(folder: Path, recipe: Recipe) -> Path:
    """Build the library in `folder`."""
    (folder / "cell.h").write_text(recipe.header, "utf-8")
    command = *recipe.command, f"-I{folder}", f"-I{jax.ffi.include_dir()}"
    files, result = [str(NATIVE / source) for source in recipe.sources], folder / "kernel.so"

    def compiled(source: str) -> str:
        _run((*command, "-c", source, "-o", name := str(folder / f"{Path(source).stem}.o")))
        return name

    if len(files) > 1:
        with ThreadPoolExecutor(len(files)) as threads:
            files = list(threads.map(compiled, files))
    _run((*command, *files, "-o", str(result)))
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
