"""A run compiles only what pays, records that choice, and meets changing batches calmly."""

import enum
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.cli.parsing import parse_given
from fnlab.compile import compiler, costs
from fnlab.compile.replay import Replay
from fnlab.train.options import TrainOptions


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """Lets runs choose, but replays what they would compile. Lists the kinds of each compile."""
    seen = []

    def replay_stages(stages):
        if stages:
            seen.append({stage.piece.kind for stage in stages})
        return [Replay(stage) for stage in stages]

    monkeypatch.delenv("FNLAB_JIT")
    monkeypatch.setattr(compiler, "compile_stages", replay_stages)
    return seen


def train(data=lambda step: torch.ones(2, 4), loss=lambda y, batch: y.square().mean(), **options):
    torch.manual_seed(0)
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)))

    def loss_fn(params, batch, key):
        return loss(apply(params, fnlab.tree.split_tensors(batch)[0][0]), batch), {}

    return fnlab.fit(*fnlab.make_step(loss_fn, optim.adamw(0.01)), params, data, **options)


def stopping_at(last, data=lambda step: torch.ones(2, 4)):
    def batch(step):
        if step == last:
            raise KeyboardInterrupt
        return data(step)

    return batch


@pytest.mark.parametrize(
    ("num_steps", "compile", "compiled"),
    [(5, None, False), (10**7, None, True), (5, True, True), (10**7, False, False)],
)
def test_a_long_run_compiles_and_a_short_one_does_not(num_steps, compile, compiled, compiles):
    with pytest.raises(KeyboardInterrupt):
        train(stopping_at(3), num_steps=num_steps, compile=compile)
    assert bool(compiles) == compiled


def test_a_large_model_compiles_its_optimizer_first():
    chosen = []
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()))
    init, step = fnlab.make_step(lambda p, x, key: (apply(p, x).sum(), {}), optim.adamw(0.01))
    args = params, init(params, fnlab.random.key(0)), torch.ones(1, 2048)
    for calls in (3, 400, 10**7):
        chosen.append(fnlab.jit(step, donate=(0, 1)).variant(args, {}, extent=calls).program.extent)
    assert chosen == ["nothing", "optimizer", "everything"]


def test_a_resumed_run_keeps_its_choice_unless_its_length_changes(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train(stopping_at(3), num_steps=6, output_dir=tmp_path)
    monkeypatch.setattr(costs, "choose_extent", lambda *_: "everything")
    options = {"output_dir": tmp_path, "resume": True}
    assert train(num_steps=6, **options).summary["compiled"] == "nothing"
    assert train(num_steps=7, **options).summary["compiled"] == "everything"
    assert train(num_steps=8, compile=False, **options).summary["compiled"] == "nothing"


def test_a_finished_run_that_is_resumed_still_reports_its_choice(tmp_path):
    train(num_steps=2, output_dir=tmp_path, compile=True)
    assert train(num_steps=2, output_dir=tmp_path, resume=True).summary["compiled"] == "everything"


def test_many_shapes_compile_three_times_at_most_and_resume_exactly(
    tmp_path, compiles, monkeypatch
):
    def data(step):
        return torch.full((1 + step % 21 % 7, 4), step / 100)

    monkeypatch.setattr(costs, "choose_extent", lambda *_: "everything")
    train(data, num_steps=80, output_dir=tmp_path / "whole")
    assert sum("general" in kinds for kinds in compiles) == 3
    for last in (20, 60):
        with pytest.raises(KeyboardInterrupt):
            train(stopping_at(last, data), num_steps=80, output_dir=tmp_path / "cut", resume=True)
    train(data, num_steps=80, output_dir=tmp_path / "cut", resume=True)
    whole, cut = (fnlab.Run(tmp_path / name).path(80).read_bytes() for name in ("whole", "cut"))
    assert whole == cut


@pytest.mark.parametrize("extra", [lambda step: step, lambda step: f"task {step % 15}"])
def test_a_run_with_changing_python_values_resumes_exactly(extra, tmp_path):
    def data(step):
        return {"x": torch.full((2, 4), step / 7), "extra": extra(step)}

    def loss(y, batch):
        return (y - len(str(batch["extra"]))).square().mean()

    def run(name, data):
        train(data, loss, num_steps=40, output_dir=tmp_path / name, resume=True)
        return fnlab.Run(tmp_path / name).path(40).read_bytes()

    with pytest.raises(KeyboardInterrupt):
        run("cut", stopping_at(20, data))
    assert run("cut", data) == run("whole", data)


def test_an_enum_in_a_batch_keeps_its_identity():
    task = enum.StrEnum("Task", "a b")

    def loss(y, batch):
        return y.square().mean() if batch[1] is task.a else y.mean()

    got = train(lambda step: (torch.ones(2, 4), task.a), loss, num_steps=3)
    assert_close(got.params, train(num_steps=3).params)


def named(step):
    return {
        "x": torch.ones(2, 4),
        "files": [f"{step}.png", Path(f"{step}.jpg")],
        "task": "ab"[step % 2],
    }


def test_strings_that_the_step_ignores_are_traced_once():
    traces = []

    def loss(y, batch):
        traces.append(isinstance(batch["task"], str))
        return y.square().mean()

    assert_close(train(named, loss, num_steps=20).params, train(num_steps=20).params)
    assert traces == [True]


def swallowing(task):
    try:
        return {"a": 1, "b": 2}[task]
    except Exception:
        return 0


@pytest.mark.parametrize(
    "read",
    [lambda x: x == "a", lambda x: x in "a", ord, lambda x: f"{x}" < "b", swallowing, str.isupper],
)
def test_a_string_that_the_step_reads_takes_effect(read, monkeypatch):
    def data(step):
        return {"x": torch.ones(2, 4), "task": "ab"[step % 2]}

    def loss(y, batch):
        return (y - float(read(batch["task"]))).square().mean()

    got = train(data, loss, num_steps=6).params
    monkeypatch.setenv("FNLAB_JIT", "off")
    assert_close(got, train(data, loss, num_steps=6).params)


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--compile", True),
        ("--compile --seed 1", True),
        ("--compile on", True),
        ("--compile=False", False),
        ("--compile off", False),
        ("--no-compile", False),
        ("--compile auto", None),
    ],
)
def test_the_spellings_of_the_option(words, value):
    assert parse_given(TrainOptions, "fnlab", words.split())["compile"] is value
