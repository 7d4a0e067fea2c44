"""Lion, Adafactor, schedule-free AdamW and SOAP, against their references."""

import numpy as np
import optax
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim, tree
from fnlab.train import optimizer as optimizer_of
from fnlab.train.options import TrainOptions

SHAPES = {"square": (5, 5), "long": (40, 4), "vector": (7,), "kernel": (3, 4, 2), "row": (1, 6)}


def problem(steps=25, shapes=SHAPES):
    def draw():
        return {name: torch.randn(shape) for name, shape in shapes.items()}

    return draw(), [draw() for _ in range(steps)]


def descend(rule, params, gradients):
    state = rule.init(params)
    for grads in gradients:
        updates, state = rule.update(grads, state, params)
        params = optim.apply_updates(params, updates)
    return params, state


def descend_in_torch(build, params, gradients):
    params = tree.map(lambda p: p.clone().requires_grad_(), params)
    optimizer = build(list(params.values()))
    getattr(optimizer, "train", lambda: None)()
    for grads in gradients:
        for name, p in params.items():
            p.grad = grads[name].clone()
        optimizer.step()
    return params, optimizer


def test_lion_matches_optax():
    params, gradients = problem(6, {"w": (5, 4)})
    theirs, expected = optax.lion(0.1, weight_decay=0.3), tree.map(np.asarray, params)
    state = theirs.init(expected)
    for grads in gradients:
        updates, state = theirs.update(tree.map(np.asarray, grads), state, expected)
        expected = optax.apply_updates(expected, updates)
    ours, _ = descend(optim.lion(0.1, weight_decay=0.3), params, gradients)
    assert_close(ours, tree.map(lambda x: torch.tensor(np.asarray(x)), expected))


@pytest.mark.parametrize("size", [1.0, 1e-5])
def test_adafactor_matches_torch_before_and_after_its_rate_is_capped(size):
    params, gradients = tree.map(lambda x: size * x, problem())
    expected, _ = descend_in_torch(
        lambda p: torch.optim.Adafactor(p, 0.3, weight_decay=0.1), params, gradients
    )
    ours, _ = descend(optim.adafactor(0.3, weight_decay=0.1), params, gradients)
    assert_close(ours, expected, atol=1e-5 * size, rtol=1e-4)


def test_schedule_free_matches_its_authors_in_training_and_in_evaluation():
    params, gradients = problem()
    expected, theirs = descend_in_torch(
        lambda p: schedulefree.AdamWScheduleFree(p, 0.1, weight_decay=0.2, warmup_steps=5),
        params,
        gradients,
    )
    rule = optim.schedule_free_adamw(optim.warmup_cosine(0.1, 5, 1, floor=0.1), weight_decay=0.2)
    ours, state = descend(rule, params, gradients)
    assert_close(ours, expected)
    theirs.eval()
    assert_close(optim.eval_params(ours, state), expected)
    assert_close(optim.eval_params({"net": ours}, [state]), {"net": expected})


def test_soap_matches_pytorch_optimizer():
    params, gradients = problem()
    expected, _ = descend_in_torch(
        lambda p: pytorch_optimizer.SOAP(p, 0.01, weight_decay=0, max_precondition_dim=5),
        params,
        gradients,
    )
    ours, _ = descend(optim.soap(0.01, weight_decay=0, max_dim=5), params, gradients)
    assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["traced", pytest.param("compiled", marks=pytest.mark.compiled)])
def test_soap_decomposes_only_when_due_under_jit_and_vmap(how, monkeypatch):
    params, gradients = problem(8, {"w": (4, 4), "scalar": ()})
    rules = [optim.soap(0.01, refresh_every=every) for every in (3, 5)]
    expected = tree.stack([descend(rule, params, gradients)[0] for rule in rules])
    calls, qr = [], torch.linalg.qr
    monkeypatch.setattr(torch.linalg, "qr", lambda x: calls.append(x) or qr(x))
    update = fnlab.jit(torch.func.vmap(rules[0].update, in_dims=(None, 0, 0)))
    many = optim.Transform(lambda _: tree.stack([rule.init(params) for rule in rules]), update)
    assert_close(descend(many, tree.stack([params] * 2), gradients)[0], expected, atol=1e-4, rtol=0)
    assert len(calls) == 2 * (2 + 1)  # Two axes, at the counts 4 and 7, and at the count 6.


@pytest.mark.parametrize("name", ["lion", "adafactor", "schedule_free_adamw", "soap", "sgd"])
def test_the_option_finds_an_optimizer_that_takes_any_leaf_and_skips_a_bad_step(name):
    rule = optimizer_of(TrainOptions(optimizer=name, num_steps=9, device="cpu"))
    params = {"w": torch.ones(3, 4).bfloat16(), "scalar": torch.ones(()), "empty": torch.ones(0, 3)}
    init, step = fnlab.make_step(
        lambda p, x, key: (x * sum(w.square().sum() for w in p.values()), {}), rule
    )
    opt_state, skipped = init(params, fnlab.random.key(0)), []
    for x in (1, torch.nan, 1, 1):
        params, opt_state, metrics = step(params, opt_state, torch.tensor(x))
        skipped.append(int(metrics["skipped"]))
    assert skipped == [0, 1, 0, 0] and params["scalar"] < 1 and metrics["lr"] > 0


def test_an_unknown_optimizer_is_refused_with_the_names():
    with pytest.raises(ValueError, match="one of adafactor, adamw, lion, muon"):
        TrainOptions(optimizer="chain")


@pytest.mark.parametrize("rule", [optim.adafactor(0.1), optim.soap(0.1)])
def test_on_rows_refuses_a_state_that_has_no_rows(rule):
    params = {"table": torch.ones(3, 2)}
    grads = {"table": optim.Rows(torch.tensor([1]), torch.ones(1, 2))}
    with pytest.raises(ValueError, match="state for each row"):
        optim.on_rows(rule).update(grads, rule.init(params), params)
