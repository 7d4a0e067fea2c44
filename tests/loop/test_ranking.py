"""A sweep ranks only what is comparable, and a member that diverged never comes first."""

import pytest
import torch

import fnlab
from fnlab import optim


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")


def make(lr=0.1, offset=0.0, num_steps=4, **options):
    """`w` moves from 1 towards 0 if `lr` is below 1, and otherwise explodes."""

    def loss_fn(w, x, key):
        return x * w * w + fnlab.knob("offset", offset), {}

    init, step = fnlab.make_step(loss_fn, optim.sgd(lr))
    one = torch.ones(())
    return fnlab.Job(init, step, one, lambda i: one, num_steps=num_steps, **options)


def test_a_member_that_diverged_comes_last_whatever_its_final_score(capsys):
    def member(lr):
        return make(
            lr,
            evaluate=lambda w, state: {"val_loss": w * w},
            finish=lambda result: {"val_loss": 1 / lr},  # As if from an earlier checkpoint.
            check_health=True,
        )

    good, bad = fnlab.sweep(member, {"lr": [3.0, 0.1]})
    assert (good.name, good.error) == ("lr=0.1", None) and "before training" in bad.error
    assert capsys.readouterr().out.split()[-3:] == ["2", "lr=3.0", "diverged"]


def test_training_losses_are_not_compared_across_the_knobs_of_the_loss(capsys):
    members = fnlab.sweep(make, {"lr": [0.1, 0.2], "offset": [0.0, 0.01]})
    assert [x.values["lr"] for x in members] == [0.2, 0.1, 0.2, 0.1]
    assert "cannot be ranked across the knob offset" in capsys.readouterr().out


def test_a_score_may_be_defined_by_any_object(capsys):
    def member(loss):
        definitions = {"val_loss": {"loss": loss}}
        return make(evaluate=lambda w, _: {"val_loss": loss(w)}, score_definitions=definitions)

    assert len(fnlab.sweep(member, {"loss": [torch.abs, torch.square]})) == 2
    assert "cannot be ranked across loss" in capsys.readouterr().out


def test_the_table_shows_when_members_trained_for_different_lengths(capsys):
    fnlab.sweep(make, {"num_steps": [2, 3]})
    header, first, _ = capsys.readouterr().out.splitlines()[-3:]
    assert (header.split()[-1], first.split()[-1]) == ("step", "3")


def test_no_new_member_trains_with_settings_that_the_old_members_refuse(tmp_path):
    def sweep(lrs, width):
        member = lambda lr: make(lr, config={"width": width})  # noqa: E731
        fnlab.sweep(member, {"lr": lrs}, output_dir=tmp_path, resume=True, chunk=1)

    sweep([0.2], width=8)
    with pytest.raises(ValueError, match="width was 8 and is now 9"):
        sweep([0.1, 0.2], width=9)
    assert fnlab.Run(tmp_path).config()["sweep"] == {"lr": [0.2]}
    assert not (tmp_path / "lr=0.1").exists()


def test_a_member_whose_val_loss_is_not_finite_is_listed_as_diverged():
    def member(lr):
        return make(lr, evaluate=lambda w, state: {"val_loss": (1 - w * w).log()})

    good, bad = fnlab.sweep(member, {"lr": [3.0, 0.1]})
    assert (good.error, bad.error) == (None, "its val_loss is nan")
