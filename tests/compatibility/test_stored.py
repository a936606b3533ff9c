"""New pickles pin no module, and old ones find a class that has moved."""

import copy
import inspect
import io
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxcells as jc
from jaxcells import _stored
from tests.compatibility.pickled import FUNCTIONS, LAYERS, SOLUTIONS, VALUES, path_of


class Spy(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("jaxcells."), f"Add {name} to jaxcells/_stored.py."
        return super().find_class(module, name)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_new_pickle_names_no_module_of_ours(protocol):
    for source in [*LAYERS, *FUNCTIONS, *VALUES, *SOLUTIONS]:
        entry = pickle.loads(path_of(source).read_bytes())
        if "LSTMState(1.0" in source:  # JAX's treedef in its dense output holds that class itself.
            continue
        for twin in Spy(io.BytesIO(pickle.dumps(entry, protocol))).load(), copy.deepcopy(entry):
            assert jax.tree.structure(twin) == jax.tree.structure(entry), source
            assert repr(twin) == repr(entry), source


def test_a_class_still_shows_its_source():
    assert "class LSTMState(" in inspect.getsource(jc.LSTMState)


def test_a_class_of_a_later_version_is_named():
    with pytest.raises(ImportError, match="holds a FutureCell"):
        _stored._restore("FutureCell")


@pytest.mark.slow
def test_one_line_finds_a_class_that_has_moved(tmp_path):
    """In a new process, where unpickling is what imports the package."""
    source = Path(_stored.__file__)
    moved = ["jaxcells.gone.deep.Failure", "jaxcells.ode.status.Failure"]
    lines = "".join(f'MOVED["{path}"] = jaxcells.SolveError\n    ' for path in moved)
    shutil.copytree(source.parent, tmp_path / "jaxcells", ignore=shutil.ignore_patterns("*.pyc"))
    edited = source.read_text("utf-8").replace("for path, kind in", lines + "for path, kind in")
    (tmp_path / "jaxcells" / source.name).write_text(edited, "utf-8")
    code = f"""
import pickle, sys
for path in {moved}:
    kind = pickle.loads(("c%s\\n%s\\n." % path.rpartition(".")[::2]).encode())
    assert kind is sys.modules["jaxcells"].SolveError
assert not {{"flax", "torch", "keras", "onnx", "diffrax"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
