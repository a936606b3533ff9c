import runpy
import sys

import pytest

from jaxcells.demo import cli, job, training


@pytest.fixture
def runs(monkeypatch):
    """The arguments with which the job would have started."""
    calls = []
    monkeypatch.setattr(job, "run", lambda *arguments: calls.append(arguments))
    return calls


@pytest.fixture
def refusal(runs, capsys):
    def refuse(*argv):
        with pytest.raises(SystemExit) as stop:
            cli.main(argv)
        assert stop.value.code == 2
        assert not runs
        return capsys.readouterr().err

    return refuse


def test_the_package_runs_as_a_module_and_has_help(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxcells", "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("jaxcells", run_name="__main__")
    assert stop.value.code == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("--epochs", "--seed", "--plot FILE", "Kudo"))


def test_options_reach_the_job(runs):
    cli.main([])
    cli.main(["--epochs", "3", "--seed", "7"])
    assert runs == [(training.EPOCHS, 0, None), (3, 7, None)]


@pytest.mark.parametrize(
    ("option", "value"),
    [("--epochs", "0"), ("--epochs", "1.5"), ("--seed", "-1"), ("--seed", str(2**32))],
)
def test_a_bad_number_is_refused(refusal, option, value):
    message = refusal(option, value)
    assert f"{option}: expected an integer" in message
    assert f"got '{value}'" in message


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing/run.png", "cannot write"),
        ("folder.png", "cannot write"),
        ("run.txt", "ending in one of .png"),
        ("run", "ending in one of .png"),
    ],
)
def test_a_bad_plot_path_is_refused_before_training(refusal, tmp_path, name, reason):
    pytest.importorskip("matplotlib")
    (tmp_path / "folder.png").mkdir()
    assert reason in refusal("--plot", str(tmp_path / name))


def test_a_plot_without_matplotlib_names_the_extra(refusal, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "jaxcells[plot]" in refusal("--plot", str(tmp_path / "run.png"))


def test_checking_the_plot_path_changes_no_file(runs, tmp_path):
    pytest.importorskip("matplotlib")
    old, new = tmp_path / "old.png", tmp_path / "new.png"
    old.write_text("kept")
    cli.main(["--plot", str(old)])
    cli.main(["--plot", str(new)])
    assert [path for _, _, path in runs] == [old, new]
    assert old.read_text() == "kept"
    assert not new.exists()
