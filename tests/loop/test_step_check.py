"""The check of a compiled step that accelerators get, forced on for the CPU."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, tree
from fnlab.compile.stepper import Stepper
from fnlab.loop import fallback
from fnlab.loop.fitting import run
from fnlab.loop.step_check import Expected
from fnlab.methods import ternary
from tests.loop.test_sweeps import make


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setattr(fallback, "needs_checking", lambda device: True)


@pytest.fixture
def break_step(monkeypatch):
    """Returns a function that breaks the compiled step from a given call on, and lists calls."""
    call, calls = Stepper.__call__, []

    def install(fault, first_call=0):
        def broken_step(self, batch, *described):
            before = tree.map(torch.clone, self.state)
            calls.append(metrics := call(self, batch, *described))
            if len(calls) > first_call:
                fault(self.state, before, metrics)
            return metrics

        monkeypatch.setattr(Stepper, "__call__", broken_step)
        return calls

    return install


def crash(state, before, metrics):
    tree.map(torch.Tensor.zero_, state)
    raise RuntimeError("CUDA error: no kernel image is available")


FAULTS = {
    "no kernel image": crash,
    "loss is": lambda state, before, metrics: metrics["loss"].mul_(1.2),
    "change to params": lambda state, before, _: tree.map(torch.Tensor.copy_, state[0], before[0]),
    "is finite in only": lambda state, *_: state[0]["3.bias"].fill_(torch.nan),
    "step has not changed": lambda state, before, _: state[1]["step"].copy_(before[1]["step"]),
}


def test_a_step_that_passes_stays_compiled_and_keeps_its_bits(break_step, monkeypatch, capsys):
    calls = break_step(lambda *args: None)
    result = run(make())
    assert len(calls) == 12 and not capsys.readouterr().err
    monkeypatch.setattr(fallback, "needs_checking", lambda device: False)
    assert_close(result.params, run(make()).params, rtol=0, atol=0)


@pytest.mark.parametrize(("message", "first_call"), [*zip(FAULTS, [0, 0, 1, 2, 2], strict=True)])
def test_a_step_that_fails_does_not_change_the_result(
    message, first_call, break_step, monkeypatch, capsys
):
    """On CUDA, calls 1 and 2 are a graph's first replays."""
    calls = break_step(FAULTS[message], first_call)
    result = run(make())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "goes on eagerly" in line and len(calls) == first_call + 1
    monkeypatch.setenv("FNLAB_JIT", "off")
    eager = run(make())
    assert_close((result.params, result.opt_state), (eager.params, eager.opt_state))
    assert result.summary["last_100_loss"] == pytest.approx(eager.summary["last_100_loss"])


@pytest.mark.parametrize("chunk", [1, 2])
def test_a_sweep_is_checked_too(chunk, break_step, monkeypatch, capsys):
    break_step(crash)
    members = fnlab.sweep(make, {"pull": [0.0, 0.2]}, chunk=chunk)
    assert capsys.readouterr().err.count("goes on eagerly") == 1
    monkeypatch.setenv("FNLAB_JIT", "off")
    for member in members:
        assert_close(member.load()["params"], run(make(**member.values)).params)


def test_a_step_that_fits_only_when_compiled_is_kept(break_step, monkeypatch, capsys):
    def too_large(self, batch, on_copies):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stepper, "eager", too_large)
    calls = break_step(lambda *args: None)
    run(replace(make(), num_steps=3))
    assert len(calls) == 3 and capsys.readouterr().err.count("runs unchecked") == 1


def test_a_step_that_writes_to_its_inputs_is_not_applied_twice(capsys):
    def step(params, state, batch):
        return params.add_(batch.mul_(2)), state, {"loss": params.sum()}

    result = fnlab.fit(lambda *_: (), step, torch.zeros(2), lambda i: torch.ones(2), num_steps=4)
    assert result.params.tolist() == [8, 8] and not capsys.readouterr().err


def differences(rule, precision="fp32", gain=1.0):
    """Return what the check finds if the precision or the first layer's gradient differs."""
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4)
    params, apply = fnlab.functional(nn.Sequential(*layers))  # The first bias gets only noise.

    def pair(precision, gain):
        def loss_fn(params, batch, key, state):
            weight = params["0.weight"]
            params = params | {"0.weight": weight.detach().lerp(weight, gain)}
            logits, state = apply(params, batch[0], key=key, state=state)
            return nn.functional.cross_entropy(logits, batch[1]), {}, state

        options = {"precision": precision, "model_state": apply.state}
        if rule == "ternary":
            return ternary.make_step(loss_fn, ternary.updater(), **options)
        rules = {"adam": optim.adamw(0.01), "muon": optim.muon(0.01), "sgd": optim.sgd(0.01)}
        base = optim.partition(
            rules, lambda _, p: "adam" if (rule, p.ndim) == ("muon", 1) else rule
        )
        return fnlab.make_step(loss_fn, optim.chain(base, optim.track_ema(0.9)), **options)

    (init, step), other = pair("fp32", 1.0), pair(precision, gain)[1]
    params = ternary.pack(params) if rule == "ternary" else params
    state, found = (params, init(params, fnlab.random.key(0))), []
    for _ in range(fallback.CHECKED_STEPS):
        batch = torch.randn(32, 16), torch.randint(4, (32,))
        expected = Expected(state, step(*state, batch))
        *state, metrics = other(*state, batch)
        found.append(expected.difference(state, metrics)[0])
    return [x for x in found if x]


@pytest.mark.parametrize("rule", ["adam", "muon", "sgd", "ternary"])
def test_rounding_in_bf16_passes_and_a_wrong_gradient_does_not(rule):
    for _ in range(3):
        assert not differences(rule, "bf16")
    for gain in (0.0, -1.0, 2.0):
        assert differences(rule, gain=gain)


def test_trits_that_were_not_written_are_found():
    before, after = (ternary.pack({"w": torch.randn(32, 32)}) for _ in range(2))
    expected = Expected((before, ()), (after, (), {}))
    assert expected.difference((after, ()), {})[0] is None
    assert "changes to params differ" in expected.difference((before, ()), {})[0]


def test_an_overflow_in_fp16_counts_neither_as_a_difference_nor_as_a_check():
    state = torch.zeros(3), ()
    metrics = {"loss": torch.tensor(1.0), "loss_scale": torch.tensor(2.0**16)}
    expected = Expected(state, (*state, metrics | {"skipped": torch.tensor(1.0)}))
    moved = torch.ones(3), ()
    assert expected.difference(moved, metrics | {"skipped": torch.tensor(0.0)}) == (None, True)
