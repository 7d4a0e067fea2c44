"""Repeated blocks and the optimizer are compiled once, and the step's results stay the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.compile import compiler, cuts
from fnlab.compile.replay import Replay
from tests.compile import random_programs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(8, 2, 12, 0.1, batch_first=True)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        y = self.norm(self.attention(x))
        y += x
        return y.relu_()


def problem(layers, optimizer=None, smoothing=0.0, **options):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(7, 8), *(Block() for _ in range(layers)), nn.Linear(8, 7))
    params, apply = fnlab.functional(module)

    def loss_fn(params, tokens, key, state):
        logits, state = apply(params, tokens, key=key, state=state)
        return F.cross_entropy(logits.mT, tokens, label_smoothing=smoothing), {}, state

    adamw = optim.adamw(1e-2, eps=1e-2, mask=lambda name, p: p.ndim > 1)
    optimizer = optimizer or optim.chain(optim.clip_by_global_norm(1.0), adamw)
    init, step = fnlab.make_step(loss_fn, optimizer, model_state=apply.state, **options)
    return step, (params, init(params, random.key(0)))


def trained(step, state):
    state = tree.map(torch.clone, state)
    for i in range(3):
        *state, metrics = step(*state, random.randint(random.key(i), 0, 7, (4, 5)))
    return state, metrics


@pytest.fixture
def kernels(monkeypatch):
    """Cuts steps as for the compiler, but replays the stages. Collects their sizes by key."""
    sizes = {}

    def replay_stages(stages):
        sizes.update({compiler.key_of(stage): len(stage.nodes) for stage in stages})
        return [Replay(stage) for stage in stages]

    monkeypatch.setenv("FNLAB_JIT", "on")
    monkeypatch.setattr(compiler, "compile_stages", replay_stages)
    return sizes


def muon_with_an_average():
    rules = {"matrix": optim.muon(0.01, quick=True), "other": optim.sgd(0.1, momentum=0.9)}
    groups = optim.partition(rules, lambda name, p: "matrix" if p.ndim == 2 else "other")
    return optim.chain(optim.clip_by_global_norm(1.0), groups, optim.track_ema())


def swapping():
    """Its state moves from one parameter's slot to another's, so the order of writes matters."""

    def update(grads, state, params):
        leaves, structure = tree.flatten(params)
        moved = [next(y for y in leaves[::-1] if y.shape == x.shape) * 0.5 for x in leaves]
        updates = tree.map(lambda g, old: -0.1 * (g + 0.1 * old), grads, state)
        return updates, tree.unflatten(structure, moved)

    return optim.Transform(tree.zeros_like, update)


def trust_ratio():
    """It takes a sum for each parameter, and reads a parameter through a view."""

    def update(grads, state, params):
        def scaled(g, p):
            return -0.01 * g * p.square().sum().sqrt() / (g.square().sum().sqrt() + 0.1)

        firsts = tree.map(lambda p: p.flatten()[0] * 2, params)
        return tree.map(scaled, grads, params), firsts

    return optim.Transform(lambda params: tree.map(lambda p: p.new_zeros(()), params), update)


@pytest.mark.parametrize("donate", [(), (0, 1)])
@pytest.mark.parametrize("rule", [lambda: None, muon_with_an_average, swapping, trust_ratio])
def test_a_step_in_pieces_equals_the_eager_step(rule, donate, kernels):
    step, state = problem(3, rule())
    assert_close(trained(fnlab.jit(step, donate=donate), state), trained(step, state))
    assert len(kernels) > 3


def test_the_body_of_a_scan_is_cut_too(kernels):
    step, state = problem(3, gradient=fnlab.accumulate(2))
    assert_close(trained(fnlab.jit(step, donate=(0, 1)), state), trained(step, state))


@pytest.mark.parametrize("donate", [False, True])
def test_random_programs_in_pieces_equal_eager(donate, kernels, monkeypatch):
    monkeypatch.setattr(cuts, "MIN_PARAMETERS", 1)
    for seed in range(25):
        random_programs.check([seed], donate, length=8)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_the_time_steps_of_a_gru_share_their_kernels(real, request):
    kernels = {} if real else request.getfixturevalue("kernels")
    params, apply = fnlab.functional(nn.GRU(3, 4, batch_first=True))
    gradient = fnlab.grad(lambda params, x: apply(params, x)[0].square().sum())
    x = torch.randn(2, 16, 3)
    fast = fnlab.jit(gradient)
    assert_close(fast(params, x), gradient(params, x), atol=1e-4, rtol=1e-4)
    assert real or len(kernels) < 10 < len(fast.variant((params, x), {}).program.block)


def compiled_nodes(kernels, *args, **options):
    known = set(kernels)
    step, state = problem(*args, **options)
    fnlab.jit(step, donate=(0, 1)).variant((*state, torch.zeros(4, 5, dtype=torch.int64)), {})
    return sum(size for key, size in kernels.items() if key not in known)


def test_depth_adds_little_to_compile_and_an_edit_only_what_changed(kernels):
    shallow = compiled_nodes(kernels, 3)
    kernels.clear()
    deep = compiled_nodes(kernels, 9)
    assert deep < 1.3 * shallow
    assert 0 < compiled_nodes(kernels, 9, smoothing=0.1) < deep / 2
    assert 0 < compiled_nodes(kernels, 9, optim.sgd(0.1, momentum=0.9)) < deep / 2


@pytest.mark.compiled
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_compiled_step_in_pieces_equals_the_eager_step(precision):
    step, state = problem(3, precision=precision)
    tolerance = {"fp32": 1e-5, "bf16": 0.02}[precision]
    got = trained(fnlab.jit(step, donate=(0, 1)), state)
    assert_close(got, trained(step, state), atol=tolerance, rtol=10 * tolerance)


@pytest.mark.compiled
def test_one_optimizer_kernel_is_right_for_every_length():
    params = [torch.randn(n) for n in (1, 2, 7, 16, 33, 4097, 70_001, 2**21 + 3)]
    rule = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))
    init, step = fnlab.make_step(
        lambda p, x, key: (sum(w.flip(0).sin().sum() for w in p) * x, {}), rule
    )
    fast, state = fnlab.jit(step, donate=(0, 1)), (params, init(params, random.key(0)))
    for x in torch.tensor([1.0, torch.inf, -2.0]):
        expected = step(*state, x)
        *state, metrics = fast(*state, x)
        assert_close((*state, metrics), expected, equal_nan=True, atol=1e-5, rtol=1e-4)
    stages = fast.variant((*state, x), {}).program.block
    assert len({stage.kernel.key for stage in stages if stage.shape}) == 3


@pytest.mark.compiled
def test_equal_code_on_other_shapes_or_strides_gets_a_kernel_of_its_own():
    def fn(x, y):
        return x + y.T, (x * y.T).sum()

    fast = fnlab.jit(fn)
    for x in (torch.randn(6, 5), torch.randn(6, 3), torch.randn(3, 6).T):
        y = torch.randn(x.shape[::-1])
        assert_close(fast(x, y), fn(x, y))
