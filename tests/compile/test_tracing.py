"""The shortcuts that keep a trace quick and short do not change what it computes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import tree
from fnlab.core import private
from fnlab.core.private import memo
from tests.compile.test_cuts import problem


def graph_of(fn, *args):
    tensors, rebuild = tree.split_tensors(args)
    with torch.no_grad():
        return private.trace(lambda *flat: tree.leaves(fn(*rebuild(flat))), tensors).module.graph


def test_repeated_operators_are_traced_as_torch_would_trace_them(monkeypatch):
    def described():
        graph = graph_of(step, *state, torch.zeros(4, 5, dtype=torch.int64))
        numbers = {node: i for i, node in enumerate(graph.nodes)}
        values = (node.meta.get("val") for node in graph.nodes)
        return (
            [
                (str(x.target), torch.fx.map_arg((x.args, x.kwargs), numbers.get))
                for x in graph.nodes
            ],
            [
                (x.shape, x.stride(), x.storage_offset(), x.dtype)
                for x in values
                if torch.is_tensor(x)
            ],
        )

    step, state = problem(2)
    quick = described()
    monkeypatch.setattr(memo, "operator_runner", lambda: memo._call)
    assert quick == described()


def lstm_gradient(**options):
    params, apply = fnlab.functional(nn.LSTM(3, 4, num_layers=2, **options))

    def loss(params, x):
        y, (h, c) = apply(params, x)
        return y.sin().sum() + h.cos().sum() + c.square().sum()

    return fnlab.value_and_grad(loss), params


@pytest.mark.parametrize("mode", ["trace", pytest.param("on", marks=pytest.mark.compiled)])
@pytest.mark.parametrize(
    "options",
    [{}, {"bidirectional": True, "batch_first": True}, {"bias": False}, {"proj_size": 2}],
    ids=str,
)
def test_an_lstm_equals_eager(options, mode, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", mode)
    (gradient, params), x = lstm_gradient(**options), torch.randn(3, 2, 3)
    assert_close(fnlab.jit(gradient)(params, x), gradient(params, x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_an_lstms_trace_does_not_grow_with_the_sequence():
    gradient, params = lstm_gradient()
    short, long = (len(graph_of(gradient, params, torch.ones(n, 2, 3)).nodes) for n in (3, 30))
    assert short == long


def test_a_gradient_penalty_through_an_lstm_equals_eager():
    params, apply = fnlab.functional(nn.LSTM(3, 4))

    def penalty(params, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(apply(params, x)[0].sum(), x, create_graph=True)
        return slope.square().sum()

    x = torch.randn(3, 2, 3)
    assert_close(fnlab.jit(fnlab.grad(penalty))(params, x), fnlab.grad(penalty)(params, x))


def test_a_write_through_a_view_after_a_scan_does_not_reach_its_backward_pass():
    def loss(w, xs, shift):
        first, second = shift * 2, shift * 2  # The second product repeats the first one's node.
        last, _ = fnlab.scan(lambda h, x: ((h * w + x + second).tanh(), ()), first, xs)
        second[:2].add_(5)
        return last.sum() + second.sum()

    args = torch.randn(3), torch.randn(20, 3), torch.randn(3)
    assert_close(fnlab.jit(fnlab.grad(loss))(*args), fnlab.grad(loss)(*args))
