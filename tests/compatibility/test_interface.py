"""A program written against a release keeps working."""

import json

import pytest

from tests.compatibility.interface import MODULES, SNAPSHOT, interface_of, still_accepts
from tests.optional import require


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_recorded_and_kept(module):
    if module.endswith(("onnx", "diffrax", "flax")):
        require(module.rpartition(".")[2])
    recorded, now = json.loads(SNAPSHOT.read_text())[module], interface_of(module)
    broken = [
        name for name, old in recorded.items() if not still_accepts(old, now.get(name, "gone"))
    ]
    assert not broken, "These were removed, or changed in a way that breaks callers."
    assert now == recorded, "To add what is new, run: python -m tests.compatibility.record"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (["a", "b=1", "c=0", "keyword k=2", "keyword j=0"], True),
        (["b=1", "a", "keyword k=2"], False),
        (["a", "c=0", "b=1", "keyword k=2"], False),
        (["a", "b=2", "keyword k=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "keyword k=2", "keyword j"], False),
    ],
)
def test_what_counts_as_a_break(new, compatible):
    assert still_accepts(["a", "b=1", "keyword k=2"], new) == compatible
