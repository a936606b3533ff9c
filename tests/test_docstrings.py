"""Every public name's docstring has an example, which prints what it says."""

import ast
import doctest
import importlib
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
import jaxcells.interop

# Each is named after the package that its examples need.
PEERS = {
    f"jaxcells.interop.{name}": name for _, name, _ in pkgutil.iter_modules(jc.interop.__path__)
}
# `testing` comes last, since `check_solve` clears the compilations that the examples share.
MODULES = ["jaxcells", *PEERS, "jaxcells.testing"]
# `solve` makes these, so their examples need not name them.
RESULTS = {"Solution"}


def exported(module):
    """`__all__`, read from the source, so that a missing package skips tests and hides none."""
    source = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
    return ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.M | re.S)[1])


every_name = pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in MODULES for name in exported(module)]
)


def docstring(module, name):
    """Its own: `inspect.getdoc` would fall back on a base class's."""
    if PEERS.get(module) in ("diffrax", "flax", "onnx"):  # The others import without their peer.
        pytest.importorskip(PEERS[module])
    return inspect.cleandoc(getattr(importlib.import_module(module), name).__doc__ or "")


@pytest.fixture(scope="module")
def quick_compilation():
    """Each program runs once, so is not worth optimising."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@every_name
def test_there_is_an_example(module, name):
    _, _, section = docstring(module, name).partition("\n\nExample:\n")
    examples = doctest.DocTestParser().get_examples(section)
    calls = [line.source for line in examples if not line.source.startswith(("from ", "import "))]
    assert any(line.want for line in examples), "expected an Example section that shows a result"
    assert re.search(rf"\b{name}\b", "".join(calls)) or name in RESULTS


@pytest.mark.slow
@every_name
@pytest.mark.usefixtures("quick_compilation")
def test_the_example_prints_what_it_says(module, name, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    if module in PEERS:
        pytest.importorskip(PEERS[module])
    given = {"jax": jax, "jnp": jnp, "np": np, "jc": jc, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(docstring(module, name), given, name, None, None)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    promotion = "allow" if PEERS.get(module) == "keras" else "raise"  # Keras's own code needs it.
    with np.printoptions(precision=3, suppress=True), jax.numpy_rank_promotion(promotion):
        failed, attempted = runner.run(test, out=report.append)
    if failed or not attempted:
        pytest.fail("".join(report) or "There is no example.", pytrace=False)
