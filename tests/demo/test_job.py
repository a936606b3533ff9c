"""All tests here use the job's own shapes, so that they share its compilations."""

import re

import jax
import numpy as np
import pytest

from jaxcells.demo import cli, data, model, training
from jaxcells.demo.steps import count_steps


@pytest.fixture(scope="module")
def splits():
    train, test = data.load()
    return data.standardised(train, train), data.standardised(test, train)


def test_one_epoch_prints_its_results_and_draws_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    cli.main(["--epochs", "1", "--plot", str(tmp_path / "run.png")])
    out, err = capsys.readouterr()
    assert out.startswith(f"device: {jax.devices()[0].platform}")
    assert "10/10" in err
    counts = {
        name: int(count.replace(",", ""))
        for name, count in re.findall(r"(Rosenbrock23|Tsit5).*: +([\d,]+) accepted", out)
    }
    assert counts["Rosenbrock23"] == 5687 * model.STEPS_PER_FRAME
    # The field is stiff: stability alone holds an explicit method to about 3.3 τ a step.
    assert counts["Tsit5"] > 5687 * 200
    accuracy = re.fullmatch(r"test accuracy: (\d+\.\d)%", out.splitlines()[-1])
    assert float(accuracy[1]) > 100 * 88 / 370  # the share of the commonest speaker
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_loss_falls_and_the_time_constants_are_trained(splits):
    start = model.init(jax.random.key(1))
    params, losses = zip(
        *training.train(start, splits[0], 3, np.random.default_rng(1)), strict=True
    )
    assert len(losses) == training.count_updates(splits[0], 3)
    assert losses[0] == pytest.approx(np.log(data.SPEAKERS), abs=0.1)
    assert np.mean(losses[-10:]) < 0.7 * losses[0]
    assert (model.time_constants(params[-1])["c"] != model.time_constants(start)["c"]).all()


def test_the_counted_solves_are_those_of_the_model(splits):
    params, test = model.init(jax.random.key(2)), splits[1]
    work = count_steps(params, test, **dict(model.CELL.solve_options))
    weight, bias = (np.asarray(params["readout"][name]) for name in ("weight", "bias"))
    scores = (work.hs.sum(1) / test.lengths[:, None]) @ weight.T + bias
    np.testing.assert_allclose(scores, training._logits(params, test), atol=1e-5)


@pytest.mark.parametrize(
    ("split", "message"),
    [(0, "the loss is nan at update"), (1, "1 of 370 utterances are not finite")],
)
def test_a_result_that_is_not_finite_stops_the_job(monkeypatch, capsys, split, message):
    spoilt = data.load()
    spoilt[split].frames[5, 2, 0] = np.nan
    monkeypatch.setattr(data, "load", lambda: spoilt)
    with pytest.raises(SystemExit) as stop:
        cli.main(["--epochs", "1"])
    out, err = capsys.readouterr()
    assert stop.value.code == 1
    assert message in err
    assert "accuracy" not in out
