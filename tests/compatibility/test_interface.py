"""What the manual has shown is still there."""

import pytest

from tests.compatibility.interface import MODULES, offered, recorded


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_recorded_and_kept(module):
    if module.endswith(("onnx", "diffrax", "flax")):
        pytest.importorskip(module.rpartition(".")[2])
    now = offered(module)
    before = {name: words for name, words in recorded().items() if name.startswith(f"{module}:")}
    gone = {*(before.keys() - now.keys())}
    gone |= {f"{name} {word}" for name in before.keys() - gone for word in before[name] - now[name]}
    assert not gone, "To break these, delete them in interface.txt, and give an upgrade step."
    assert now.keys() == before.keys(), "To add names, run: python -m tests.compatibility.record"
