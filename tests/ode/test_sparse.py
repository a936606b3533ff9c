"""Large sparse systems, against the sine modes of the heat equation and against dense solves."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxcells as jc
from jaxcells.linalg import factor
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.sparse.pattern import Pattern
from jaxcells.ode import setup
from jaxcells.ode.matrices import checked_mass
from jaxcells.testing.trial import quick_jit

SIZE = 80
TIGHT = {"rtol": 1e-7, "atol": 1e-9}
TS = np.array([0, 0.3, 1])


def chain(size):
    return sp.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(size, size)).tocsr()


def second_difference(u):
    return jnp.diff(jnp.pad(u, 1), 2)


def heat(t, u, k):
    return k * second_difference(u)


BAND = chain(SIZE)
ANGLES = np.pi * np.array([1, 5, 60]) / (SIZE + 1)
MODES, RATES = np.sin(np.outer(ANGLES, np.arange(1, SIZE + 1))), 2 - 2 * np.cos(ANGLES)
U0 = MODES.sum(0)


def exact(k, t=1.0):
    return jnp.exp(-k * t * RATES) @ MODES


@pytest.fixture(autouse=True)
def _no_dense_factorisation(x64, monkeypatch):
    monkeypatch.delattr(factor, "_dense_solver")


def solved(k, **options):
    return jc.solve(heat, U0, TS, k, **{"jac_sparsity": BAND, **TIGHT, **options})


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P()], ids=repr)
def test_every_stiff_method(method):
    ys = solved(50.0, method=method).ys
    assert_allclose(ys, [exact(50.0, t) for t in TS], atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (jax.jacfwd, {}),
        (jax.grad, {}),
        (jax.grad, {"adjoint": jc.InterpolatingAdjoint()}),
        (jax.hessian, {"method": jc.Rosenbrock23(), "fixed_steps": 300}),
        (lambda f: lambda k: jax.vmap(f)(k * jnp.array([1, 3.0])), {}),
    ],
    ids=["jacfwd", "grad", "adjoint", "hessian", "vmap"],
)
def test_transforms(transform, options):
    got = quick_jit(transform(lambda k: solved(k, **options).ys[-1, 9] ** 2))(20.0)
    assert_allclose(got, transform(lambda k: exact(k)[9] ** 2)(20.0), rtol=2e-5)


@pytest.mark.slow
def test_the_time_of_an_event_and_its_derivative():
    cooled = jc.Event(lambda t, u, k: u @ MODES[1] - MODES[1] @ MODES[1] / 2, terminal=True)
    got = jax.jit(lambda k: jax.jvp(lambda k: solved(k, events=cooled).t_end, (k,), (1.0,)))(50.0)
    assert_allclose(got, np.log(2) / RATES[1] * np.array([1 / 50, -1 / 50**2]), rtol=1e-5)


@pytest.mark.slow
def test_stacked_species_on_a_periodic_grid_against_scipy():
    def f(t, y, xp):
        u, v = y.reshape(2, 8, 8)
        du, dv = (3 * sum(xp.roll(w, s, a) - w for s in (1, -1) for a in (0, 1)) for w in (u, v))
        return xp.stack([1 + u * u * v - 4.4 * u + du, 3.4 * u - u * u * v + dv]).ravel()

    ring, y0 = chain(8) + sp.eye(8, k=7) + sp.eye(8, k=-7), 2 + np.sin(np.arange(128))
    pattern = sp.kronsum(sp.kronsum(ring, ring), np.ones((2, 2)))
    got = jc.solve(lambda t, y, _: f(t, y, jnp), y0, TS, jac_sparsity=pattern, **TIGHT).ys
    expected = solve_ivp(f, (0, 1), y0, "DOP853", TS, args=(np,), rtol=1e-11, atol=1e-11).y.T
    assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.slow
def test_a_finite_element_mass_matrix():
    mass = sp.eye(SIZE) + BAND / 6
    expected = scipy.linalg.expm(50 * np.linalg.solve(mass.toarray(), BAND.toarray())) @ U0
    assert_allclose(solved(50.0, mass_matrix=mass).ys[-1], expected, atol=1e-6)


@pytest.mark.slow
def test_derivative_in_a_diagonal_mass_matrix():
    def end(m):
        return solved(50.0, mass_matrix=m * jnp.ones(SIZE)).ys[-1]

    assert_allclose(
        quick_jit(jax.jacfwd(end))(2.0), jax.jacfwd(lambda m: exact(50 / m))(2.0), atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["SciPy", "traced vector"])
def test_a_dae_with_zeros_on_the_diagonal(form):
    """u′ = k w, where w = Δu is written with neighbouring equations swapped."""
    swap = np.arange(SIZE) ^ 1

    def f(t, y, k):
        return k * y[1], (y[1] - second_difference(y[0]))[swap]

    eye, diagonal = sp.eye(SIZE).tocsr(), np.repeat([1.0, 0], SIZE)
    pattern = sp.block_array([[None, eye], [BAND[swap], eye[swap]]])

    @quick_jit
    def end(traced):
        mass = sp.diags(diagonal) if form == "SciPy" else traced
        options = {"mass_matrix": mass, "jac_sparsity": pattern, **TIGHT}
        return jc.solve(f, (U0, BAND @ U0), [0, 1], 50.0, **options).ys[0][-1]

    assert_allclose(end(diagonal), exact(50.0), atol=1e-6)


@pytest.mark.parametrize("given", [np.array([1, 0, 2]), np.diag([1, 0, 2]), sp.diags([1.0, 0, 2])])
def test_every_concrete_form_of_a_mass_matrix_stays_sparse(given):
    mass = checked_mass("solve", given, Layout.of(np.ones(3)), "auto")
    assert_allclose([part.dense() for part in mass], [np.diag([1, 0, 2]), np.diag([0, 1, 0])])


@pytest.mark.slow
def test_gradient_with_a_constraint_on_all_states():
    """u′ = kΔu − λ, where λ is the mean of u: a full row and a full column."""

    def f(t, y, k):
        return heat(t, y[0], k) - y[1], y[0].mean() - y[1]

    pattern = sp.block_array([[BAND, np.ones((SIZE, 1))], [np.ones((1, SIZE)), np.ones((1, 1))]])
    options = {"mass_matrix": np.append(np.ones(SIZE), 0), "jac_sparsity": pattern, **TIGHT}
    got = jax.grad(lambda k: jc.solve(f, (U0, U0.mean()), [0, 1], k, **options).ys[1][-1])(50.0)
    ends = [(scipy.linalg.expm(k * BAND.toarray() - 1 / SIZE) @ U0).mean() for k in (49.99, 50.01)]
    assert_allclose(got, (ends[1] - ends[0]) / 0.02, rtol=1e-5)


@pytest.mark.slow
def test_an_extinct_species_stays_extinct():
    def f(t, y, _):
        a, b = y
        return a * (b - 0.3) + heat(t, a, 9), b * (1 - b - 20 * a) + heat(t, b, 9)

    pattern = sp.kronsum(BAND, np.ones((2, 2)))
    sol = jc.solve(f, (np.zeros(SIZE), np.full(SIZE, 0.1)), [0, 400], jac_sparsity=pattern)
    assert not sol.ys[0].any() and sol.ys[1][-1, SIZE // 2] > 0.99


@pytest.mark.slow
def test_steady_state():
    found = jc.steady_state(lambda t, u, k: heat(t, u, k) + MODES[0], U0, 50.0, jac_sparsity=BAND)
    assert_allclose(found.y, MODES[0] / (50 * RATES[0]), rtol=1e-5)


@pytest.mark.slow
def test_a_missed_entry_fails():
    with pytest.raises(jc.SolveError, match="NOT_FINITE.*jac_sparsity"):
        solved(
            50.0,
            jac_sparsity=BAND - sp.coo_array(([1], ([40], [41])), BAND.shape),
            method=jc.Rodas5P(),
        )


@pytest.mark.slow
def test_nothing_is_as_large_as_the_square_of_the_states():
    size = 20_000

    def loss(k):
        options = {"jac_sparsity": chain(size), "mass_matrix": np.arange(size) % 5 > 0}
        return jc.solve(heat, jnp.zeros(size), [0, 1], k, **options).ys.sum()

    lowered = jax.jit(jax.grad(loss)).trace(1.0).lower(lowering_platforms=("cuda",))
    shapes = set(re.findall(r"tensor<([\dx]+)x\w+>", text := lowered.as_text()))
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) < 300 * size
    assert "callback" not in text


def test_a_cell_takes_sparse_options():
    field = jc.CTRNN(1, 3)
    cells = [
        jc.ODECell(field, jac_sparsity=sp.csr_array(np.ones((3, 3))), mass_matrix=mass)
        for mass in (sp.eye(3), sp.eye(3).tocsc(), 2 * sp.eye(3))
    ]
    assert cells[0] == cells[1] != cells[2] and hash(cells[0]) == hash(cells[1])


class TestAuto:
    @pytest.fixture
    def found(self, monkeypatch):
        pytest.importorskip("asdex")
        patterns, detect = [], setup.detected_pattern
        monkeypatch.setattr(
            setup, "detected_pattern", lambda *a: patterns.append(detect(*a)) or patterns[-1]
        )
        return patterns

    @pytest.mark.slow
    def test_a_stencil(self, found):
        assert_allclose(solved(50.0, jac_sparsity="auto").ys[-1], exact(50.0), atol=1e-6)
        assert found == [Pattern.of("", "", BAND, BAND.shape)]

    def test_indices_and_zeros_count_unless_they_are_traced(self, found):
        order, matrix = np.arange(SIZE)[::-1], BAND.toarray()

        def end(weights):
            return jc.solve(lambda t, u, _: weights @ u[order], U0, TS, jac_sparsity="auto").ys

        jax.eval_shape(lambda: end(matrix))
        assert found == [Pattern.of("", "", matrix[:, order], BAND.shape)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(factor, "_dense_solver", lambda *_: lambda b, _: b, raising=False)
            jax.eval_shape(end, matrix)
        assert len(found[1]) == SIZE**2

    def test_a_full_pattern_is_refused_before_it_is_listed(self, found):
        with pytest.raises(ValueError, match="at most.*about 1.0e\\+10"):
            jc.solve(lambda t, u, _: u.mean() - u, np.ones(100_000), TS, jac_sparsity="auto")

    @pytest.mark.parametrize(
        "f",
        [
            lambda u: BCOO.fromdense(np.eye(SIZE), nse=SIZE) @ u,
            lambda u: jnp.fft.fft(u).real,
            lambda u: jnp.linalg.solve(np.eye(SIZE), u),
        ],
    )
    def test_what_asdex_cannot_follow_is_refused_with_advice(self, found, f):
        with pytest.raises(ValueError, match="asdex gave.*Pass the pattern itself"):
            jc.solve(lambda t, u, _: f(u), U0, TS, jac_sparsity="auto")

    def test_an_asdex_that_cannot_be_imported(self, monkeypatch, tmp_path):
        (tmp_path / "asdex.py").write_text("from jax import gone")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "asdex", raising=False)
        with pytest.raises(ImportError, match="(?s)name 'gone'.*Pass the pattern itself"):
            solved(1.0, jac_sparsity="auto")

    def test_the_missing_extra_is_named(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "asdex", None)
        with pytest.raises(ModuleNotFoundError, match=r"jaxcells\[sparse\]"):
            solved(1.0, jac_sparsity="auto")


FLOATING = chain(3000) - sp.diags(chain(3000).sum(1))


@pytest.mark.parametrize(
    ("size", "options", "error", "message"),
    [
        (9, {"jac_sparsity": chain(10**5)}, ValueError, r"shape \(9, 9\), got \(100000, 100000\)"),
        (9, {"jac_sparsity": "banded"}, ValueError, "a matrix or 'auto', got 'banded'"),
        (9, {"mass_matrix": chain(8)}, ValueError, r"mass_matrix.*\(8, 8\)"),
        (9, {"mass_matrix": np.ones(8)}, ValueError, r"mass_matrix.*\(8,\)"),
        (9, {"mass_matrix": 1j * chain(9)}, TypeError, "real"),
        (9, {"mass_matrix": np.nan * chain(9)}, ValueError, "finite"),
        (3000, {"mass_matrix": FLOATING}, ValueError, "large block that is singular"),
        (10**6, {"method": jc.Rodas5P()}, ValueError, "say so with jac_sparsity"),
    ],
)
def test_refusals(size, options, error, message):
    with pytest.raises(error, match=message):
        jc.solve(heat, np.ones(size), TS, 1.0, **options)
