"""Steps that cannot be traced or vmapped still train, as they would in a plain loop."""

import copy
import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.compile.stepper import Stepper
from fnlab.core import private
from fnlab.core.errors import ImpureError
from fnlab.loop.fitting import run

STEPS = 4


class Doubled(torch.autograd.Function):
    """Without `setup_context`, it works in a trace but not under `vmap`."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Model(nn.Module):
    def __init__(self, kind, limit=0.0):
        super().__init__()
        self.kind, self.limit = kind, limit
        self.layer = nn.GRU(3, 4) if kind == "packed" else nn.Linear(3, 4)

    def forward(self, x, lengths):
        if self.kind == "packed":
            packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
            return self.layer(packed)[1].square().mean()
        y, labels = self.layer(x), torch.ones(2, 1, dtype=torch.long)
        match self.kind:
            case "ctc":
                return F.ctc_loss(y.log_softmax(-1), labels, lengths, labels[:, 0])
            case "branch":
                return y.square().mean() if x[0, 0, 0].item() > self.limit else y.abs().mean()
            case "mask":
                return y[y > 0].mean()
            case "nonzero":
                return y.flatten()[(y.flatten() > 0).nonzero()].mean()
            case "numpy":
                return y.square().mean() * float(np.median(y.detach().abs().numpy()))
            case "function":
                return Doubled.apply(y).square().mean()
            case "bug":
                return (y @ y).mean()


BLAMED = {
    "packed": "pack_padded_sequence(x",
    "ctc": "F.ctc_loss(",
    "branch": ".item() > self.limit",
    "mask": "y[y > 0]",
    "nonzero": ".nonzero()",
    "numpy": "np.median(",
}


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(5, 2, 3, generator=generator), torch.tensor([5, 2 + step % 3])


def made(kind, lr=0.1, limit=0.0, jitted=False, data=batch):
    torch.manual_seed(0)
    model = Model(kind, limit)
    params, apply = fnlab.functional(copy.deepcopy(model))
    init, step = fnlab.make_step(lambda p, b, key: (apply(p, *b, key=key), {}), optim.sgd(lr))
    step = fnlab.jit(step) if jitted else step
    return model, fnlab.Job(init, step, params, data, num_steps=STEPS, save_every=2)


def plain_loop(kind, lr=0.1, limit=0.0, data=batch):
    model = made(kind, lr, limit)[0]
    sgd = torch.optim.SGD(model.parameters(), lr)
    for step in range(STEPS):
        sgd.zero_grad()
        model(*data(step)).backward()
        sgd.step()
    return dict(model.named_parameters())


def assert_blames_once(printed, code):
    (line,) = printed.splitlines()
    assert __file__ in line and code in line


@pytest.mark.parametrize("kind", BLAMED)
def test_fit_runs_eagerly_and_resumes_exactly(kind, tmp_path, capsys):
    job = made(kind, jitted=kind in ("ctc", "branch"))[1]
    assert_close(run(replace(job, output_dir=tmp_path / "a")).params, plain_loop(kind))
    assert_blames_once(capsys.readouterr().err, BLAMED[kind])
    whole, cut = fnlab.Run(tmp_path / "a"), fnlab.Run(tmp_path / "b")
    run(replace(job, output_dir=cut.folder, resume=whole.path(2)))
    assert cut.path(STEPS).read_bytes() == whole.path(STEPS).read_bytes()


@pytest.mark.parametrize("kind", [*BLAMED, "function"])
def test_a_sweep_loops(kind, capsys):
    def member(lr):
        return made(kind, lr, jitted=kind == "mask")[1]

    with warnings.catch_warnings(record=True, action="default") as shown:
        members = fnlab.sweep(member, {"lr": [0.1, 0.2, 0.3]}, chunk=2)
    assert not [x for x in shown if "performance drop" in str(x.message)]
    for ended in members:
        assert_close(ended.load()["params"], plain_loop(kind, **ended.values))
    assert_blames_once(capsys.readouterr().err, BLAMED.get(kind, "Doubled.apply"))


def test_members_that_only_vmap_refuses_are_still_compiled(monkeypatch):
    monkeypatch.setattr(Stepper, "eager", None)
    members = fnlab.sweep(lambda lr: made("function", lr)[1], {"lr": [0.1, 0.2]})
    assert [x.summary["step"] for x in members] == [STEPS, STEPS]


@pytest.mark.parametrize("chunk", [1, 2])
@pytest.mark.parametrize("mode", ["trace", "off"])
def test_members_that_branch_alike_at_first_keep_their_own_code(mode, chunk, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", mode)
    limits = [-9.0, batch(0)[0][0, 0, 0].item() - 1e-3]
    members = fnlab.sweep(
        lambda limit: made("branch", 0.1, limit)[1], {"limit": limits}, chunk=chunk
    )
    assert members[0].summary["last_100_loss"] != members[1].summary["last_100_loss"]
    for ended in members:
        assert_close(ended.load()["params"], plain_loop("branch", **ended.values))


def test_a_looped_sweep_resumes_exactly(tmp_path):
    def swept(folder, steps, **options):
        def member(lr):
            return replace(made("mask", lr)[1], num_steps=steps)

        members = fnlab.sweep(member, {"lr": [0.1, 0.2]}, output_dir=tmp_path / folder, **options)
        return [fnlab.Run(x.folder).path(steps).read_bytes() for x in members]

    swept("cut", 2)
    assert swept("cut", STEPS, resume=True) == swept("whole", STEPS)


def test_members_whose_batches_come_to_differ_in_shape_take_turns():
    def member(extra):
        def data(step):
            return torch.ones(2 + extra * step)

        step = fnlab.make_step(lambda p, x, key: ((p * x).sum() ** 2, {}), optim.sgd(0.01))
        return fnlab.Job(*step, torch.ones(()), data, num_steps=3 + extra)

    for ended in fnlab.sweep(member, {"extra": [0, 1]}):
        assert_close(ended.load()["params"], run(member(**ended.values)).params)


def test_tracing_is_given_up_after_failing_for_several_shapes(monkeypatch, capsys):
    def data(step):
        return torch.linspace(-1, 1, 6 * (step + 2)).view(-1, 2, 3), None

    traces, trace = [], private.trace
    monkeypatch.setattr(private, "trace", lambda *args: traces.append(1) or trace(*args))
    run(replace(made("mask", data=data)[1], num_steps=9))
    assert len(traces) == 3
    assert_blames_once(capsys.readouterr().err, BLAMED["mask"])


def test_objects_in_a_batch_and_python_numbers_as_metrics():
    def step(params, state, batch):
        return params + batch.size, state, {"loss": params.item()}

    data = [SimpleNamespace(size=2)]
    result = fnlab.fit(lambda *_: (), step, torch.zeros(()), data, num_steps=3)
    assert result.params == 6 and result.summary["last_100_loss"] == 2


def train(how, member):
    return run(member(0.1)) if how == "fit" else fnlab.sweep(member, {"lr": [0.1, 0.2]})


@pytest.mark.parametrize("how", ["fit", "sweep"])
def test_a_mistake_in_the_step_is_raised_once_as_itself(how, capsys):
    with pytest.raises(RuntimeError) as plain:
        plain_loop("bug")
    with pytest.raises(RuntimeError) as caught:
        train(how, lambda lr: made("bug", lr, jitted=True)[1])
    assert str(caught.value) == str(plain.value)
    assert caught.value.__context__ is None and not capsys.readouterr().err


@pytest.mark.parametrize("how", ["fit", "sweep"])
def test_an_impure_step_is_refused(how):
    def loss_fn(params, batch, key):
        if private.is_tracing():
            raise ImpureError("numpy's generator")
        return params.square(), {}

    def member(lr):
        return fnlab.Job(
            *fnlab.make_step(loss_fn, optim.sgd(lr)), torch.ones(()), batch, num_steps=2
        )

    with pytest.raises(ImpureError):
        train(how, member)


def test_an_unknown_mode_of_jit_is_refused(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "no")
    with pytest.raises(ValueError, match="FNLAB_JIT must be"):
        run(made("function")[1])
