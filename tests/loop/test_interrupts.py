"""Ctrl-C hands back the state of a whole step, wherever it lands."""

import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from torch.testing import assert_close

import fnlab
from fnlab.compile.stepper import Stepper
from fnlab.loop.fitting import Interrupted, run
from tests.loop.test_sweeps import make


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def once():
    signal.raise_signal(signal.SIGINT)


def twice():
    once()
    once()


def raised():
    raise KeyboardInterrupt


def on_call(number, action, fn):
    """`fn`, with `action` before its call of that number, counted from 0."""
    calls = iter(range(10**6))

    def wrapped(*args):
        if next(calls) == number:
            action()
        return fn(*args)

    return wrapped


def interrupted(call, *args, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        call(*args, **options)
    assert isinstance(caught.value, Interrupted)
    return caught.value.result


def assert_at_step(result, step):
    assert result.summary["step"] == step
    expected = run(make(steps=step)) if step else None
    state = (expected.params, expected.opt_state) if expected else make().initial_state()
    assert_close((result.params, result.opt_state), state)


@pytest.mark.parametrize(
    ("hook", "call", "action", "step"),
    [
        ("data", 0, once, 0),
        ("data", 5, once, 6),
        ("data", 5, twice, 5),
        ("data", 5, raised, 5),
        ("data", 11, once, 12),
        ("evaluate", 0, once, 0),
        ("evaluate", 2, once, 8),
        ("evaluate", 2, twice, 8),
        ("evaluate", 3, raised, 12),
        ("finish", 0, once, 12),
        ("step", 5, twice, 5),
    ],
)
def test_fit_hands_back_the_last_whole_step(hook, call, action, step, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")
    job = replace(make(), finish=lambda result: {})
    job = replace(job, **{hook: on_call(call, action, getattr(job, hook))})
    assert_at_step(interrupted(run, job), step)


def test_no_signal_lands_while_the_compiled_step_overwrites_the_state(monkeypatch):
    call = Stepper.__call__
    after = on_call(4, lambda: (twice(), once()), lambda metrics: metrics)
    monkeypatch.setattr(Stepper, "__call__", lambda *args: after(call(*args)))
    assert_at_step(interrupted(run, make()), 5)


def test_a_handler_that_returns_still_hands_back_the_weights():
    job, seen = make(), []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    result = interrupted(run, replace(job, data=on_call(2, once, job.data)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert seen == [signal.SIGINT] and result.summary["step"] == 3


def test_an_interrupt_from_the_data_is_saved_and_resumes_exactly(tmp_path):
    job = replace(make(), output_dir=tmp_path / "cut")
    run(replace(job, output_dir=tmp_path / "whole"))
    result = interrupted(run, replace(job, data=on_call(5, raised, job.data)))
    cut, whole = fnlab.Run(tmp_path / "cut"), fnlab.Run(tmp_path / "whole")
    assert_close(cut.load()["params"], result.params, rtol=0, atol=0)
    run(replace(job, resume=True))
    assert cut.path(12).read_bytes() == whole.path(12).read_bytes()


@pytest.mark.parametrize("action", [once, twice])
def test_a_sweep_hands_back_its_finished_and_unfinished_members(action):
    def member(seed):
        job = make(seed=seed)
        return replace(job, evaluate=on_call(1, action, job.evaluate)) if seed == 3 else job

    members = interrupted(fnlab.sweep, member, {"seed": range(6)}, chunk=2)
    steps = {x.values["seed"]: x.summary["step"] for x in members}
    assert steps == {0: 12, 1: 12, 2: 8, 3: 8}
    for x in members:
        solo = run(make(**x.values, steps=x.summary["step"]))
        assert_close(x.load(), {"params": solo.params, "opt_state": solo.opt_state})


def test_a_sweep_keeps_its_members_when_ctrl_c_comes_between_chunks():
    member = lambda seed: once() if seed == 1 else make(seed=seed)  # noqa: E731
    (first,) = interrupted(fnlab.sweep, member, {"seed": [0, 1]}, chunk=1)
    assert_close(first.load()["params"], run(make()).params)


def test_an_interactive_user_can_follow_the_message():
    typed = """
import os, torch, fnlab
os.environ["FNLAB_JIT"] = "off"
def data(step):
    if step == 3: raise KeyboardInterrupt

step = lambda params, state, batch: (params + 1, state, {"loss": params})
fnlab.fit(lambda *_: (), step, torch.zeros(()), data, num_steps=9)
import sys; result = sys.last_exc.result
print("params", result.params)
"""
    done = subprocess.run([sys.executable, "-i"], input=typed, capture_output=True, text=True)
    assert "`import sys; result = sys.last_exc.result`" in done.stderr
    assert "params tensor(3.)" in done.stdout


@pytest.mark.parametrize(
    ("hook", "call", "step"),
    [("data", 5, 5), ("step", 5, 5), ("evaluate", 3, 12), ("finish", 0, 12)],
)
def test_an_error_in_the_users_code_does_not_lose_the_weights(hook, call, step, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")
    job = replace(make(), finish=lambda result: {})
    job = replace(job, **{hook: on_call(call, lambda: 1 / 0, getattr(job, hook))})
    with pytest.raises(ZeroDivisionError, match=r"sys\.last_exc\.result") as caught:
        run(job)
    assert_at_step(caught.value.result, step)


def test_an_error_in_a_later_member_does_not_lose_the_finished_ones(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")
    with pytest.raises(ZeroDivisionError) as caught:
        fnlab.sweep(lambda inverse: make(lr=1 / inverse), {"inverse": [20, 0]}, chunk=1)
    (first,) = caught.value.result
    assert_close(first.load()["params"], run(make()).params)
