import inspect
import json
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fnlab
from fnlab import optim
from fnlab.data import batches

X = torch.linspace(-1, 1, 120).reshape(40, 3)
Y = X.sum(1, keepdim=True).sin()


def train(folder, data=None, num_steps=30, width=8, **options):
    torch.manual_seed(0)
    params, apply = fnlab.functional(
        nn.Sequential(nn.Linear(3, width), nn.Dropout(0.1), nn.Linear(width, 1))
    )
    init, step = fnlab.make_step(
        lambda params, batch, key: (F.mse_loss(apply(params, batch[0], key=key), batch[1]), {}),
        optim.adamw(optim.warmup_cosine(0.05, 3, num_steps)),
    )
    before = fnlab.tree.map(torch.clone, params)
    options = {
        "evaluate": lambda params, _: {"val_loss": F.mse_loss(apply(params, X), Y)},
        "log_every": 4,
        "eval_every": 10,
        "save_every": 5,
    } | options
    data = batches((X, Y), 8) if data is None else data
    result = fnlab.fit(init, step, params, data, num_steps=num_steps, output_dir=folder, **options)
    assert_close(params, before, atol=0, rtol=0)
    return result


def contents(folder):
    run = fnlab.Run(folder)
    rows = [{name: x for name, x in row.items() if name != "seconds"} for row in run.metrics()]
    return rows, run.checkpoints()[-1].read_bytes(), run.best.read_bytes()


def failing_at(step, action):
    def data(i):
        if i == step:
            action()
        return batches((X, Y), 8)(i)

    return data


def test_a_run_writes_its_log_checkpoints_and_summary(tmp_path):
    result = train(tmp_path, tensorboard=True)
    run = fnlab.Run(tmp_path)
    rows, summary = run.metrics(), run.summary()
    assert [row["step"] for row in rows] == [4, 8, 10, 12, 16, 20, 24, 28, 30]
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert [path.stem[-2:] for path in run.checkpoints()] == ["20", "25", "30"]
    assert_close(fnlab.load(tmp_path / summary["checkpoint"])["params"], result.params)
    best = min((row["val_loss"], row["step"]) for row in rows if "val_loss" in row)
    assert (summary["best_val_loss"], run.load(best=True)["step"]) == best
    assert (summary["step"], summary["num_params"]) == (30, 41)
    assert (tmp_path / "loss.png").exists()
    assert list(tmp_path.glob("tensorboard/events*"))
    assert_close(train(None).params, result.params, atol=0, rtol=0)


class Counting:
    """An iterator with a state of its own."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        return X.roll(self.position, 0)[:8], Y.roll(self.position, 0)[:8]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(
    "source", [lambda: None, lambda: DataLoader(TensorDataset(X, Y), 12, shuffle=True), Counting]
)
def test_resumed_after_a_crash_equals_uninterrupted(tmp_path, source, monkeypatch):
    train(tmp_path / "whole", source())
    log = fnlab.Run.log
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(fnlab.Run, "log", lambda run, row: (log(run, row), 1 / (row["step"] - 20)))
        train(tmp_path / "cut", source())
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    train(tmp_path / "cut", source(), resume=True)
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_it_came_in(tmp_path, number):
    train(tmp_path / "whole")
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "cut", failing_at(12, lambda: os.kill(os.getpid(), number)))
    finally:
        signal.signal(number, before)
    assert fnlab.Run(tmp_path / "cut").load()["step"] == 13
    train(tmp_path / "cut", resume=True)
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_a_damaged_newest_checkpoint_resumes_from_the_one_before(tmp_path, capsys):
    train(tmp_path)
    expected, newest = contents(tmp_path), fnlab.Run(tmp_path).checkpoints()[-1]
    newest.write_bytes(newest.read_bytes()[:-9])
    train(tmp_path, resume=True)
    assert "cut short" in capsys.readouterr().err
    assert contents(tmp_path) == expected
    assert (tmp_path / "set_aside_1" / newest.name).exists()


def test_more_steps_stretch_the_schedule_and_a_checkpoint_can_branch(tmp_path, capsys):
    train(tmp_path / "a", num_steps=10)
    train(tmp_path / "b", num_steps=20, resume=fnlab.Run(tmp_path / "a").path(10))
    assert "stretches from 10 to 20" in capsys.readouterr().out
    first = fnlab.Run(tmp_path / "b").metrics()[0]
    assert first["lr"] == pytest.approx(optim.warmup_cosine(0.05, 3, 20)(first["step"] - 1).item())


def test_a_run_is_never_overwritten_shared_or_resumed_as_another(tmp_path):
    train(tmp_path, config={"data": {"digest": "a"}})
    before = contents(tmp_path)
    same = {"resume": True, "config": {"data": {"digest": "a"}}}
    for options, message in [
        ({}, "already holds a run"),
        (same | {"config": {"data": {"digest": "b"}}}, "training data is not the same"),
        (same | {"width": 9}, r"differs at \S+: expected float32\[9"),
        (same | {"num_steps": 7}, "at step 30, past num_steps 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(tmp_path, **options)
    with fnlab.Run(tmp_path).writing(), pytest.raises(ValueError, match="another process"):
        train(tmp_path, **same)
    assert contents(tmp_path) == before


def test_bad_steps_are_skipped_and_a_run_of_them_stops_on_the_last_good_state(tmp_path):
    def poisoned(bad):
        return lambda i: (X * torch.nan if bad(i) else X, Y)

    assert train(tmp_path / "a", poisoned(lambda i: i in (3, 4))).summary["skipped_steps"] == 2
    with pytest.raises(fnlab.train.DivergedError, match="The state before them is in"):
        train(tmp_path / "b", poisoned(lambda i: i >= 10), num_steps=500)
    run = fnlab.Run(tmp_path / "b")
    assert_close(run.load()["params"], fnlab.load(run.path(10))["params"], atol=0, rtol=0)
    for line in (tmp_path / "b/metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_an_empty_source_ends_at_once():
    with pytest.raises(ValueError, match="ran out of batches"):
        train(None, [])


def test_going_back_sets_the_later_best_aside(tmp_path):
    train(tmp_path, keep=9)
    assert (
        train(tmp_path, num_steps=8, resume=fnlab.Run(tmp_path).path(5)).summary["best_step"] == 8
    )
    assert (tmp_path / "set_aside_1/best.msgpack").exists()


def test_a_failed_start_can_be_repeated_and_ctrl_c_inside_the_loader_still_saves(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, failing_at(0, lambda: 1 / 0))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, failing_at(7, lambda: (signal.raise_signal(signal.SIGINT), 1 / 0)))
    assert fnlab.Run(tmp_path).load()["step"] == 7


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """It would not if the tests were started in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_signal_that_is_ignored_does_not_stop_a_run(tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    train(tmp_path, failing_at(7, lambda: signal.raise_signal(signal.SIGINT)))
    assert fnlab.Run(tmp_path).summary()["step"] > 8


def test_fit_takes_the_fields_of_a_job_and_passes_each_one_on(monkeypatch):
    def arguments(fn):
        return [(x.name, x.kind, x.default) for x in inspect.signature(fn).parameters.values()]

    assert arguments(fnlab.fit) == arguments(fnlab.Job)
    monkeypatch.setattr("fnlab.loop.fitting.run", lambda job: job)
    monkeypatch.setattr("fnlab.loop.fitting.Job", inspect.signature(fnlab.Job).bind)
    values = {name: number for number, (name, _, _) in enumerate(arguments(fnlab.Job), 1)}
    assert fnlab.fit(**values).arguments == values


def test_the_parameters_that_evaluate_keeps_are_not_overwritten():
    kept = []

    def evaluate(params, opt_state):
        kept.append(params["w"].detach())
        return {"val_loss": params["w"]}

    init, step = fnlab.make_step(lambda params, x, key: (params["w"], {}), optim.sgd(1.0))
    params = {"w": torch.zeros(())}
    fnlab.fit(init, step, params, lambda _: X, num_steps=4, eval_every=2, evaluate=evaluate)
    assert [w.item() for w in kept] == [0, -2, -4]
