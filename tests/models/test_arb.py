import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import random, tree
from fnlab.methods import ternary
from fnlab.models import Arb, ArbConfig

ALL = ("vq", "graph", "moe", "attention")


def model(parts):
    torch.manual_seed(0)
    return fnlab.functional(
        Arb(ArbConfig(vocab_size=9, separator=8, width=16, context=12, parts=parts))
    )


@pytest.mark.parametrize("parts", [(), ("vq", "graph"), ("moe",), ALL])
def test_parts_are_causal_and_the_cache_gives_the_same_logits(parts):
    params, apply = model(parts)
    params = tree.map(lambda p: p + 0.2 * torch.randn_like(p), params)
    tokens = torch.randint(8, (1, 12))
    logits, other = apply(params, tokens), tokens.index_fill(1, torch.tensor(5), 7 - tokens[0, 5])
    changed = ((apply(params, other) - logits).abs() > 1e-6).any(-1)[0].nonzero().flatten()
    assert changed.tolist() == list(range(5, 12 if "attention" in parts else 8))
    last, cache = apply(params, tokens[:, :2], method="decode")
    for i in range(2, 12):
        assert_close(last, logits[:, i - 1], atol=1e-4, rtol=1e-4)
        last, cache = apply(params, tokens[:, i : i + 1], cache, method="decode")


def test_every_part_is_ternary_and_learns():
    params, apply = model(ALL)
    start, rows = apply.module.ternary_params(), (torch.arange(13) + torch.arange(8)[:, None]) % 7
    init, step = ternary.make_step(
        lambda w, rows, key: apply(w, rows, method="loss"), ternary.updater()
    )
    *state, first = step(start, init(start, random.key(0)), rows)
    for _ in range(80):
        *state, last = step(*state, rows)
    assert all((state[0][name]["trits"] != start[name]["trits"]).any() for name in params)
    for name in ("language_loss", "vq_loss", "graph_loss"):
        assert last[name] < 0.8 * first[name]
    assert_close(last["loss"], sum(x for name, x in last.items() if name.endswith("_loss")))


def test_the_graph_part_needs_the_codebook():
    with pytest.raises(ValueError, match="needs vq"):
        ArbConfig(parts=("graph",))
