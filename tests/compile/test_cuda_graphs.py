"""When a graph is captured and replayed. tests/gpu runs real ones."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from fnlab.compile import cuda_graphs


@pytest.fixture
def calls(monkeypatch):
    """A function that makes a call for each list of inputs, and reports what happened.

    In the report, p is a plain run, r is a replay, and C0 is a capture with input 0 static.
    """
    events = []

    def capture(run, first, static):
        def replay(tensors):
            assert all(tensors[i] is first[i] for i in static)
            events.append("r")

        events.append(f"C{''.join(map(str, sorted(static)))}")
        return replay

    def play(inputs):
        graphed = cuda_graphs.Graphed(lambda tensors: events.append("p"))
        for tensors in inputs:
            graphed(tensors)
        return " ".join(events)

    monkeypatch.setattr(cuda_graphs, "_capture", capture)
    return play


def test_a_state_is_read_in_place_and_captured_again_when_it_moves(calls):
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
    """Like a real graph, the fake one computes nothing when captured, and reads fixed memory."""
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
