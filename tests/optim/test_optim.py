import jax
import numpy as np
import optax
import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim, tree


def problem(steps=12):
    params = {"w": torch.randn(6, 4), "b": torch.randn(3, 5)}
    return params, [tree.map(lambda p: 3 * torch.randn_like(p), params) for _ in range(steps)]


def descend(optimizer, params, gradients):
    state = optimizer.init(params)
    for grads in gradients:
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance"),
    [
        (optim.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1), 1e-5),
        (optim.sgd(0.1, 0.9, True), lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True), 1e-5),
        (optim.adamw(0.1), lambda p: torch.optim.AdamW(p, 0.1), 1e-5),
        (optim.adamw(0.1, 0.0, 0.0), lambda p: torch.optim.AdamW(p, 0.1, (0.0, 0.0)), 1e-4),
        (optim.muon(0.02, weight_decay=0.1), lambda p: torch.optim.Muon(p, 0.02), 4e-3),
    ],
)
def test_trajectories_match_torch(ours, theirs, tolerance):
    params, gradients = problem()
    reference = tree.map(lambda p: p.clone().requires_grad_(), params)
    optimizer = theirs(reference.values())
    for grads in gradients:
        for name, p in reference.items():
            p.grad = grads[name].clone()
        optimizer.step()
    assert_close(descend(ours, params, gradients)[0], reference, atol=tolerance, rtol=0)


def test_a_clipped_masked_scheduled_partition_matches_optax():
    cosine = optax.warmup_cosine_decay_schedule(0.1 / 4, 0.1, 3, 11, 0.01)
    theirs = optax.chain(
        optax.clip_by_global_norm(15.0),
        optax.clip(2.0),
        optax.multi_transform(
            {
                "adam": optax.adamw(
                    lambda t: cosine(t - (t >= 4)),
                    weight_decay=0.3,
                    mask={"w": True, "v": False, "b": False},
                ),
                "sgd": optax.sgd(0.1, 0.5),
            },
            {"w": "adam", "v": "adam", "b": "sgd"},
        ),
    )
    adam = optim.adamw(
        optim.warmup_cosine(0.1, 4, 12, 0.01), weight_decay=0.3, mask=lambda name, p: name == "w"
    )
    ours = optim.chain(
        optim.clip_by_global_norm(15.0),
        optim.clip(2.0),
        optim.partition(
            {"adam": adam, "sgd": optim.sgd(0.1, 0.5)}, lambda n, p: "sgd" if n == "b" else "adam"
        ),
    )
    params, gradients = problem(14)
    params, *gradients = (x | {"v": x["w"][0]} for x in (params, *gradients))
    reference = tree.map(np.asarray, params)
    state, update = theirs.init(reference), jax.jit(theirs.update)
    for grads in gradients:
        updates, state = update(tree.map(np.asarray, grads), state, reference)
        reference = optax.apply_updates(reference, updates)
    expected = tree.map(lambda x: torch.tensor(np.asarray(x)), reference)
    assert_close(descend(ours, params, gradients)[0], expected, atol=2e-5, rtol=0)


def test_ema_matches_torch():
    params, gradients = problem()
    average = tree.map(torch.clone, params)
    for t in range(1, len(gradients) + 1):
        current = descend(optim.sgd(0.1), params, gradients[:t])[0]
        torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)(*map(tree.leaves, (average, current)), t)
    optimizer = optim.chain(optim.sgd(0.1), optim.track_ema(0.9, warmup=False))
    assert_close(optim.ema_params(descend(optimizer, params, gradients)[1]), average)


# Each takes a number that is valid at 0.2 and at 0.6.
RULES = [
    optim.sgd,
    optim.clip,
    optim.clip_by_global_norm,
    optim.add_momentum,
    optim.add_decayed_weights,
    optim.track_ema,
    lambda x: optim.adamw(x, x, x, x, x),
    lambda x: optim.muon(x, x, x),
    lambda x: optim.sinkhorn(x, x, x),
    lambda x: optim.lion(x, x, x, x),
    lambda x: optim.adafactor(x, x, x, x, x),
    lambda x: optim.schedule_free_adamw(x, x, x, x, x),
    lambda x: optim.soap(x, x, x, x, x, refresh_every=int(4 * x) or 1, max_dim=4),
    lambda x: optim.sgd(optim.warmup_cosine(1.0, int(5 * x), 4, x)),
    lambda x: optim.sgd(optim.warmup_constant_decay(x, 1, 4, int(5 * x))),
    lambda x: optim.partition({"w": optim.sgd(x), "b": optim.freeze()}, lambda name, p: name),
]


@pytest.mark.parametrize("rule", RULES)
def test_contract_is_pure_and_can_be_saved_and_vmapped(rule, tmp_path):
    params, gradients = problem(3)
    solo = [descend(rule(x), params, gradients) for x in (0.2, 0.6)]
    state = tree.stack([rule(x).init(params) for x in (0.2, 0.6)])
    both, update = tree.stack([params, params]), fnlab.jit(torch.func.vmap(rule(0.4).update))
    for grads in gradients:
        inputs = (tree.stack([grads, grads]), state, both)
        before = tree.map(torch.clone, inputs)
        updates, state = update(*inputs)
        assert_close(inputs, before, atol=0, rtol=0)
        fnlab.save(tmp_path / "state", state)
        both, state = optim.apply_updates(both, updates), fnlab.load(tmp_path / "state")
    assert_close((both, state), tree.stack(solo), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_contract_refuses_a_negative_number(rule):
    with pytest.raises(ValueError, match="must be"):
        rule(-1.0)


@pytest.mark.parametrize("rule", RULES)
def test_contract_a_zero_gradient_stays_finite(rule):
    params, _ = problem()
    result = descend(rule(0.2), params, [tree.zeros_like(params)])
    assert all(x.isfinite().all() for x in tree.leaves(result))


def test_a_stack_is_orthogonalized_as_its_members_are():
    stack = torch.randn(3, 12, 5) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    each = torch.stack([optim.orthogonalize(x) for x in stack])
    assert_close(optim.orthogonalize(stack), each, atol=1e-4, rtol=0)


def test_a_parameter_named_ema_is_not_taken_for_the_average():
    params = {"ema": torch.ones(2)}
    state = optim.chain(optim.adamw(0.1), optim.track_ema()).init(params)
    assert_close(optim.ema_params(state), params)
