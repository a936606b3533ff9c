"""`CausalConv` against PyTorch, with padding and resets, step by step and all at once."""

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.layers.parallel import newton
from jaxcells.testing.compare import require_close
from jaxcells.testing.trial import quick_jit
from tests.core.helpers import normal, random_params


@pytest.mark.slow
@pytest.mark.parametrize(("outputs", "kernel", "groups"), [(6, 3, 2), (8, 4, 4), (3, 1, 1)])
def test_each_episode_is_a_conv1d_of_its_kept_steps(outputs, kernel, groups, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(newton, "states_before", None)
    cell, episodes = jc.CausalConv(4, outputs, kernel, groups=groups), ([0, 2, 3], [5, 6, 7])
    mask, resets = np.isin(np.arange(9), episodes), np.arange(9) == 5
    args = random_params(cell), normal(kernel - 1, 4), np.where(mask[:, None], normal(9, 4), np.nan)
    params, past, xs = given = jax.tree.map(lambda a: torch.tensor(a, requires_grad=True), args)
    ys = torch.zeros(9, outputs)
    for start, steps in zip((past, 0 * past), episodes, strict=True):
        window = torch.cat([start, xs[steps]])
        ys[steps] = torch.nn.functional.conv1d(window.T, **params, groups=groups).T
    ys.sin().sum().backward()
    results = ys.detach().numpy(), window[3:].detach().numpy()
    expected = jax.tree.map(lambda a: a.grad.numpy(), given), results

    def loss(args, parallel):
        ys, last = jc.Recurrence(cell, parallel=parallel)(*args, mask=mask, resets=resets)
        return jax.numpy.sin(ys).sum(), (ys, last)

    both = quick_jit(
        lambda args: [jax.grad(loss, has_aux=True)(args, way) for way in (False, True)]
    )
    require_close(both(args), [expected] * 2, 1e-5)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="groups to divide output_size=3, got 2"):
        jc.CausalConv(4, 3, 2, groups=2)
    with pytest.raises(ValueError, match="kernel_size must be a positive integer, got 0"):
        jc.CausalConv(4, 3, 0)
