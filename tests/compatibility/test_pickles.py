"""What was pickled with a release opens whole, equals a new one, and gives the same results."""

import dataclasses
import inspect
import pickle
import pkgutil

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from tests.compatibility.pickled import (
    CONVERTED,
    FOLDER,
    FUNCTIONS,
    LAYERS,
    OVERRIDING,
    SOLUTIONS,
    SOURCES,
    VALUES,
    path_of,
    read,
    use,
)
from tests.compatibility.saved import build


def assert_same(got, expected):
    """The same classes and structure, and the same numbers."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-5, strict=True), got, expected)


def entries(*sources):
    """Parametrise over each release's pickle of these sources."""
    names = {path_of(source).name: source for source in sources}
    paths = [path for path in sorted(FOLDER.rglob("*.pkl")) if path.name in names]
    ids = [str(path.relative_to(FOLDER).with_suffix("")) for path in paths]
    return pytest.mark.parametrize(
        ("source", "path"), [(names[path.name], path) for path in paths], ids=ids
    )


@pytest.mark.slow
@entries(*LAYERS, *FUNCTIONS, *VALUES)
def test_a_pickle_loads_and_reproduces(source, path):
    entry = pickle.loads(path.read_bytes())
    loaded, fresh = entry["value"], build(source)
    assert type(loaded) is type(fresh)
    if path == path_of("Recurrence(own.Square(2, peephole=True))"):  # It keeps 0.2.0's default.
        fresh = dataclasses.replace(fresh, fused=False)
    if isinstance(fresh, jc.Layer | jc.Field):
        assert loaded == fresh and hash(loaded) == hash(fresh)
        assert repr(loaded) == repr(fresh) and vars(loaded) == vars(fresh)
    elif isinstance(fresh, jc.Event | jc.Jumps):
        assert repr(loaded) == repr(fresh)
    elif isinstance(fresh, jc.Solution):  # Up to 0.2.0 it did not hold what it cost.
        later = ("stats/evaluations", "stats/by_method") if loaded.stats.evaluations is None else ()
        assert_same(read(loaded), {k: v for k, v in read(fresh).items() if not k.startswith(later)})
    elif isinstance(fresh, Exception):
        assert loaded.args == fresh.args
    else:
        assert_same(loaded, fresh)
    if source in OVERRIDING:
        entry["result"] = use(build(OVERRIDING[source]), entry["inputs"])
    if entry["inputs"] is not None:
        assert_same(use(loaded, entry["inputs"]), entry["result"])


@entries(*SOLUTIONS)
def test_a_solution_reads_as_it_did(source, path):
    entry = pickle.loads(path.read_bytes())
    now = read(entry["value"])
    for name, value in entry["result"].items():
        assert_allclose(now[name], value, 1e-6, err_msg=name)


@pytest.mark.slow
@entries(*CONVERTED)
def test_a_converted_model_reproduces(source, path):
    pytest.importorskip(CONVERTED[source])
    entry = pickle.loads(path.read_bytes())
    assert_same(use(entry["value"], entry["inputs"]), entry["result"])


def test_every_public_class_has_a_pickle():
    missing = [source for source in SOURCES if not path_of(source).exists()]
    assert not missing, "To add these, run: python -m tests.compatibility.record"
    stored = b"".join(path_of(source).read_bytes() for source in SOURCES)
    for name in jc.__all__:
        if inspect.isclass(kind := getattr(jc, name)) and not inspect.isabstract(kind):
            assert pickle.SHORT_BINUNICODE + bytes([len(name)]) + name.encode() in stored, name


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("flax.linen:LinenCell", "flax"),
        ("flax.linen:LinenLayer", "flax"),
        ("flax.nnx:NNXCell", "flax"),
        ("flax.nnx:NNXLayer", "flax"),
        ("flax.modules:FlaxCell", "flax"),
        ("flax.modules:FlaxLayer", "flax"),
        ("flax.probe:Probe", "flax"),
        ("flax.probe:Findings", "flax"),
        ("flax.probe:Example", "flax"),
        ("flax.linen_adapter:LinenAdapter", "flax"),
        ("flax.linen_adapter:_Recipe", "flax"),
        ("flax.nnx_adapter:NNXAdapter", "flax"),
        ("flax.nnx_graph:Leaf", "flax"),
        ("flax.nnx_graph:Sealed", "flax"),
        ("onnx.activations:HardSigmoid", "onnx"),
        ("diffrax:RosenbrockSolver", "diffrax"),
        ("diffrax:RosenbrockInterpolation", "diffrax"),
    ],
)
def test_classes_whose_contents_are_another_librarys_stay_where_pickles_look(name, extra):
    pytest.importorskip(extra)
    assert isinstance(pkgutil.resolve_name(f"jaxcells.interop.{name}"), type)


@dataclasses.dataclass(frozen=True, repr=False)
class Later(jc.GRUCell):
    """A cell as a later release might have it."""

    _: dataclasses.KW_ONLY
    gain: float = 2.0
    squash: object = jnp.tanh  # Read from the class, a function would come back as a method.
    axes: tuple = dataclasses.field(default_factory=tuple)


class LaterWithInit(Later):
    def __init__(self, size, **options):
        super().__init__(size, size, **options)
        self.size = size


class LaterWithOnlyInit(Later):
    def __init__(self, size, **options):
        vars(self).update(input_size=size, hidden_size=size, **options)


@pytest.mark.parametrize(
    "fresh",
    [Later(2, 2, use_bias=False), LaterWithInit(2, use_bias=False)],
    ids=["dataclass", "own init"],
)
def test_a_field_added_later_gets_its_default(fresh, monkeypatch):
    earlier = {k: v for k, v in vars(fresh).items() if k not in ("gain", "squash", "axes")}
    monkeypatch.setattr(Later, "__getstate__", lambda self: earlier)
    loaded = pickle.loads(pickle.dumps(fresh))
    assert (loaded.gain, loaded.squash, loaded.axes, loaded.use_bias) == (2.0, jnp.tanh, (), False)
    assert loaded == fresh and hash(loaded) == hash(fresh)


def test_a_subclass_that_leaves_fields_unset_equals_its_pickle():
    fresh = LaterWithOnlyInit(2, gain=3.0)
    loaded = pickle.loads(pickle.dumps(fresh))
    assert loaded == fresh != LaterWithOnlyInit(2) and hash(loaded) == hash(fresh)


def test_a_field_added_later_does_not_hide_an_override():
    class Earlier(Later):
        gain = 3.0

    loaded = Earlier.__new__(Earlier)
    loaded.__setstate__({"input_size": 2, "hidden_size": 2})
    assert loaded.gain == 3 and loaded == Earlier(2, 2)
