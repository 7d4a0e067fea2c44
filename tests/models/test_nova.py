import numpy as np
import pytest
import torch

import fnlab
from fnlab import optim, random, tree
from fnlab.data import sudoku
from fnlab.data.sudoku.symmetries import transform
from fnlab.methods import deep_supervision as ds
from fnlab.models import NovaConfig, SudokuNova, TextNova
from fnlab.train.nova import NovaOptions
from fnlab.train.nova.sudoku import SudokuReasoner
from fnlab.train.nova.text import TextReasoner


def perturbed(params):
    torch.manual_seed(0)
    return tree.map(lambda p: p + 0.3 * torch.randn_like(p), params)


def text(**config):
    model = TextNova(NovaConfig(width=16, layers=1, h_cycles=2, **config), 20, 12, separator=0)
    reasoner = TextReasoner(model.eval(), NovaOptions(max_segments=4))
    params = perturbed(reasoner.initial_params)
    params["halt.bias"] += 2.5
    return reasoner, params


@pytest.mark.parametrize(("rule", "halting"), [("trm", "logit"), ("hrm", "q")])
def test_no_later_token_changes_an_earlier_logit_or_depth(rule, halting):
    reasoner, params = text(rule=rule, halting=halting)
    solver, tokens = ds.Solver(reasoner.recurrence), torch.randint(20, (6, 12))
    whole = solver(params, {"inputs": tokens}, 4)
    assert len(whole.depth.unique()) > 1
    for cut in (1, 5, 11):
        changed = torch.cat([tokens[:, :cut], torch.randint(20, (6, 12 - cut))], 1)
        other = solver(params, {"inputs": changed}, 4)
        torch.testing.assert_close(
            *(tree.map(lambda x, n=cut: x[:, :n], a) for a in (whole, other))
        )


def test_decoding_gives_the_distribution_that_is_scored():
    reasoner, params = text()
    rows = torch.randint(1, 20, (3, 13))
    losses, (logits, cache) = (
        reasoner.losses(params, rows),
        reasoner.decode(params, rows[:, :4], None),
    )
    for i in range(4, 13):
        torch.testing.assert_close(-logits.log_softmax(1)[range(3), rows[:, i]], losses[:, i - 1])
        logits, cache = reasoner.decode(params, rows[:, i : i + 1], cache)


@pytest.mark.parametrize(
    ("rule", "halting", "prompt"), [("trm", "logit", 1), ("hrm", "q", 5), ("trm", "logit", 17)]
)
def test_the_cache_gives_the_logits_of_the_whole_text_at_any_length(rule, halting, prompt):
    reasoner, params = text(rule=rule, halting=halting)
    tokens = torch.randint(1, 20, (3, 30))
    tokens[0, 7] = tokens[1, 20] = 0  # Separators.
    whole = ds.Solver(reasoner.recurrence)(params, {"inputs": tokens}, 4)
    assert len(whole.depth.unique()) > 1
    padded = torch.nn.functional.pad(tokens[:, :prompt], (2, 0), value=-1)
    logits, cache = reasoner.decode(params, padded, None)
    for i in range(prompt, 30):
        torch.testing.assert_close(logits, whole.output[:, i - 1], atol=1e-3, rtol=1e-3)
        logits, cache = reasoner.decode(params, tokens[:, i : i + 1], cache)


@pytest.mark.parametrize(("rule", "expected"), [("hrm", 2), ("trm", 4)])
def test_the_gradient_goes_through_the_calls_that_the_rule_names(rule, expected):
    model = SudokuNova(NovaConfig(width=8, layers=1, rule=rule, h_cycles=2, l_cycles=3))
    calls, batch = [], {"inputs": torch.zeros(1, 81, dtype=torch.long)}
    for level in model.levels:
        level.register_forward_hook(lambda module, args, z: calls.append(z.requires_grad))
    model(model.start(batch), batch)
    assert calls == [False] * (8 - expected) + [True] * expected
    assert len(model.levels) == (2 if rule == "hrm" else 1)


def test_units_treat_symmetric_puzzles_alike():
    reasoner = SudokuReasoner(NovaOptions(width=8, mixer="units", l_cycles=2))
    params, grids = perturbed(reasoner.initial_params), sudoku.load_puzzles().grids[:5]
    moved = transform(np.random.default_rng(0), grids)[0]
    a, b = (reasoner.answer(params, x, halting=False).output for x in (grids, moved))
    assert not torch.allclose(a, b)
    torch.testing.assert_close(*(x.flatten(1).sort().values for x in (a, b)), atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("error:.*performance drop")
@pytest.mark.parametrize("mixer", ["units", "axial", "mlp", "attention"])
def test_each_mixer_learns_under_vmap(mixer):
    reasoner = SudokuReasoner(NovaOptions(width=8, mixer=mixer, l_cycles=2, confidence=0.9))
    batch = sudoku.puzzle_batches(sudoku.load_puzzles(), 2, most_clues=60, given_share=0)(0)
    init, step = ds.make_step(
        reasoner.recurrence, reasoner.score, optim.adamw(0.01), max_segments=1
    )
    state = tree.stack([(p := reasoner.initial_params, init(p, random.key(0)))] * 2)
    many, losses = fnlab.jit(torch.func.vmap(step, in_dims=(0, 0, None))), []
    for _ in range(12):
        *state, metrics = many(*state, batch)
        losses.append(metrics["task_loss"][0])
    assert losses[-1] < losses[0] - 0.2
