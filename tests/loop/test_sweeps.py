import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.data import batches
from fnlab.loop.console import say
from fnlab.loop.fitting import run

X = torch.linspace(-1, 1, 120).reshape(40, 3)
Y = X.sum(1, keepdim=True).sin()


def make(lr=0.05, seed=0, width=8, p=0.1, baked=1.0, pull=0.0, steps=12, data=None, frozen=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.Dropout(p), nn.Tanh(), nn.Linear(width, 1))
    model[0].requires_grad_(not frozen)
    params, apply = fnlab.functional(model)

    def loss_fn(params, batch, key):
        y = apply(params, batch[0], key=key)
        return F.mse_loss(y, baked * batch[1]) + fnlab.knob("pull", pull) * y.mean(), {}

    return fnlab.Job(
        *fnlab.make_step(loss_fn, optim.sgd(lr, 0.5)),
        params,
        data or batches((X, Y), 8, seed),
        num_steps=steps,
        seed=seed,
        evaluate=lambda params, _: {"val_loss": F.mse_loss(apply(params, X), Y)},
        log_every=2,
        eval_every=4,
        save_every=4,
    )


@pytest.mark.parametrize(
    ("grid", "chunk", "chunks"),
    [
        ({"lr": [0.01, 0.1], "seed": [0, 1], "p": [0.1, 0.3], "pull": [0, 0.2]}, None, 1),
        ({"steps": [5, 12], "lr": [0.01, 0.1]}, None, 1),
        ({"seed": [0, 1, 2]}, 2, 2),
        ({"pull": [0, 0.2]}, 1, 2),
        ({"width": [4, 8], "seed": [0, 1]}, None, 2),
        ({"baked": [1.0, 2.0], "lr": [0.01, 0.1]}, None, 2),
        ({"frozen": [True], "seed": [0, 1], "lr": [0.01, 0.1]}, None, 2),
    ],
    ids=["numbers", "lengths", "chunks", "looped", "shapes", "constants", "closures"],
)
def test_each_member_matches_its_solo_run(grid, chunk, chunks, capsys):
    members = fnlab.sweep(make, grid, chunk=chunk)
    assert capsys.readouterr().out.count("Training ") == chunks
    scores = [member.summary["val_loss"] for member in members]
    assert scores == sorted(set(scores))
    for member in members[::3]:
        solo = run(make(**member.values))
        assert_close(member.load(), {"params": solo.params, "opt_state": solo.opt_state})


def test_members_that_read_iterables_are_looped():
    rows = [(X[:8], Y[:8]), (X[8:13], Y[8:13])]
    best, _ = fnlab.sweep(lambda lr: make(lr, data=rows), {"lr": [0.01, 0.1]})
    assert_close(best.load()["params"], run(make(**best.values, data=rows)).params)


def test_a_member_that_diverges_leaves_the_others_untouched(tmp_path, capsys):
    sound = fnlab.sweep(make, {"lr": [0.1, 0.01], "steps": [40]})
    good, bad = fnlab.sweep(make, {"lr": [0.1, 1e20], "steps": [40]}, output_dir=tmp_path)
    assert_close(good.load()["params"], sound[0].load()["params"], rtol=0, atol=0)
    assert "not finite" in bad.error and "diverged" in capsys.readouterr().out
    listed = fnlab.Run(tmp_path).summary()["members"]
    assert [x["name"] for x in listed] == ["lr=0.1,steps=40", "lr=1e+20,steps=40"]
    assert (tmp_path / "sweep.png").exists()


def test_a_sweep_cut_between_two_members_saves_resumes_exactly(tmp_path, monkeypatch):
    grid, save = {"seed": [0, 1, 2, 3]}, fnlab.Run.save
    fnlab.sweep(make, grid, output_dir=tmp_path / "whole", chunk=2)

    def failing(run, state, keep):
        assert (run.folder.name, state["step"]) != ("seed=3", 8)
        save(run, state, keep)

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(fnlab.Run, "save", failing)
        fnlab.sweep(make, grid, output_dir=tmp_path / "cut", chunk=2)
    with pytest.raises(ValueError, match="already holds"):
        fnlab.sweep(make, grid, output_dir=tmp_path / "cut")
    for member in fnlab.sweep(make, grid, output_dir=tmp_path / "cut", chunk=2, resume=True):
        cut, whole = fnlab.Run(member.folder), fnlab.Run(tmp_path / "whole" / member.name)
        assert cut.path(12).read_bytes() == whole.path(12).read_bytes()
        assert [row["loss"] for row in cut.metrics()] == [row["loss"] for row in whole.metrics()]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "1 to 10,000 members"),
        ({"lr": 0.1}, "must be a list"),
        ({"lr": [0.1, 0.1]}, "a value twice"),
        ({"lr": range(999), "seed": range(999)}, "1 to 10,000 members"),
    ],
)
def test_bad_grids(grid, message):
    with pytest.raises(ValueError, match=message):
        fnlab.sweep(make, grid)


@pytest.mark.parametrize("kind", ["a later branch", "a knob as a number", "a jitted step"])
def test_no_value_is_lost_to_a_shared_step(kind):
    def member(value):
        def loss_fn(params, batch, key):
            logits = params["w"] * X
            if kind == "a knob as a number":
                smoothing = fnlab.knob("smoothing", value)
                return F.cross_entropy(logits, X.argmax(1), label_smoothing=smoothing), {}
            return (logits - (value if batch is not False else 0)).square().mean() * (1 + value), {}

        init, step = fnlab.make_step(loss_fn, optim.sgd(0.1))
        step = fnlab.jit(step) if kind == "a jitted step" else step
        data = (lambda i: i > 0) if kind == "a later branch" else (lambda i: X)
        return fnlab.Job(init, step, {"w": torch.ones(3)}, data, num_steps=2)

    for ended in fnlab.sweep(member, {"value": [0.1, 0.5]}):
        assert_close(ended.load()["params"], run(member(**ended.values)).params)


def test_only_the_first_member_says_what_it_read(capsys):
    def member(lr):
        say(f"Read the data for {lr}.")
        return make(lr, steps=1)

    fnlab.sweep(member, {"lr": [0.1, 0.2]}, chunk=1)
    printed = capsys.readouterr().out
    assert "Read the data for 0.1." in printed and "Read the data for 0.2." not in printed
