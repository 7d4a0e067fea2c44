import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.core.private import integer_matmuls
from fnlab.methods import ternary
from fnlab.methods.ternary import linear, packing, voting
from fnlab.models import Arb, ArbConfig
from fnlab.optim.orthogonal import orthogonalize_quickly

KEY = random.key(0)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 12), max_size=4))
def test_a_ternary_tensor_of_any_shape_packs_without_loss(shape):
    scales = 2.0 ** torch.randint(-9, 9, (*shape[:1], *[1] * len(shape[1:])))
    weight = torch.randint(-1, 2, shape) * scales
    packed = ternary.pack({"w": weight})
    assert_close(ternary.unpack(packed)["w"], weight)
    assert ternary.count(packed) == weight.numel()


def test_the_documented_layout_for_every_byte():
    packed = {"trits": torch.arange(243).byte()[None], "log_scale": torch.full((5,), 256).short()}
    expected = [[2.0 * (byte // 3**row % 3 - 1) for byte in range(243)] for row in range(5)]
    assert_close(ternary.unpack(packed), torch.tensor(expected))


def trajectory(updater, gradients):
    params = ternary.pack({"w": torch.zeros(gradients[0].shape)})
    state = updater.init(params)
    for gradient in gradients:
        updates, state = updater.update({"w": gradient}, state, params)
        params = optim.apply_updates(params, updates)
        yield packing.trits_of(params["w"]), state["votes"]["w"], params["w"]["log_scale"]


def test_the_sign_rule_matches_a_plain_loop():
    gradients = list(torch.randn(40, 2, 6) + torch.linspace(-1, 1, 6))
    trits, counters = [0] * 12, [0] * 12
    steps = trajectory(ternary.updater(rule="sign", scale_gain=0), gradients)
    for gradient, (ours, votes, log_scale) in zip(gradients, steps, strict=True):
        for i, g in enumerate(gradient.flatten()):
            counters[i] += 1 if g < 0 else -1
            direction = (counters[i] > 3) - (counters[i] < -3)
            if direction:
                moved = abs(trits[i] + direction) <= 1
                trits[i], counters[i] = trits[i] + direction * moved, 0 if moved else 3 * direction
        assert (ours.flatten().tolist(), votes.flatten().tolist()) == (trits, counters)
        assert (log_scale == -1238).all()


def test_votes_smaller_than_one_add_up_on_average():
    steps = list(trajectory(ternary.updater(0.002, rule="rms"), [torch.ones(40, 40)] * 101))
    still = steps[-1][0] == 0
    drift = (steps[-1][1].float() - steps[0][1])[still]
    assert drift.mean().item() == pytest.approx(-100 * 0.002 * 50, abs=0.7)


def test_a_wide_matrix_is_orthogonalized_block_by_block():
    gradient = torch.randn(900, 300)
    result = voting._orthogonalize_in_blocks(gradient).T.unflatten(0, (3, 100))
    left, before, right = torch.linalg.svd(gradient.T.unflatten(0, (3, 100)), full_matrices=False)
    damped = before / (before.square() + 0.15 * before.square().mean(1, keepdim=True)).sqrt()
    values = (left.mT @ result @ right.mT).diagonal(0, 1, 2) / damped
    assert 0.8 < values.min() <= values.max() < 1.2


def test_damping_follows_its_formula():
    left, right = (torch.linalg.qr(torch.randn(n, 8))[0] for n in (8, 20))
    values = torch.logspace(0, -2, 8)
    result = orthogonalize_quickly([left * values @ right.T], damping=0.15)[0]
    expected = values / (values.square() + 0.15 * values.square().mean()).sqrt()
    assert_close((left.T @ result @ right).diagonal(), expected, rtol=0.2, atol=0)


@pytest.mark.parametrize(("kind", "ratio"), [("is_table", 9), ("is_embedding", 3)])
def test_an_embedding_gives_rare_rows_more_of_the_votes(kind, ratio):
    gradient = torch.tensor([[9.0], [1], [0]]).expand(3, 4000)
    updater = ternary.updater(0.1, **{kind: lambda name: True})
    (_, before, _), (trits, after, _) = trajectory(updater, [0 * gradient, gradient])
    often, seldom, never = (after.float() - before).where(trits == 0, torch.nan).nanmean(1)
    assert never == 0 and (often / seldom).item() == pytest.approx(ratio, rel=0.1)


def problem(**options):
    torch.manual_seed(0)
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.Linear(17, 3)))
    batch = torch.randn(32, 6), torch.randint(3, (32,))
    init, step = ternary.make_step(
        lambda w, batch, key: (F.cross_entropy(apply(w, batch[0]), batch[1]), {}),
        ternary.updater(**options),
    )
    return params, init, step, batch


def run(step, state, batch, steps=20):
    for _ in range(steps):
        *state, metrics = step(*state, batch)
    return ternary.unpack(state[0]), metrics


def test_the_state_is_integers_and_a_float_leaf_is_refused_by_name():
    params, init, step, batch = problem()
    packed = ternary.pack(params)
    new, opt_state, metrics = step(packed, init(packed, KEY), batch)
    assert not any(x.is_floating_point() and x.ndim for x in tree.leaves((new, opt_state)))
    moved = sum((packing.trits_of(new[n]) != packing.trits_of(packed[n])).sum() for n in new)
    assert metrics["flip_rate"] == moved / tree.size(params) > 0
    audit = ternary.audit(new, opt_state)
    assert audit.ternary_weights == tree.size(params)
    assert audit.state_bytes == sum(x.nbytes for x in tree.leaves((new, opt_state)))
    with pytest.raises(ValueError, match=r"refuses 2\.bias, a torch\.float32 leaf"):
        init(packed | {"2.bias": params["2.bias"]}, KEY)


@pytest.mark.parametrize("transform", [lambda step: step, fnlab.jit], ids=["eager", "jit"])
def test_float_leaves_follow_their_optimizer_and_are_audited(transform):
    params, init, step, batch = problem(float_optimizer=optim.adamw(0.01, weight_decay=0.1))
    mixed = ternary.pack(params, keep_float=lambda name: name.endswith("bias"))
    opt_state = init(mixed, KEY)
    biases = {name: nn.Parameter(mixed[name].clone()) for name in ("0.bias", "2.bias")}
    oracle = torch.optim.AdamW(biases.values(), 0.01, weight_decay=0.1)
    step = transform(step)
    for _ in range(3):
        w = ternary.unpack(mixed) | biases
        hidden = F.linear(batch[0], w["0.weight"], w["0.bias"]).tanh()
        oracle.zero_grad()
        F.cross_entropy(F.linear(hidden, w["2.weight"], w["2.bias"]), batch[1]).backward()
        oracle.step()
        mixed, opt_state, metrics = step(mixed, opt_state, batch)
    assert_close({name: mixed[name] for name in biases}, biases)
    assert metrics["flip_rate"] > 0
    assert metrics["lr"] == 0.22
    audit = ternary.audit(mixed, opt_state)
    assert (audit.ternary_weights, audit.float_weights) == (6 * 17 + 17 * 3, 20)
    assert "153 ternary weights and 20 float ones" in str(audit)
    assert audit.state_bytes == sum(x.nbytes for x in tree.leaves((mixed, opt_state)))
    for unmixed, message in (ternary.pack(params), "no leaves"), (params, "no parameter is packed"):
        with pytest.raises(ValueError, match=message):
            init(unmixed, KEY)


def test_a_run_with_float_leaves_resumes_exactly(tmp_path):
    params, init, step, batch = problem(float_optimizer=optim.adamw(0.01))
    mixed = ternary.pack(params, keep_float=lambda name: name.startswith("2."))

    def fit(steps, **options):
        return fnlab.fit(init, step, mixed, lambda i: batch, num_steps=steps, **options).params

    fit(2, output_dir=tmp_path)
    assert_close(fit(4, output_dir=tmp_path, resume=True), fit(4), atol=0, rtol=0)


def test_vmapped_members_equal_their_solo_runs():
    members = [problem(lr=lr, loss_steering=power) for lr, power in ((0.1, 0), (0.3, 2))]
    states = [(packed := ternary.pack(p), init(packed, KEY)) for p, init, _, _ in members]
    solo = [run(m[2], state, m[3], 5) for m, state in zip(members, states, strict=True)]
    many, state = fnlab.jit(torch.func.vmap(members[0][2], (0, 0, None))), tree.stack(states)
    for _ in range(5):
        *state, metrics = many(*state, members[0][3])
    assert_close([ternary.unpack(p) for p in tree.unstack(state[0])], [w for w, _ in solo])
    assert metrics["lr"][0] == 0.1
    assert metrics["lr"][1] < 0.3


@pytest.mark.compiled
def test_the_compiled_path_for_large_layers_equals_the_eager_one(monkeypatch):
    for module in (voting, linear):
        monkeypatch.setattr(module, "LARGE", 100)
    params, init, step, batch = problem()
    state = (packed := ternary.pack(params), init(packed, KEY))
    expected = run(step, state, batch, 4)
    assert_close(run(fnlab.jit(step, donate=(0, 1)), state, batch, 4), expected)


def linear_and_gradients(backend, x, packed):
    def loss(inputs):
        return F.linear(inputs[0], packing.attach_packed(inputs[1], packed), inputs[2]).sin().sum()

    inputs = x, ternary.unpack(packed), torch.ones(len(packed["log_scale"]))
    return fnlab.value_and_grad(ternary.with_packed_matmuls(loss, backend))(inputs)


@pytest.mark.parametrize("shape", [(3, 13, 70), (70,)])
def test_int8_is_close_to_floats_and_the_same_on_any_processor(monkeypatch, shape):
    packed = ternary.pack(torch.randn(33, 70) * torch.rand(33, 1) / 8)
    x = torch.randn(shape) * (torch.rand(*shape[:-1], 1) > 0.1)
    results = []
    for has_int8 in (False, True):
        monkeypatch.setattr(integer_matmuls, "cpu_has_int8", lambda native=has_int8: native)
        results.append(linear_and_gradients("int8", x, packed))
    assert_close(*results, atol=0, rtol=0)
    exact = linear_and_gradients("torch", x, packed)
    for ours, theirs in zip(tree.leaves(results[0]), tree.leaves(exact), strict=True):
        assert 0 < (ours - theirs).norm() < 0.02 * theirs.norm()
    with pytest.raises(ValueError, match="under vmap"):
        torch.func.vmap(lambda x: linear_and_gradients("int8", x, packed))(x[None])


def test_a_recomputed_block_still_multiplies_by_the_trits():
    def result(remat):
        torch.manual_seed(0)
        model = Arb(ArbConfig(width=16, layers=1, remat=remat))
        params, apply = fnlab.functional(model)
        packed = ternary.pack(tree.map(torch.randn_like, params))
        init, step = ternary.make_step(
            lambda w, rows, key: apply(w, rows, method="loss"), ternary.updater(), backend="int8"
        )
        return step(packed, init(packed, KEY), torch.randint(255, (2, 9)))[2]

    assert_close(result(True), result(False), atol=0, rtol=1e-6)


@pytest.mark.compiled
def test_int8_compiled_equals_eager(monkeypatch):
    monkeypatch.setattr(integer_matmuls, "cpu_has_int8", lambda: True)
    args = "int8", torch.randn(13, 70), ternary.pack(torch.randn(33, 70) / 8)
    expected = linear_and_gradients(*args)
    assert_close(fnlab.jit(linear_and_gradients)(*args), expected, atol=5e-3, rtol=1e-3)


def test_the_triton_kernel_matches_torch_in_the_interpreter():
    pytest.importorskip("triton")
    script = """
import torch, fnlab
from fnlab.methods import ternary
for rows, columns in [(7, 5), (70, 33)]:
    packed, x = ternary.pack(torch.randn(rows, columns)), torch.randn(3, 13, columns)
    def loss(inputs):
        weight = ternary.packing.attach_packed(inputs[1], packed)
        return torch.nn.functional.linear(inputs[0], weight, inputs[2]).sin().sum()
    inputs = (x, ternary.unpack(packed), torch.randn(rows))
    both = [ternary.with_packed_matmuls(loss, name) for name in ("triton", "torch")]
    both = [fnlab.value_and_grad(fn) for fn in both]
    blind = (x, torch.zeros(rows, columns), inputs[2])  # The kernel must read the trits alone.
    for fn in (both[0], fnlab.jit(both[0])):
        torch.testing.assert_close(fn(blind), both[1](inputs), atol=1e-3, rtol=1e-4)
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def test_the_updater_chains_and_its_scales_reach_a_distant_target():
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)))
    x, params = torch.randn(64, 8), ternary.pack(params)

    def loss_fn(weights, x, key):
        return (apply(weights, x) - 3 * x[:, :2] - 10).square().mean(), {}

    updater = ternary.updater(optim.warmup_constant_decay(0.22, 3, 300, 255, 0.022))
    pair = ternary.make_step(loss_fn, optim.chain(optim.clip_by_global_norm(1.0), updater))
    result = fnlab.fit(*pair, params, lambda i: x, num_steps=300)
    assert loss_fn(ternary.unpack(result.params), x, None)[0] < 2
    metrics = pair[1](result.params, result.opt_state, x * torch.nan)[2]
    assert (metrics["skipped"], metrics["flip_rate"]) == (1, 0)
    init, step = fnlab.make_step(lambda p, x, key: (x.sum(), {}), updater)
    with pytest.raises(ValueError, match=r"ternary\.make_step"):
        step(params, init(params, random.key(0)), x)


def test_loss_steering_scales_the_rate_by_the_previous_loss_over_the_first():
    updater = optim.chain(optim.clip(1.0), ternary.updater(0.2, loss_steering=2))
    init, step = ternary.make_step(lambda w, loss, key: (0 * w["w"].sum() + loss, {}), updater)
    params = ternary.pack({"w": torch.ones(2, 2)})
    opt_state, rates = init(params, KEY), []
    for loss in (4.0, 2.0, 1.0):
        params, opt_state, metrics = step(params, opt_state, loss)
        rates.append(metrics["lr"].item())
    assert rates == pytest.approx([0.2, 0.2, 0.05])
