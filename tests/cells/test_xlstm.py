"""sLSTM and mLSTM against the authors' package, and at gates far beyond the range of exp."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_expit, logsumexp, softmax

import jaxcells as jc
from jaxcells.testing.trial import quick_jit
from tests.core.helpers import assert_close, normal, random_params


def compare(cell, peer, steps=5, **options):
    """Outputs, last state and gradients equal those of `peer(params, xs)` on time-major input."""
    torch = pytest.importorskip("torch")
    params, xs = random_params(cell, float), 2 * normal(steps, 3, 2, dtype=float)

    def loss(params):
        ys, state = jc.Recurrence(cell, time_major=True, **options)(params, None, xs)
        return jnp.sin(ys).sum(), [ys, *state]

    gradient, results = jax.jit(jax.grad(loss, has_aux=True))(params)
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    expected = peer(tensors, torch.tensor(xs))
    expected[0].sin().sum().backward()
    assert_close(results, [result.detach().numpy() for result in expected], 1e-12)
    assert_close(gradient, {name: value.grad.numpy() for name, value in tensors.items()}, 1e-12)


@pytest.mark.slow
def test_slstm_equals_xlstm(x64):
    vanilla = pytest.importorskip("xlstm.blocks.slstm.src.vanilla")

    def peer(params, xs):
        by_head = params["weight_hh"].reshape(4, 2, 3, 3).transpose(0, 1).reshape(2, 12, 3)
        states, last, _ = vanilla.slstm_forward(
            xs @ params["weight_ih"].T,
            xs.new_zeros(4, 3, 6),
            by_head,
            params["bias_ih"] + params["bias_hh"],
            vanilla.slstm_pointwise_function_registry["slstm"],
        )
        return [states[0, 1:], *last]

    compare(jc.SLSTMCell(2, 6, num_heads=2), peer)


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "steps"), [(False, 5), (True, 70)])
def test_mlstm_equals_xlstm(parallel, steps, x64):
    torch = pytest.importorskip("torch")
    backends = pytest.importorskip("xlstm.blocks.mlstm.backends")

    def peer(params, xs):
        ys, state = [], [xs.new_zeros(3, 2, *shape) for shape in [(3, 3), (3, 1), (1, 1)]]
        for drive in xs @ params["weight_ih"].T + params["bias_ih"]:
            parts = drive.split([6, 6, 6, 6, 2, 2], -1)
            q, k, v, o, i, f = (part.reshape(3, 2, 1, -1).clone() for part in parts)
            h, state = backends.recurrent_step_stabilized_simple(*state, q, k, v, i, f)
            ys.append((o.sigmoid() * h).reshape(3, 6))
        return [torch.stack(ys), *(part.squeeze() for part in state)]

    compare(jc.MLSTMCell(2, 6, num_heads=2), peer, steps, parallel=parallel)


def test_initialisers_give_mlstm_the_authors_start():
    zeros, near_zero = jax.nn.initializers.zeros, jax.nn.initializers.normal(0.1)

    def forget(key, shape, dtype):
        return jnp.linspace(3, 6, *shape, dtype=dtype)

    weights, biases = (None,) * 4 + (zeros, zeros), (None,) * 4 + (near_zero, forget)
    cell = jc.MLSTMCell(2, 4, num_heads=4, init_weight=weights, init_bias=biases)
    params = jax.device_get(quick_jit(cell.init)(jax.random.key(0)))
    assert (params["weight_ih"] != 0).all(1).tolist() == [True] * 16 + [False] * 8
    assert_close(params["bias_ih"][-4:], np.array([3.0, 4, 5, 6]))


def driven_directly(cell, xs, parallel=False):
    """Outputs of a one-unit cell whose input is its pre-activations; all else must be finite."""
    params = {name: np.zeros_like(value) for name, value in random_params(cell).items()}
    params["weight_ih"] = np.eye(cell.input_size, dtype="f4")

    def loss(params, xs):
        ys, state = jc.Recurrence(cell, parallel=parallel)(params, None, xs)
        return sum(part.sum() for part in (ys, *state)), (ys, state)

    gradient, (ys, state) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, xs.astype("f4"))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((gradient, ys, state)))
    return np.asarray(ys)[..., 0]


def extremes(gates):
    """Sequences of three steps that start with every combination of −1000, 0 and 1000."""
    first = np.array(list(itertools.product([-1e3, 0, 1e3], repeat=gates)))
    rng = np.random.default_rng(0)
    return np.stack([first, rng.permutation(first), rng.permutation(first)], 1)


def log_weights(i, f):
    """The logarithm of the weight that each step's write has after the last step."""
    decay = np.cumsum(log_expit(f), 1)
    return i + decay[:, -1:] - decay


@pytest.mark.slow
def test_slstm_is_a_softmax_average_at_extreme_gates():
    xs = extremes(4)
    ys, (i, f, z, o) = driven_directly(jc.SLSTMCell(4, 1), xs), np.moveaxis(xs, -1, 0)
    assert_close(ys[:, 0], expit(o[:, 0]) * np.tanh(z[:, 0]))
    # Near 1000, float32 holds m to 6e-5.
    assert_close(
        ys[:, -1], expit(o[:, -1]) * (softmax(log_weights(i, f), 1) * np.tanh(z)).sum(1), 1e-4
    )


@pytest.mark.slow
def test_mlstm_recalls_its_first_value_at_extreme_gates():
    xs = extremes(6)
    ys, (q, k, v, o, i, _) = driven_directly(jc.MLSTMCell(6, 1), xs), xs[:, 0].T
    recalled = np.where(i < 0, 0, np.sign(q * k) * v)
    assert_close(ys[:, 0], expit(o) * recalled)


@pytest.mark.slow
def test_mlstm_in_chunks_is_a_softmax_average_at_extreme_gates():
    rng = np.random.default_rng(0)
    i, f = rng.choice([-1e30, -1e3, -3, 0, 3, 1e3], (2, 30, 140), p=[0.02, 0.08, *[0.225] * 4])
    i[:, 0], v, ones = 1e3, rng.normal(size=i.shape), np.ones_like(i)
    ys = driven_directly(jc.MLSTMCell(6, 1), np.stack([ones, ones, v, 0 * v, i, f], -1), True)
    for t in range(140):
        # Summed backwards, so that no later weight is a difference of two huge sums.
        decay = np.cumsum(log_expit(f[:, t:0:-1]), 1)[:, ::-1]
        logs = i[:, : t + 1] + np.pad(decay, ((0, 0), (0, 1)))
        average = (softmax(logs, 1) * v[:, : t + 1]).sum(1)
        # Near 1000, float32 holds m to 6e-5.
        assert_close(ys[:, t], average * np.exp(np.minimum(logsumexp(logs, 1), 0)) / 2, 5e-4)


def test_slstm_tells_an_empty_memory_sample_by_sample():
    cell = jc.SLSTMCell(2, 3)
    params, xs = random_params(cell), normal(2, 2)
    params["bias_ih"][:3] = -1000
    empty = cell.init_state(params, xs)
    first, used = cell(params, empty, xs)
    second, _ = cell(params, used, xs)
    mixed = jax.tree.map(lambda a, b: np.stack([np.asarray(a)[0], np.asarray(b)[1]]), empty, used)
    assert_close(
        cell(params, mixed, xs)[0], np.stack([np.asarray(first)[0], np.asarray(second)[1]])
    )


def test_slstm_trains_only_its_initial_h():
    cell = jc.SLSTMCell(2, 3, train_state=True)
    params = random_params(cell)
    assert params.keys() - random_params(jc.SLSTMCell(2, 3)).keys() == {"hidden_state"}
    assert_close(list(cell.init_state(params)), [params["hidden_state"], *np.zeros((3, 3))])


def test_mlstm_takes_an_initialiser_for_each_gate():
    each = tuple(jax.nn.initializers.constant(gate) for gate in range(6))
    cell = jc.MLSTMCell(1, 4, num_heads=2, init_weight=each, init_bias=each)
    rows = np.repeat(np.arange(6), [4, 4, 4, 4, 2, 2])
    assert_close(
        jax.jit(cell.init)(jax.random.key(0)), {"weight_ih": rows[:, None], "bias_ih": rows}
    )


@pytest.mark.parametrize("kind", [jc.SLSTMCell, jc.MLSTMCell])
@pytest.mark.parametrize("heads", [0, 3])
def test_bad_num_heads(kind, heads):
    with pytest.raises(ValueError, match=f"{kind.__name__}: .*num_heads.*got {heads}"):
        kind(2, 4, num_heads=heads)
