"""An error in a traced function shows the user's own line, and says what plain PyTorch says."""

import traceback

import pytest
import torch
import torch.nn.functional as F

import fnlab
from fnlab import optim, random


def wrong_shape(logits):
    return logits @ logits


def reads_a_value(logits):
    return logits if logits.sum() > 0 else -logits


def problem(mistake=lambda logits: logits):
    model = torch.nn.Sequential(torch.nn.Embedding(7, 64), torch.nn.Linear(64, 3))
    params, apply = fnlab.functional(model)

    def loss_fn(params, batch, key):
        return F.cross_entropy(mistake(apply(params, batch[0])), batch[1]), {}

    return *fnlab.make_step(loss_fn, optim.sgd(0.1)), params


def with_jit(init, step, params, batch):
    fnlab.jit(step)(params, init(params, random.key(0)), batch)


def with_fit(init, step, params, batch):
    fnlab.fit(init, step, params, lambda i: batch, num_steps=2)


def frames(caught):
    return [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]


ZEROS = torch.zeros(5, dtype=torch.long)


@pytest.mark.parametrize(
    "run, mistake", [(with_jit, wrong_shape), (with_jit, reads_a_value), (with_fit, wrong_shape)]
)
def test_the_traceback_holds_the_users_lines(run, mistake, capfd):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        run(*problem(mistake), (ZEROS, ZEROS))
    assert frames(caught)[-2:] == ["loss_fn", mistake.__name__]
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 25
    assert "Traceback" not in capfd.readouterr().err


def test_the_whole_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("FNLAB_TRACEBACK", "full")
    with pytest.raises(RuntimeError) as caught:
        with_jit(*problem(wrong_shape), (ZEROS, ZEROS))
    assert "take_step" in frames(caught)


@pytest.mark.parametrize("run", [with_jit, with_fit])
def test_an_error_in_a_replayed_operator_shows_the_users_line(run):
    with pytest.raises(IndexError, match="Target 3 is out of bounds") as caught:
        run(*problem(), (ZEROS, ZEROS + 3))
    assert frames(caught)[-1] == "loss_fn"


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.compiled
def test_an_index_out_of_range_is_explained_and_the_process_goes_on(two_threads):
    def look_up(table, ids, calls):
        rows, columns = F.embedding(ids, table), table.T[:, ids[:3]].sin()
        return rows.cos(), rows.sum(), columns, F.embedding(ids.view(1, 3, -1).mT, table).tanh()

    def counting(table, ids, calls):
        calls += 1
        return F.embedding(ids, table).cos()

    table, ids, calls = torch.randn(7, 64), torch.randint(7, (30_000,)), torch.zeros(())
    for fn in (look_up, counting):
        fast = fnlab.jit(fn)
        for wrong in (7, -1):
            with pytest.raises(IndexError, match="out of range for an axis of size 7") as caught:
                fast(table, ids.index_fill(0, torch.tensor(29_000), wrong), calls)
            assert ("look_up" in frames(caught)) == (fn is look_up)
        expected = fn(table, ids, calls)
        torch.testing.assert_close(fast(table, ids, calls), expected, rtol=1e-3, atol=1e-3)
