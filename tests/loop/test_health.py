"""Which checkpoints count as healthy, on runs whose losses follow a script."""

import pytest
import torch

import fnlab
from fnlab.train import DivergedError

STRETCH = 20  # Steps that each scripted loss lasts, and between validations.


def train(folder, losses, val_losses, **options):
    """`val_losses` begins with that of the initial state."""
    evaluated = []

    def step(params, opt_state, loss):
        return {"count": params["count"] + 1}, opt_state, {"loss": loss.clone()}

    def evaluate(params, opt_state):
        evaluated.append(int(params["count"]))
        return {"val_loss": val_losses[-(-evaluated[-1] // STRETCH)]}

    def data(i):
        return torch.tensor(float(losses[i // STRETCH + 1] if i else losses[0]))

    options = {"eval_every": STRETCH, "save_every": STRETCH, "keep": 1} | options
    fnlab.fit(
        *(lambda params, key: {}, step, {"count": torch.zeros(())}, data),
        num_steps=STRETCH * (len(losses) - 1),
        output_dir=folder,
        evaluate=evaluate,
        rehearse=False,
        check_health=True,
        **options,
    )
    return fnlab.Run(folder), evaluated


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")


def test_a_run_that_learns_is_validated_no_more_often(tmp_path):
    run, evaluated = train(tmp_path, [5, 3, 2], [5, 3, 2])
    assert evaluated == [20, 40] and run.load_healthy()["step"] == 40


@pytest.mark.parametrize(
    ("losses", "val_losses"),
    [
        pytest.param([0.1, 2, 2], [2, 2, 1.9], id="an easy first batch"),
        pytest.param([-1, -1, -1], [-1, -0.99, -0.97], id="starts at its optimum"),
        pytest.param([5, 30, 3], [5, 30, 3], id="recovers"),
        pytest.param([5, 2, 0.1], [5, 3, 7], id="overfits"),
    ],
)
def test_a_sound_run_is_not_refused(tmp_path, capsys, losses, val_losses):
    run, _ = train(tmp_path, losses, val_losses)
    assert run.load_healthy()["step"] == 40
    assert "unhealthy" not in run.summary() and "diverged" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("losses", "val_losses"),
    [
        pytest.param([5, 3, 2, 90, 90], [5, 2, 2.1, 90, 90], id="explodes"),
        pytest.param([5, 3, 2, 4.5, 4.5], [5, 2, 2.1, 4.5, 4.5], id="forgets"),
        pytest.param([5, 3, 2, 2, 2], [5, 2, 2.1, 900, torch.nan], id="seen only in validation"),
    ],
)
def test_the_last_healthy_checkpoint_is_kept_and_used(tmp_path, capsys, losses, val_losses):
    run, _ = train(tmp_path, losses, val_losses)
    assert run.checkpoints() == [run.path(40), run.path(80)] and "unhealthy" in run.summary()
    for best, step in [(False, 40), (True, 20)]:
        capsys.readouterr()
        assert run.load_healthy(best=best)["step"] == step
        assert f"healthy checkpoint of step {step}" in capsys.readouterr().err
    assert run.load()["step"] == 80


def test_a_model_that_exploded_into_guessing_evenly_is_not_healthy(tmp_path):
    run, _ = train(tmp_path, [5, 30, 5], [5, 30, 5])
    with pytest.raises(DivergedError, match="shot up to 30"):
        run.load_healthy()


def test_a_checkpoint_between_validations_is_judged_too(tmp_path):
    run, _ = train(tmp_path, [5, 2, 90, 90], [5, 2, 90, 90], eval_every=1000)
    assert run.load_healthy()["step"] == run.load_healthy(best=True)["step"] == 20


def test_a_run_that_was_never_better_than_its_start_is_refused(tmp_path):
    run, _ = train(tmp_path, [5, 9, 6], [5, 9, 6])
    for best in (False, True):
        with pytest.raises(DivergedError, match="val_loss is 6, and was 5 before training"):
            run.load_healthy(best=best)


@pytest.mark.parametrize(("loss", "healthy"), [(5.5, True), (90, False)])
def test_a_checkpoint_of_the_first_release_is_judged_by_its_losses(tmp_path, loss, healthy):
    run, _ = train(tmp_path, [5, loss], [5, loss])
    saved = run.load()
    del saved["history"]["lowest"], saved["unhealthy"]
    for path in (run.path(20), run.best):
        fnlab.save(path, saved)
    if healthy:
        assert run.load_healthy()["step"] == 20
    else:
        with pytest.raises(DivergedError, match="loss has risen from 5 to 90"):
            run.load_healthy()
