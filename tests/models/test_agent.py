from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.methods import language, mean_loss
from fnlab.models import Agent, AgentConfig
from fnlab.nn.engram import Engram, ngrams, primes_from

SEP = 10
SMALL = {"width": 16, "layers": 5, "heads": 4, "kv_heads": 2, "context": 12, "swa_window": 4}
SMALL |= {"vocab_size": 11, "separator": SEP, "engram_layers": (1,), "engram_rows": 50}


def model(**config):
    torch.manual_seed(0)
    params, apply = fnlab.functional(Agent(AgentConfig(**SMALL | config)))
    return tree.map(lambda p: p + 0.2 * torch.randn_like(p), params), apply


def packed(*lengths):
    return torch.cat([F.pad(torch.randint(SEP, (n - 1,)), (1, 0), value=SEP) for n in lengths])


def test_a_document_depends_on_its_own_past_alone():
    (params, apply), tokens = model(), packed(4, 9, 7)
    logits = apply(params, tokens[None])[0]
    assert_close(apply(params, tokens[None, 4:13])[0], logits[4:13], atol=1e-4, rtol=1e-4)
    tokens[7] = (tokens[7] + 1) % SEP
    changed = (apply(params, tokens[None])[0] != logits).any(-1)
    assert changed.nonzero().flatten().tolist() == list(range(7, 13))


def test_the_far_keys_reach_past_the_window_and_stop_at_the_context():
    (params, apply), tokens = model(layers=1, engram_layers=()), packed(20)
    logits = apply(params, tokens[None])[0]
    tokens[1] = (tokens[1] + 1) % SEP
    changed = (apply(params, tokens[None])[0] != logits).any(-1)
    assert changed.nonzero().flatten().tolist() == list(range(1, 13))


@pytest.mark.parametrize("config", [{}, {"swa_window": 50}, {"separator": None, "kv_heads": 4}])
@pytest.mark.parametrize(("prompt", "eager_until"), [(1, 32), (1, 3), (5, 0), (17, 20)])
@torch.no_grad()
def test_cached_equals_uncached_past_the_context_and_with_padding(config, prompt, eager_until):
    params, apply = model(**config)
    tokens = torch.stack([packed(22, 10), packed(3, 29)])
    expected, decode = apply(params, tokens), partial(apply, method="decode")
    logits, cache = decode(params, F.pad(tokens[:, :prompt], (3, 0), value=-1))
    fast = fnlab.jit(decode)
    for i in range(prompt, 32):
        assert_close(logits, expected[:, i - 1], atol=2e-4, rtol=1e-4)
        logits, cache = (decode if i < eager_until else fast)(params, tokens[:, i : i + 1], cache)


@pytest.mark.parametrize("context", [3, 12, 100])
def test_counts_match_the_real_parameters_and_cache(context):
    config, (params, apply) = AgentConfig(**SMALL), model(context=context)
    _, cache = apply(params, packed(2)[None], method="decode")
    stored = sum(x.nbytes for x in tree.leaves(cache["rings"]))
    assert config.kv_bytes_per_token(context) * context == pytest.approx(stored)
    counts = apply.module.config.param_counts()
    assert sum(counts.values()) == tree.size(params)
    assert counts["embeddings"] == 2 * 11 * 16
    assert counts["engram"] == (53 + 59 + 61 + 67) * 2 + 2 * 8 * 16


def test_ngrams_stop_at_a_documents_start():
    grams = ngrams(torch.tensor([[5, 6, 7, 8]]), torch.tensor([[0, 0, 2, 2]]))
    assert grams.tolist() == [[[6, 0, 0], [7, 6, 0], [8, 0, 0], [9, 8, 0]]]
    assert primes_from(90, 3) == [97, 101, 103]


@pytest.mark.parametrize("remat", [False, True])
def test_the_loss_in_pieces_equals_cross_entropy(monkeypatch, remat):
    (params, apply), rows = model(remat=remat), torch.stack([packed(6, 7), packed(13)])
    rows[1, 9:] = -1

    def plain(params):
        logits = apply(params, rows[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), ignore_index=-1)

    monkeypatch.setattr(language, "MAX_LOGITS", 5 * 11)
    ours = fnlab.value_and_grad(
        lambda p: mean_loss(apply(p, rows, method="losses"), rows[:, 1:])[0]
    )
    assert_close(ours(params), fnlab.value_and_grad(plain)(params))
    assert_close(
        language.soft_cap(torch.tensor([-99, 0.5, 20]), 15),
        15 * (torch.tensor([-99, 0.5, 20]) / 15).tanh(),
    )


@pytest.mark.parametrize("accum", [1, 2])
def test_touched_rows_equal_the_dense_gradient_under_jit_and_vmap(accum):
    (params, apply), rows = model(layers=2), torch.stack([packed(6, 7), packed(13)])
    results = []
    for sparse in (False, True):
        gradient, rule = fnlab.accumulate(accum), optim.sgd(0.5, 0.9)
        if sparse:
            gradient, rule = (
                fnlab.touched_rows(apply.module.engram_rows, gradient),
                optim.on_rows(rule),
            )
        init, step = fnlab.make_step(
            lambda p, rows, key: mean_loss(apply(p, rows, method="losses"), rows[:, 1:]),
            optim.chain(optim.clip_by_global_norm(0.1), rule),
            gradient=gradient,
        )
        state = (params, init(params, random.key(0)))
        many = fnlab.jit(torch.func.vmap(step, (0, 0, None)))(*tree.stack([state] * 2), rows)
        results.append([fnlab.jit(step)(*step(*state, rows)[:2], rows), many])
    assert_close(*results)


@pytest.mark.parametrize("rows", [4100, 100_000])
def test_engram_spreads_ngrams_as_a_random_hash_would(rows):
    pairs = torch.cartesian_prod(*[torch.arange(97, 137)] * 2)
    engram = Engram(4, rows, 2, 1)
    for size, found in zip(engram.sizes, engram.rows(F.pad(pairs, (0, 1))).T, strict=True):
        assert len(found.unique()) > 0.97 * size * (1 - (1 - 1 / size) ** len(pairs))
