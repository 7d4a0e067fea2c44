from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree

KEY = random.key(0)


def classifier(dropout=0.0):
    layers = nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3)
    params, apply = fnlab.functional(nn.Sequential(*layers))

    def loss_fn(params, batch, key):
        loss = F.cross_entropy(apply(params, batch["x"], key=key), batch["y"])
        return loss, {"weight": (batch["y"] >= 0).sum()}

    return params, loss_fn, {"x": torch.randn(12, 4), "y": torch.randint(3, (12,))}


def test_vmapped_members_equal_their_solo_runs_and_no_input_changes():
    params, loss_fn, batch = classifier(dropout=0.3)
    pairs = [fnlab.make_step(loss_fn, optim.adamw(lr)) for lr in (0.01, 0.1)]
    solo = [(params, init(params, random.key(i))) for i, (init, _) in enumerate(pairs)]
    joined, many = tree.stack(solo), fnlab.jit(vmap(pairs[0][1], in_dims=(0, 0, None)))
    first, before = solo[0], tree.map(torch.clone, solo[0])
    for _ in range(3):
        solo = [step(*state, batch)[:2] for (_, step), state in zip(pairs, solo, strict=True)]
        *joined, metrics = many(*joined, batch)
    assert_close(tuple(joined), tree.stack(solo))
    assert_close(metrics["lr"], torch.tensor([0.01, 0.1]))
    assert_close(first, before, atol=0, rtol=0)


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
@pytest.mark.parametrize("num", [2, 4, 12])
def test_accumulated_equals_full_batch_with_uneven_padding(wrap, num):
    params, loss_fn, batch = classifier()
    batch["y"][:7] = -100
    results = []
    for gradient in (fnlab.backprop, fnlab.accumulate(num)):
        init, step = fnlab.make_step(loss_fn, optim.sgd(0.5), gradient=gradient)
        state = (params, init(params, KEY))
        swept = wrap(vmap(step, (0, 0, None)))(*tree.stack([state, state]), batch)
        results.append([wrap(step)(*state, batch), swept])
    assert_close(*results)
    assert results[1][0][2]["weight"] == 5


def test_a_non_finite_step_is_skipped_and_counted():
    params, loss_fn, batch = classifier()
    init, step = fnlab.make_step(loss_fn, optim.adamw(0.1))
    opt_state = init(params, KEY)
    new, state, metrics = step(params, opt_state, batch | {"x": batch["x"] * torch.nan})
    assert_close((new, state["optimizer"]), (params, opt_state["optimizer"]), atol=0, rtol=0)
    assert (metrics["skipped"], state["skipped"], state["step"]) == (1, 1, 1)


def test_fp16_scales_the_loss_and_backs_off_after_an_overflow(monkeypatch):
    def loss_fn(params, gain, key):
        return gain * (params @ torch.ones(2, 2)).sum(), {}

    monkeypatch.setattr("fnlab.step.loss_scale.GROWTH_INTERVAL", 2)
    init, step = fnlab.make_step(loss_fn, optim.sgd(1e8), precision="fp16")
    params = torch.zeros(1, 2)
    opt_state, scales = init(params, KEY), []
    for gain in (1.0, 1e-9, 1e-9):  # Unscaled, 1e-9 is zero in fp16.
        params, opt_state, _ = step(params, opt_state, gain)
        scales.append(opt_state["loss_scale"]["scale"].log2().item())
    assert scales == [15, 15, 16]
    assert_close(params, torch.full((1, 2), -0.4), atol=1e-3, rtol=0)


@pytest.mark.parametrize("grad", [fnlab.grad, torch.func.grad])
def test_a_gradient_through_steps_matches_finite_differences(grad):
    params, loss_fn, batch = classifier()
    params, batch["x"] = tree.map(torch.Tensor.double, (params, batch["x"]))

    def final_loss(lr):
        init, step = fnlab.make_step(loss_fn, optim.adamw(lr))
        state = (params, init(params, KEY))
        for _ in range(3):
            *state, metrics = step(*state, batch)
        return metrics["loss"]

    lr = torch.tensor(0.05, dtype=torch.float64)
    assert_close(grad(final_loss)(lr), (final_loss(lr + 1e-6) - final_loss(lr - 1e-6)) / 2e-6)


def test_mistakes_in_a_loss_or_a_rule_are_named():
    params, loss_fn, batch = classifier()
    init, step = fnlab.make_step(lambda *args: loss_fn(*args)[0], optim.sgd(0.1))
    with pytest.raises(ValueError, match=r"must return \(loss, metrics\)"):
        step(params, init(params, KEY), batch)
    grows = optim.Transform(lambda p: {"n": 0}, lambda g, state, p: (g, {"n": torch.zeros(2)}))
    init, step = fnlab.make_step(loss_fn, grows)
    with pytest.raises(ValueError, match=r"at optimizer/n: expected int64\[\], got float32\[2\]"):
        step(params, init(params, KEY), batch)


def test_a_non_finite_update_is_skipped_too():
    rule = optim.Transform(lambda p: (), lambda g, state, p: (g / g.abs(), ()))
    init, step = fnlab.make_step(lambda p, x, key: (p @ x, {}), rule)
    params, _, metrics = step(torch.ones(2), init(torch.ones(2), KEY), torch.tensor([1.0, 0.0]))
    assert (params.tolist(), metrics["skipped"]) == ([1, 1], 1)


def test_micro_batches_get_the_whole_batchs_dropout_even_if_another_thread_remats():
    layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    (params, apply), x, key = fnlab.functional(layers), torch.randn(6, 4), random.key(0)

    def objective(params, x, key, state):
        loss = fnlab.remat(lambda p, x: apply(p, x, key=key))(params, x).square().mean()
        return loss, ({"loss": loss}, state)

    def threaded(objective, params, *rest):
        leaves = tree.map(lambda p: p.detach().requires_grad_(), params)
        loss, (metrics, state) = objective(leaves, *rest)
        with ThreadPoolExecutor() as pool:
            pool.submit(loss.backward).result()
        return tree.map(lambda p: p.grad, leaves), metrics, state

    whole = fnlab.backprop(objective, params, x, key, ())[0]
    torch.testing.assert_close(
        fnlab.accumulate(3, threaded)(objective, params, x, key, ())[0], whole
    )


@pytest.mark.parametrize("wrap", [lambda rule: rule, optim.on_rows])
def test_the_logged_rate_is_that_of_the_first_rule_given(wrap):
    params = {"lr": torch.ones(()), "w": torch.ones(())}  # The momentum of "lr" is not a rate.
    rules = {"unused": optim.sgd(9.0), "z": optim.sgd(0.5, 0.9), "a": optim.sgd(0.25)}
    rule = optim.partition(rules, lambda name, p: "z" if name == "lr" else "a")
    init, step = fnlab.make_step(lambda p, x, key: (3 * p["lr"] + p["w"], {}), wrap(rule))
    opt_state = init(params, KEY)
    opt_state["optimizer"] = dict(sorted(opt_state["optimizer"].items()))
    assert step(params, opt_state, ())[2]["lr"] == 0.5


def test_a_rule_that_asks_for_the_loss_gets_it_through_every_combinator():
    def update(grads, state, params, *, loss):
        return tree.map(lambda g: -loss * g, grads), state

    rule = optim.partition({"all": (lambda params: (), update)}, lambda name, p: "all")
    rule = optim.chain(optim.clip(9.0), optim.on_rows(rule))
    init, step = fnlab.make_step(lambda p, x, key: (2 * p["w"], {}), rule)
    params = {"w": torch.tensor(3.0)}
    assert step(params, init(params, KEY), ())[0]["w"] == 3 - 6 * 2
