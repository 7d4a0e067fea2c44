"""Which checkpoints count as healthy, on runs whose losses follow a script."""

import pytest
import torch

import fnlab
from fnlab.loop.jobs import DivergedError

PERIOD = 20  # Each scripted loss lasts this many steps, and ends with a validation.


def train(folder, losses, val_losses, **options):
    """`val_losses` begins with that of the initial state."""
    evaluated = []

    def step(params, opt_state, loss):
        return {"count": params["count"] + 1}, opt_state, {"loss": loss.clone()}

    def evaluate(params, opt_state):
        evaluated.append(int(params["count"]))
        return {"val_loss": val_losses[-(-evaluated[-1] // PERIOD)]}

    def data(i):
        return torch.tensor(float(losses[i // PERIOD + 1] if i else losses[0]))

    options = {
        "evaluate": evaluate,
        "check_health": True,
        "eval_every": PERIOD,
        "save_every": PERIOD,
        "keep": 1,
    } | options
    fnlab.fit(
        lambda params, key: {},
        step,
        {"count": torch.zeros(())},
        data,
        num_steps=PERIOD * (len(losses) - 1),
        output_dir=folder,
        rehearse=False,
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


@pytest.mark.parametrize(
    "options",
    [{"evaluate": None}, {"evaluate": lambda *state: {"accuracy": 1}}, {"check_health": False}],
    ids=["no evaluate", "no val_loss", "no health check"],
)
def test_without_a_verdict_from_val_loss_the_training_loss_decides(tmp_path, options):
    run, _ = train(tmp_path, [5, 2, 90, 90], [5, 2, 90, 90], **options)
    assert run.checkpoints() == [run.path(20), run.path(60)]
    assert run.load_healthy()["step"] == 20


def test_a_checkpoint_after_a_failed_validation_is_validated_too(tmp_path):
    run, _ = train(tmp_path, [5, 3, 2, 2], [5, 2, 900, 900], save_every=25)
    assert run.load_healthy()["step"] == 25  # Not 50, although the training loss was still low.


def test_an_exploding_val_loss_is_seen_even_if_it_is_below_the_training_loss(tmp_path):
    run, _ = train(tmp_path, [5000, 3000, 2000], [1, 0.5, 900])
    assert run.load_healthy()["step"] == 20


def test_a_run_that_ended_on_steps_that_were_not_finite_fails_again_when_resumed(tmp_path):
    for resume in (False, True):
        with pytest.raises(DivergedError, match="19 steps up to step 20 were not finite"):
            train(tmp_path, [5, torch.nan], [5, 5], resume=resume)
    assert not (tmp_path / "summary.json").exists()


def test_weights_that_are_nan_never_replace_the_best_checkpoint(tmp_path):
    def step(w, opt_state, batch):
        return w * batch, opt_state, {"loss": w.clone()}

    with pytest.raises(DivergedError, match="parameters are not finite"):
        fnlab.fit(
            lambda params, key: {},
            step,
            torch.ones(()),
            lambda i: torch.tensor(torch.nan if i else 0.5),
            num_steps=2,
            output_dir=tmp_path,
            eval_every=1,
            evaluate=lambda w, state: {"val_loss": w > 0},
        )
    assert fnlab.Run(tmp_path).load(best=True)["params"] == 0.5


@pytest.mark.parametrize(("gain", "is_healthy"), [(1, True), (-1, False)])
def test_a_gain_in_accuracy_outweighs_a_rise_in_val_loss(gain, is_healthy):
    init, step = fnlab.make_step(lambda w, x, key: (w - w.detach(), {}), fnlab.optim.sgd(0.1))
    result = fnlab.fit(
        init,
        step,
        torch.zeros(()),
        lambda i: torch.zeros(()),
        num_steps=5,
        evaluate=lambda w, state: {"val_loss": -w, "solved": -gain * w},
        check_health=True,
        accuracy_score="solved",
    )
    assert ("unhealthy" not in result.summary) == is_healthy
