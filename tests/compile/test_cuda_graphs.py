"""When a graph is captured and replayed. tests/gpu runs real ones."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from fnlab.compile import cuda_graphs


@pytest.fixture
def calls(monkeypatch):
    """Runs a list of inputs, and spells what happened: plain, Captured or replayed."""
    events = []

    def capture(run, first, steady):
        def replay(tensors):
            assert all(tensors[i] is first[i] for i in steady)
            events.append("r")

        events.append(f"C{''.join(map(str, sorted(steady)))}")
        return replay

    def play(inputs):
        graphed = cuda_graphs.Graphed(lambda tensors: events.append("p"))
        for tensors in inputs:
            graphed(tensors)
        return " ".join(events)

    monkeypatch.setattr(cuda_graphs, "_capture", capture)
    return play


def test_a_state_is_used_where_it_lies_until_another_comes(calls):
    (a, b), batches = torch.zeros(2, 4), torch.zeros(8, 4)
    assert calls(zip([a] * 4 + [b] * 4, batches, strict=True)) == "p C0 r r r p p C0 r r"


def test_inputs_that_keep_moving_end_up_copied(calls):
    states = itertools.cycle([x for x in torch.zeros(2, 4) for _ in range(5)])
    events = calls([x] for x in itertools.islice(states, 200))
    assert events.count("C") <= 4 and events.endswith("r " * 150 + "r")


def test_a_capture_that_fails_is_not_tried_again(monkeypatch):
    tries = []
    monkeypatch.setattr(cuda_graphs, "_capture", lambda *args: tries.append(1))
    graphed = cuda_graphs.Graphed(lambda tensors: [tensors[0] + 1])
    assert [graphed([torch.tensor(i)])[0] for i in range(9)] == list(range(1, 10))
    assert tries == [1]


def test_a_replay_gives_the_callers_state_and_fresh_results(monkeypatch):
    """The stand-in graph, like a real one, computes nothing at first and then uses fixed memory."""
    captured = []

    def program(tensors):
        state, batch = tensors
        if captured == [None]:
            captured[:] = [tensors, outputs := [state, torch.empty(()), batch]]
            return outputs
        return [state.add_(batch), state.sum(), batch]

    def replay():
        captured[1][1].copy_(program(captured[0])[1])

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=replay))
    monkeypatch.setattr(
        cuda_graphs, "_capturing", lambda *_: contextlib.nullcontext(captured.append(None))
    )
    graphed, state, batches = cuda_graphs.Graphed(program), torch.zeros(2), torch.randn(5, 2)
    states, sums, echoes = zip(*(graphed([state, batch]) for batch in batches), strict=True)
    assert len(captured) == 2 and all(x is state for x in states)
    torch.testing.assert_close(torch.stack(sums), batches.cumsum(0).sum(1))
    torch.testing.assert_close(torch.stack(echoes), batches)
