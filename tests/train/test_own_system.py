"""The system that the manual shows works through every interface, with no edit to fnlab."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import fnlab
from fnlab import cli

PAGE = Path(__file__).parents[2] / "docs/adding-a-system.md"
SOURCE = re.search(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[1]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The system in a package that announces it, and a table for it."""
    (info := tmp_path / "site/my_package-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fnlab.systems]\nregression = my_regression:SYSTEM\n")
    (tmp_path / "site/my_regression.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt(tmp_path / "t.csv", np.c_[x, x.sum(1)], delimiter=",")
    yield
    sys.modules.pop("my_regression", None)


def test_the_example_is_under_80_lines():
    assert len(SOURCE.splitlines()) < 80


def test_it_trains_resumes_sweeps_and_is_scored(installed, command, capsys):
    cli.main(["--help"])
    assert "regression Fit a small network" in capsys.readouterr().out
    command("regression", "--data", "t.csv", "--width", 8, "--num_steps", 20, "--output_dir", "a")
    assert "Resuming from step 20" in command("regression", "--output_dir", "a", "--resume")
    loss = fnlab.Run("a").summary()["val_loss"]
    assert command("regression", "evaluate", "a") == {"val_loss": pytest.approx(loss, rel=0.05)}
    swept = {"lr": [1e-6, 0.03]}
    best = fnlab.train_model("regression", "t.csv", init_from="a", num_steps=40, sweep=swept)
    assert best.path.name == "lr=0.03" and best.config["width"] == 8
    assert fnlab.load_model(best.path).evaluate("t.csv")["val_loss"] < loss / 2


def test_a_run_of_a_system_that_is_not_installed_says_so(installed, command, tmp_path):
    command("regression", "--data", "t.csv", "--num_steps", 1, "--output_dir", "a")
    (tmp_path / "site/my_package-1.dist-info/entry_points.txt").unlink()
    with pytest.raises(ValueError, match="regression, which is not installed: pass it as system="):
        fnlab.load_model("a")
    system = sys.modules["my_regression"].SYSTEM
    assert fnlab.load_model("a", system=system).summary["step"] == 1
    with pytest.raises(ValueError, match="takes its data as a path, got a ndarray"):
        fnlab.train_model(system, np.zeros((9, 3)))
