"""Training never loses a file: neither the user's, nor the only copy of its own."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.core.files import LEDGER
from fnlab.perf import Results


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")


def job(lr=0.25, num_steps=8, **options):
    """`w` moves from 0 by `lr` a step, and validates best at 1."""
    pair = fnlab.make_step(lambda p, batch, key: (-p["w"], {}), optim.sgd(lr))
    options = {"log_every": 1, "eval_every": 2, "save_every": 2, "keep": 2} | options
    return fnlab.Job(
        *pair,
        {"w": torch.zeros(())},
        lambda i: (),
        num_steps=num_steps,
        evaluate=lambda params, state: {"val_loss": (params["w"] - 1).abs()},
        **options,
    )


def train(folder, **options):
    return fnlab.fit(**vars(job(output_dir=folder, **options)))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_a_resume_goes_on_from_the_best_checkpoint_if_no_other_is_left(tmp_path, capsys, harm):
    whole, run = train(tmp_path, keep=3), fnlab.Run(tmp_path)
    for path in run.checkpoints():
        path.unlink() if harm == "deleted" else path.write_bytes(path.read_bytes()[:-9])
    before = contents(tmp_path)
    assert run.load()["step"] == 4
    assert_close(train(tmp_path, keep=3, resume=True).params, whole.params, atol=0, rtol=0)
    assert "Resuming from step 4" in capsys.readouterr().out
    assert [row["step"] for row in run.metrics()] == list(range(1, 9))
    assert [fnlab.load(path)["step"] for path in run.checkpoints()] == [4, 6, 8]
    after = contents(tmp_path).values()
    redrawn = {"loss.png", LEDGER}
    assert [name for name in before if before[name] not in after and name not in redrawn] == []


def test_a_best_checkpoint_past_the_resumed_step_is_set_aside(tmp_path):
    train(tmp_path, keep=9)
    run = fnlab.Run(tmp_path)
    for step in (4, 6, 8):
        run.path(step).unlink()
    (tmp_path / "set_aside_2").mkdir()
    best = run.best.read_bytes()
    train(tmp_path, resume=True, num_steps=3)
    assert (tmp_path / "set_aside_1/best.msgpack").read_bytes() == best


def test_with_every_checkpoint_damaged_a_resume_changes_nothing(tmp_path):
    train(tmp_path)
    for path in tmp_path.glob("checkpoints/*"):
        path.write_bytes(b"damaged")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="not an fnlab checkpoint"):
        train(tmp_path, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("sweeps", [False, True])
def test_the_users_other_files_stay_as_they_are(tmp_path, sweeps):
    names = ["loss.png", "sweep.png", ".draft.partial", "checkpoints/model.pt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for resume, steps in [(False, 2), (True, 4)]:
        if sweeps:
            grid = {"lr": [0.5], "num_steps": [2]}
            fnlab.sweep(job, grid, output_dir=tmp_path, resume=resume)
        else:
            train(tmp_path, resume=resume, num_steps=steps)
    after = contents(tmp_path)
    assert [after[name] for name in names] == [b"mine"] * len(names)
    ours = {"sweep-2.png", "lr=0.5,num_steps=2/loss.png"} if sweeps else {"loss-2.png"}
    assert {name for name in after if after[name].startswith(b"\x89PNG")} == ours


def test_a_picture_that_the_user_changed_or_copied_is_theirs(tmp_path):
    train(tmp_path / "a", num_steps=2)
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/loss.png", tmp_path / "b")
    with (tmp_path / "a/loss.png").open("ab") as file:
        file.write(b"a note")
    for folder in (tmp_path / "a", tmp_path / "b"):
        before = (folder / "loss.png").read_bytes()
        train(folder, num_steps=4, resume=True)
        assert (folder / "loss.png").read_bytes() == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"seed": 0, "num_steps": 100}'},
        {"config.json": '{"sweep": {"lr": [0.5]}}'},
        {"config.json": '{"theme": "dark"}', "metrics.jsonl": ""},
        {"config.json": '{"seed": 0, "num_steps": 8}', "metrics.jsonl": '{"step": 9}\n'},
        {"metrics.jsonl": '{"accuracy": 1}\n'},
        {"summary.json": "{}"},
        {"checkpoints/best.msgpack": "mine"},
    ],
)
def test_a_file_of_the_users_with_a_name_that_a_run_needs_is_refused(tmp_path, files, resume):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="is damaged"):
        train(tmp_path, resume=resume)
    with pytest.raises(ValueError, match="is damaged"):
        fnlab.sweep(job, {"lr": [0.5]}, output_dir=tmp_path, resume=resume)
    assert contents(tmp_path) == before


def test_a_summary_that_the_user_put_in_a_run_is_not_replaced(tmp_path):
    train(tmp_path)
    (tmp_path / "summary.json").write_text('{"verdict": "good"}')
    with pytest.raises(ValueError, match=r"summary\.json .* belongs to no run"):
        train(tmp_path, resume=True)


def test_profile_adds_only_to_its_own_kind_of_file(tmp_path):
    (path := tmp_path / "benchmark.json").write_text(json.dumps({"results": [], "by": "me"}))
    with pytest.raises(ValueError, match="not a file of results"):
        Results(path, {"node": "here"})


def test_parameters_in_a_frozendict_train_and_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "trace")

    def run(folder, steps):
        params = frozendict(layer=frozendict(w=torch.zeros(2)))
        loss_fn = lambda p, batch, key: ((p["layer"]["w"] - 1).square().sum(), {})  # noqa: E731
        pair = fnlab.make_step(loss_fn, optim.adamw(0.1))
        options = {"num_steps": steps, "output_dir": folder, "resume": True}
        return fnlab.fit(*pair, params, lambda i: (), **options).params

    run(tmp_path / "a", 2)
    resumed, whole = run(tmp_path / "a", 4), run(tmp_path / "b", 4)
    loaded = fnlab.Run(tmp_path / "a").load()["params"]
    for params in (resumed, loaded):
        assert type(params) is type(params["layer"]) is frozendict
        assert torch.equal(params["layer"]["w"], whole["layer"]["w"])
    assert (whole["layer"]["w"] > 0.3).all()


def test_resuming_a_finished_run_keeps_the_entries_of_its_summary(tmp_path):
    train(tmp_path, num_steps=2, finish=lambda result: {"test_accuracy": 0.5})
    train(tmp_path, num_steps=2, resume=True)
    assert fnlab.Run(tmp_path).summary()["test_accuracy"] == 0.5


def test_a_score_named_step_does_not_make_a_resume_cut_the_log(tmp_path):
    for num_steps in (2, 4):
        options = {"evaluate": lambda *state: {"step": 1000}, "resume": True}
        fnlab.fit(**vars(job(num_steps=num_steps, output_dir=tmp_path)) | options)
    assert [row["step"] for row in fnlab.Run(tmp_path).metrics()] == [1, 2, 3, 4]
