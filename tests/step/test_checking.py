import pytest
import torch
from torch import nn

import fnlab

X = torch.linspace(-1, 2, 24).view(6, 4)


def mse(module, x):
    return (module(x) - 1).square().mean()


def test_a_sound_model_agrees_in_every_way_and_is_left_as_it_was():
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))
    module[0].weight.register_hook(lambda grad: 3 * grad)
    before, generator = fnlab.tree.map(torch.clone, module.state_dict()), torch.get_rng_state()
    outcomes = fnlab.check(module, mse, X)
    assert list(outcomes) == ["eager", "compiled", "vmapped"]
    assert all(outcome.error < 1e-3 for outcome in outcomes.values())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_first_leaf_that_differs_is_named():
    class WrongWhenCompiled(nn.Sequential):
        def forward(self, x):
            bias = self[1].bias
            shift = bias - bias.detach() if torch.compiler.is_compiling() else 0
            return super().forward(x) + shift

    module = WrongWhenCompiled(nn.Linear(4, 3), nn.Linear(3, 2))
    with pytest.raises(fnlab.MismatchError, match=r"compiled step 1 .* at 1\.bias, by 100"):
        fnlab.check(module, mse, X)


def test_a_way_that_is_not_possible_is_reported_with_its_line():
    def branching(module, x):
        loss = mse(module, x)
        return loss if loss > 0.1 else 2 * loss

    outcomes = fnlab.check(nn.Linear(4, 2), branching, X)
    assert outcomes["eager"].error < 1e-3
    for way in ("compiled", "vmapped"):
        assert outcomes[way].error is None
        assert "return loss if loss > 0.1" in outcomes[way].reason


def test_a_graph_network_with_a_sparse_buffer_can_be_checked():
    module = nn.Linear(4, 2)
    module.register_buffer("adjacency", torch.eye(6).to_sparse())
    outcomes = fnlab.check(module, lambda m, x: mse(m, m.adjacency @ x), X, ways=["eager"])
    assert outcomes["eager"].error < 1e-3
