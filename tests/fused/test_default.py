"""With no options, the kernel runs where it applies and pays, and nothing fails where it cannot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.core import memory
from jaxcells.fused import build
from jaxcells.testing import is_fused
from jaxcells.testing.trial import quick_jit
from tests.fused.cells import assert_close, drawn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

RNG = np.random.default_rng(0)
CELL = jc.LSTMCell(3, 32)
PARAMS = drawn(RNG, jax.eval_shape(CELL.init, jax.random.key(0)), 0.2)
XS = RNG.normal(size=(16, 64, 3)).astype(np.float32)


def outputs(params, xs, cell=CELL, **options):
    return jc.Recurrence(cell, **options)(params, None, xs)[0]


def derivatives(params, xs, run=outputs, **options):
    def loss(params):
        return jnp.sin(run(params, xs, **options)).mean()

    return jax.grad(loss)(params), jax.jvp(loss, (params,), (params,))


@functools.cache
def by_scan():
    return jax.device_get(quick_jit(functools.partial(derivatives, fused=False))(PARAMS, XS))


def run(function, *args):
    """Whether a kernel ran, and the result."""
    program = quick_jit(lambda *args: function(*args)).lower(*args).compile()
    return 'target="jaxcells_' in program.as_text(), program(*args)


def test_a_large_call_is_fused_and_others_wait_for_no_compiler(monkeypatch, x64):
    assert is_fused(outputs, PARAMS, XS)
    monkeypatch.setattr(build, "output_of", pytest.fail)
    assert not is_fused(functools.partial(outputs, fused=False), PARAMS, XS)
    for xs in (XS[:2], XS[0], XS.reshape(-1, 2, 3), XS.astype(np.float64)):
        assert not is_fused(outputs, PARAMS, xs)


def test_single_sequences_are_fused_once_vmap_makes_them_many():
    with jax.checking_leaks():
        fused, got = run(lambda *a: derivatives(*a, run=jax.vmap(outputs, (None, 0))), PARAMS, XS)
    assert fused
    assert_close(got, by_scan())


def test_only_the_layers_that_can_be_are_fused():
    cell = jc.Chain(CELL, jc.MGUCell(32, 4), jc.Dense(4, 2))
    params, _ = jc.setup(jax.random.key(0), cell)
    (fused, got), (_, expected) = (
        run(functools.partial(outputs, cell=cell, fused=flag), params, XS) for flag in (None, False)
    )
    assert fused
    assert_close(got, expected)


def test_narrow_products_stay_narrow():
    layer = jc.MixedPrecision(jc.Recurrence(CELL), jnp.bfloat16)
    assert not is_fused(layer, PARAMS, None, XS)


@pytest.mark.parametrize("fault", ["no compiler", "a failing compiler", "no cache folder"])
def test_the_scan_stands_in(fault, new_process, monkeypatch, tmp_path, compiler):
    if fault == "no cache folder":
        (tmp_path / "jaxcells").touch()
    else:
        command = ["no-such-compiler"] if fault == "no compiler" else [*compiler, "-nostdinc++"]
        monkeypatch.setenv("CXX", " ".join(command))
    fused, got = run(derivatives, PARAMS, XS)
    assert not fused and new_process() == (fault == "a failing compiler")
    assert_close(got, by_scan())


def test_an_exported_program_has_the_scan():
    exported = jax.export.export(jax.jit(derivatives), platforms=("cpu", "cuda"))(PARAMS, XS)
    assert "custom_call @jaxcells" not in exported.mlir_module()
    assert_close(exported.call(PARAMS, XS), by_scan())
    many = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *XS.shape), XS.dtype)
    mapped = jax.export.export(jax.jit(jax.vmap(outputs, (None, 0))))(PARAMS, many)
    assert_close(mapped.call(PARAMS, XS[None])[0], outputs(PARAMS, XS, fused=False))
    mesh = jax.sharding.AbstractMesh((4,), ("batch",))
    xs = jax.ShapeDtypeStruct(XS.shape, XS.dtype, sharding=NamedSharding(mesh, P("batch")))
    assert jax.export.export(jax.jit(outputs))(PARAMS, xs).nr_devices == 4


def test_beside_a_gpu_the_platform_decides(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    traced = jax.jit(derivatives).trace(PARAMS, XS)
    assert "custom_call @jaxcells" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    fused, got = run(derivatives, PARAMS, XS)
    jax.clear_caches()
    assert fused
    assert_close(got, by_scan())


@pytest.mark.parametrize(
    "kind", ["uneven", "vmap over an explicit axis", "manual, without a kernel"]
)
def test_sharding(kind, request, monkeypatch):
    axis = AxisType.Explicit if "explicit" in kind else AxisType.Auto
    mesh = jax.make_mesh((3 if kind == "uneven" else 4,), ("d",), axis_types=(axis,))

    def sharded(params, xs):
        if kind == "uneven":
            return outputs(params, jax.lax.with_sharding_constraint(xs, P("d")))
        if "explicit" in kind:
            return jax.vmap(outputs, (None, 0))(params, jax.reshard(jnp.stack([xs] * 4), P("d")))
        each = jax.shard_map(outputs, in_specs=(P(), P("d")), out_specs=P("d"))
        return each(params, jnp.tile(xs, (4, 1, 1)))

    expected = by_scan()
    if kind.startswith("manual"):
        request.getfixturevalue("new_process")
        monkeypatch.setattr(build, "compile_in", lambda *_: build._run(("false",)))
    with jax.set_mesh(mesh):
        fused, got = run(functools.partial(derivatives, run=sharded), PARAMS, XS)
    assert fused == (kind == "uneven")
    assert_close(jax.device_get(got), expected)


def test_forward_mode_keeps_no_record_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(memory, "_available", lambda: 2**30)
    xs = jax.ShapeDtypeStruct((64, 10_000, 3), np.float32)

    def push(params, xs):
        return jax.jvp(lambda params: outputs(params, xs), (params,), (params,))

    assert is_fused(outputs, PARAMS, xs) and not is_fused(push, PARAMS, xs)


def test_few_samples_go_back_together_under_jacrev():
    xs, state = np.tile(XS[:2], (1, 8, 1)), CELL.init_state(PARAMS)

    def jacobian(fused):
        layer = jc.Recurrence(CELL, fused=fused)
        return jax.jacrev(lambda state: layer(PARAMS, state, xs)[0][0, 2, :3])(state)

    assert is_fused(lambda: outputs(PARAMS, xs))
    assert_close(*quick_jit(lambda: (jacobian(None), jacobian(False)))())


def test_a_function_with_only_a_vjp_keeps_it_and_has_no_jvp():
    @jax.custom_vjp
    def spike(x):
        return jnp.tanh(x)

    spike.defvjp(lambda x: (spike(x), x), lambda x, d: (d / (1 + abs(x)) ** 2,))
    cell = jc.LSTMCell(3, 32, activation=spike)

    def gradient(fused):
        return run(jax.grad(lambda p: outputs(p, XS, cell, fused=fused).mean()), PARAMS)

    (fused, got), (_, expected) = gradient(None), gradient(False)
    assert fused
    assert_close(got, expected)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(lambda p: outputs(p, XS, cell), (PARAMS,), (PARAMS,))
