"""All tests here use the same shapes, so that they share their compilations."""

import re

import jax
import numpy as np
import pytest

from jaxcells.demo import cli, data, model, training
from jaxcells.demo.steps import count_steps


@pytest.fixture(autouse=True)
def published(monkeypatch):
    """What the job loads, with a tenth of the test split, since Tsit5 is slow on this field."""
    train, test = data.load()
    splits = train, test.take(slice(None, None, 10))
    monkeypatch.setattr(data, "load", lambda: splits)
    return splits


@pytest.fixture
def splits(published):
    train, test = published
    return data.standardised(train, train), data.standardised(test, train)


@pytest.mark.slow
def test_one_epoch_prints_its_results_and_draws_the_plot(published, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    cli.main(["--epochs", "1", "--plot", str(tmp_path / "run.png")])
    out, err = capsys.readouterr()
    assert out.startswith(f"device: {jax.devices()[0].platform}")
    assert "10/10" in err
    counts = {
        name: int(count.replace(",", ""))
        for name, count in re.findall(r"(Rosenbrock23|Tsit5).*: +([\d,]+) accepted", out)
    }
    frames = published[1].lengths.sum()
    assert counts["Rosenbrock23"] == frames * model.STEPS_PER_FRAME
    # The field is stiff: stability alone holds an explicit method to about 3.3 τ a step.
    assert counts["Tsit5"] > frames * 200
    accuracy = re.fullmatch(r"test accuracy: (\d+\.\d)%", out.splitlines()[-1])
    assert float(accuracy[1]) > 50  # the commonest speaker's share is a quarter
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_loss_falls_and_the_time_constants_are_trained(splits):
    start = model.init(jax.random.key(1))
    params, losses = zip(
        *training.train(start, splits[0], 3, np.random.default_rng(1)), strict=True
    )
    assert len(losses) == training.count_updates(splits[0], 3)
    assert losses[0] == pytest.approx(np.log(data.SPEAKERS), abs=0.1)
    assert np.mean(losses[-10:]) < 0.7 * losses[0]
    assert (model.time_constants(params[-1])["c"] != model.time_constants(start)["c"]).all()
    gain = np.linalg.norm(np.asarray(params[-1]["field"]["cell"]["weight_hh"]), 2)
    assert gain == pytest.approx(model.MAX_GAIN, abs=1e-4)


@pytest.mark.slow
def test_the_counted_solves_are_those_of_the_model(splits):
    params, test = model.init(jax.random.key(2)), splits[1]
    work = count_steps(params, test, **dict(model.CELL.solve_options))
    weight, bias = (np.asarray(params["readout"][name]) for name in ("weight", "bias"))
    scores = (work.hs.sum(1) / test.lengths[:, None]) @ weight.T + bias
    np.testing.assert_allclose(scores, training._logits(params, test), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "message"),
    [(0, "the loss is nan at update"), (1, "1 of 37 utterances are not finite")],
)
def test_a_result_that_is_not_finite_stops_the_job(published, capsys, split, message):
    published[split].frames[5, 2, 0] = np.nan
    with pytest.raises(SystemExit) as stop:
        cli.main(["--epochs", "1"])
    out, err = capsys.readouterr()
    assert stop.value.code == 1
    assert message in err
    assert "accuracy" not in out
