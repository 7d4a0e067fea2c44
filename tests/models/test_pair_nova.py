import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import dijkstra

import fnlab
from fnlab import optim, random, tree
from fnlab.methods import deep_supervision as ds
from fnlab.models import NovaConfig, PairNova
from fnlab.nn.grid_mixers import offset_bias
from fnlab.nn.spreading import Spreading, has_settled


def perturbed(mixer, **arguments):
    torch.manual_seed(0)
    config = NovaConfig(width=16, layers=2, mixer=mixer, l_cycles=1)
    model = PairNova(config, 3, (3, 4), **arguments)
    for p in model.parameters():
        p.data += 0.05 * torch.randn_like(p)
    return model


def test_the_bias_of_two_cells_is_that_of_their_offset():
    table, cells = torch.randn(2, 5, 7), list(itertools.product(range(3), range(4)))
    expected = [[table[:, v - y + 2, u - x + 3] for v, u in cells] for y, x in cells]
    expected = torch.stack([torch.stack(row, 1) for row in expected], 1)
    assert torch.equal(offset_bias(table), expected)


def test_signals_settle_at_the_best_source_less_dijkstras_distance():
    torch.manual_seed(0)
    layer, ids = Spreading(2, 4, side=32), torch.randint(1, 3, (1, 4, 5))
    layer.table.data.normal_(std=2)
    signals = layer(start := layer.start(ids), ids)[1].detach()
    assert not has_settled(start, signals) and has_settled(signals, layer(signals, ids)[1])
    table = (layer.gain * layer.table.detach()).exp().view(3, 6)[ids.flatten()].numpy()
    cells = np.argwhere(np.ones((4, 5)))
    is_neighbour = abs(cells[:, None] - cells).sum(-1) == 1
    for signal in range(4):
        distances = dijkstra(is_neighbour * table[:, 4 + signal % 2])
        expected = (table[:, signal, None] - distances).max(0)
        np.testing.assert_allclose(signals[..., signal].flatten(), expected, rtol=1e-5)


def test_padding_has_no_effect_on_the_local_mixer():
    model, ids = perturbed("local"), torch.randint(1, 4, (2, 5, 6))
    results = []
    for batch in ({"inputs": ids}, {"inputs": F.pad(ids, (0, 3, 0, 2))}):
        output, _, halt = model(model(model.start(batch), batch).carry, batch)
        results.append((output[:, :5, :6], halt))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert (output[:, 5:].argmax(-1) == 0).all()


def make_step(model):
    params, apply = fnlab.functional(model)
    batch = {name: torch.randint(4, (2, 3, 4)) for name in ("inputs", "targets")}
    batch["tasks"] = torch.tensor([0, 1])
    init, step = ds.make_step(
        ds.Recurrence(apply, model.start),
        lambda logits, batch: ds.classification(logits, batch["targets"]),
        optim.sgd(0.1),
        max_segments=1,
    )
    return step, (params, init(params, random.key(0))), batch


@pytest.mark.parametrize("mixer", ["local", "axial", "attention"])
def test_a_vmapped_step_equals_a_plain_one(mixer):
    step, state, batch = make_step(perturbed(mixer, same_shape=False, tasks=2))
    many = torch.func.vmap(step, in_dims=(0, 0, None))(*tree.stack([state] * 2), batch)[0]
    one = step(*state, batch)[0]
    torch.testing.assert_close(tree.map(lambda x: x[1], many), one, atol=1e-4, rtol=1e-3)
    assert not torch.equal(one["tasks.weight"], state[0]["tasks.weight"])


@pytest.mark.compiled
def test_a_compiled_step_equals_an_eager_one():
    torch.manual_seed(0)
    model = PairNova(NovaConfig(width=8, layers=1, mixer="local", l_cycles=1), 3, (3, 4), False)
    model.head.weight.data.normal_(std=0.1)
    step, state, batch = make_step(model)
    compiled = fnlab.jit(step)(*state, batch)[0]
    torch.testing.assert_close(compiled, step(*state, batch)[0], atol=1e-4, rtol=1e-3)
