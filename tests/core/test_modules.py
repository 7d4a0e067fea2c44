"""A module means under fnlab what it means in PyTorch, or is refused by name."""

import copy
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fnlab
from fnlab import optim, random, tree
from fnlab.core.binding import in_user_code
from fnlab.core.errors import ImpureError

KEY = random.key(0)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh())


class Net(nn.Module):
    """An MLP with a buffer, whose forward pass is `fn(self, x)`."""

    def __init__(self, fn):
        super().__init__()
        self.fn, self.first, self.body = fn, nn.Linear(4, 4), mlp()
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        return self.fn(self, self.first(x))


class HandWrittenCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, x, *weights):
        ctx.fn, ctx.x, ctx.weights = fn, x, weights
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            y = ctx.fn(x := ctx.x.detach().requires_grad_())
        return None, *torch.autograd.grad(y, (x, *ctx.weights), grad, allow_unused=True)


class RecomputesWithBackward(torch.autograd.Function):
    """As in reversible networks, the weights' gradients go straight to `.grad`."""

    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn, ctx.x = fn, x
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.fn(x := ctx.x.detach().requires_grad_()).backward(grad)
        return None, x.grad


def checkpoint_with_a_side_result(self, x):
    def block(y):
        self.penalty = (hidden := self.body[0](y)).square().mean()
        return {"y": self.body[1:](hidden) * x}

    return checkpoint(block, x, use_reentrant=False)["y"] + self.penalty


def assigns_data(self, x):
    before = self.average.data
    self.average.data = 0.5 * self.average + x.mean((0, 1)).detach()
    return self.body(x) + self.average - 0.5 * before


def writes_through_data(self, x):
    self.average.data.mul_(0.9).add_(x.data.mean((0, 1)))
    return self.body(x + self.average)


def binarizes_through_data(self, x):
    """The straight-through estimator of binarized networks."""
    with torch.no_grad():
        x.data = x.data.sign()
    return self.body(x)


def with_detached_aliases():
    module = Net(lambda self, x: self.body(x @ self.whole) + self.column)
    module.whole, module.column = module.first.weight.detach(), module.first.weight.data[:, 1]
    return module


def with_interleaved_parameters():
    module, fused = Net(lambda self, x: self.body(x)), torch.randn(4, 10)
    module.first.weight.data, module.body[2].weight.data = fused.split([4, 6], 1)
    return module


def branches(self, x):
    # The branch that is not taken has no finite gradient.
    def root(y):
        return (self.body(y) - 9).sqrt()

    negative = x.square().sum() < 0
    # Outside fnlab, a tensor as the predicate would spend seconds in torch.compile.
    return torch.cond(negative if in_user_code() else bool(negative), root, self.body, (x,))


def curvature(self, x):
    hessian = torch.func.hessian(lambda y: self.body(y).square().sum())
    return vmap(hessian)(x.flatten(0, 1))


def freezes_for_one_pass(self, x):
    """As a GAN's discriminator is frozen for the generator's loss."""
    self.body.requires_grad_(False)
    y = self.body(x)
    self.body.requires_grad_(True)
    return y + self.body(x.detach())


def input_gradient(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.body(x).sum(), x, create_graph=True)[0]


def hooked():
    module = Net(lambda self, x: self.body(self.body(x)))
    module.body[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return module


class Overriding(nn.Module):
    """As detection backbones do, it keeps a part frozen, and it has a setting for each mode."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(5), nn.Linear(4, 4)
        self.gain = 1.0

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        self.stem.weight.requires_grad = False
        self.gain = 2.0 if mode else 0.5
        return self

    def forward(self, x):
        return self.gain * self.head(self.norm(self.stem(x)))


class First(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


MODULES = {
    "checkpoint": lambda: Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False)),
    "reentrant": lambda: Net(lambda m, x: checkpoint(m.body, x, use_reentrant=True)),
    "sequential": lambda: Net(lambda m, x: checkpoint_sequential(m.body, 2, x, False)),
    "nested": lambda: Net(
        lambda m, x: checkpoint(
            lambda y: m.first(checkpoint(m.body, y, use_reentrant=False)), x, use_reentrant=False
        )
    ),
    "side_result": lambda: Net(checkpoint_with_a_side_result),
    "assigns_data": lambda: Net(assigns_data),
    "writes_through_data": lambda: Net(writes_through_data),
    "binarizes_through_data": lambda: Net(binarizes_through_data),
    "detached_aliases": with_detached_aliases,
    "interleaved_parameters": with_interleaved_parameters,
    "hook": hooked,
    "freezes_for_one_pass": lambda: Net(freezes_for_one_pass),
    "input_gradient": lambda: Net(input_gradient),
    "override": Overriding,
    "override_in_eval": lambda: Overriding().eval(),
    "cond": lambda: Net(branches),
    "hessian": lambda: Net(curvature),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "lstm": lambda: First(nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3)),
    "gru": lambda: First(nn.GRU(4, 3, bias=False, bidirectional=True)),
    "rnn": lambda: First(nn.RNN(4, 3, 2, nonlinearity="relu")),
}


def stateful_step(apply):
    def loss_fn(params, x, key, state):
        y, state = apply(params, x, key=key, state=state)
        return (y - 1).square().mean(), {}, state

    return fnlab.make_step(loss_fn, optim.sgd(0.3), model_state=apply.state)


def two_copies(make):
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(make())
    return modules


def assert_trains_as_a_plain_loop(make, way):
    (module, plain), x = two_copies(make), torch.randn(3, 5, 4)
    params, apply = fnlab.functional(module)
    init, step = stateful_step(apply)
    state = params, init(params, KEY)
    if way == "vmap":
        state, step = tree.stack([state] * 2), vmap(step, (0, 0, None))
    step = step if way == "eager" else fnlab.jit(step)
    sgd = torch.optim.SGD(plain.train().parameters(), 0.3)
    for _ in range(3):
        *state, _ = step(*state, x)
        sgd.zero_grad()
        (plain(x) - 1).square().mean().backward()
        sgd.step()
    params, opt_state = tree.unstack(state)[1] if way == "vmap" else state
    trained = apply.write_back(params, opt_state["model"])
    assert_close(trained.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    assert_close(apply(params, x, train=False), plain.eval()(x), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # In frozen BatchNorm.
@pytest.mark.parametrize("way", ["eager", "jit", "vmap"])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_in_a_plain_loop(name, way):
    assert_trains_as_a_plain_loop(MODULES[name], way)


def calls_backward(self, x):
    if self.training:
        self.body(x.detach()).square().mean().backward()
    return x


@pytest.mark.parametrize("way", ["eager", "jit"])
@pytest.mark.parametrize(
    "forward", [calls_backward, lambda self, x: RecomputesWithBackward.apply(self.body, x)]
)
def test_gradients_from_a_call_of_backward_inside_the_module_count(forward, way):
    assert_trains_as_a_plain_loop(lambda: Net(forward), way)


@pytest.mark.parametrize("way", ["eager", "jit"])
def test_a_hand_written_checkpoint_finds_the_weights_but_cannot_repeat_dropout(way):
    def forward(self, x):
        return HandWrittenCheckpoint.apply(self.body, x, *self.body.parameters())

    assert_trains_as_a_plain_loop(lambda: Net(forward), way)
    module = Net(forward)
    module.body.append(nn.Dropout(0.5))
    params, apply = fnlab.functional(module)
    with pytest.raises(ImpureError, match="dropout again"):
        fnlab.grad(lambda p: apply(p, torch.ones(4), key=KEY).sum())(params)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda p: vmap(f)(tree.stack([p] * 2))])
def test_a_checkpoint_frees_activations_and_repeats_dropout(wrap):
    calls, x, results = [], torch.randn(3, 4), []

    def block(self, y):
        calls.append(weakref.ref(hidden := F.dropout(self.body(y), 0.5)))
        return hidden.sin()

    for forward in (block, lambda m, y: checkpoint(block, m, y, use_reentrant=False)):
        torch.manual_seed(0)
        params, apply = fnlab.functional(Net(forward))

        def loss(params, apply=apply):
            return apply(params, x, key=KEY).sum(), calls[-1]() is not None

        calls.clear()
        gradient = fnlab.grad(loss, has_aux=True)
        grads, kept = wrap(lambda p, f=gradient: tree.map(torch.as_tensor, f(p)))(params)
        results.append((grads, bool(kept.all()), len(calls)))
    assert_close(results[0][0], results[1][0])
    assert [x[1:] for x in results] == [(True, 1), (False, 2)]


def test_a_checkpoint_is_right_under_torchs_own_grad_and_to_second_order():
    plain, ours = two_copies(lambda: Net(lambda m, x: m.body(x)))
    ours.fn, results = lambda m, x: checkpoint(m.body, x, use_reentrant=False), []
    for module in (plain, ours):
        params, apply = fnlab.functional(module)
        params = tree.map(lambda p: -2 * p, params)

        def loss(params, apply=apply):
            return apply(params, torch.ones(4)).square().sum()

        second = fnlab.grad(lambda p, f=loss: optim.global_norm(fnlab.grad(f)(p)))
        results.append([torch.func.grad(loss)(params), second(params)])
    assert_close(*results)


class Merging(nn.Linear):
    """As in loralib, `eval()` adds an adapter to the weight."""

    def __init__(self):
        super().__init__(4, 4)
        self.adapter, self.merged = nn.Parameter(torch.randn(4, 4)), False
        self.weight.requires_grad = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter if mode else self.adapter
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
def test_what_eval_does_to_a_module_lasts_for_one_call(wrap):
    module, x = Merging(), torch.randn(4)
    before = copy.deepcopy(module)
    params, apply = fnlab.functional(module)
    for _ in range(2):
        assert_close(wrap(partial(apply, train=False))(params, x), before(x))
    assert_close(module.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert (module.training, module.merged) == (True, False)


def masks_its_weight(self, x):
    self.body[0].weight.data *= 0.5
    return self.body(x)


def replaces_its_weight(self, x):
    self.body[0].weight.data = self.body[0].weight.data.sign()
    return self.body(x)


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (masks_its_weight, r"parameter body\.0\.weight"),
        (replaces_its_weight, r"parameter body\.0\.weight"),
        (assigns_data, "buffer average"),
        (writes_through_data, "buffer average"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(forward, message, wrap):
    params, apply = fnlab.functional(Net(forward))
    with pytest.raises(ImpureError, match=message):
        wrap(fnlab.grad(lambda p: apply(p, torch.ones(1, 1, 4)).sum()))(params)


@pytest.mark.parametrize(
    "tie",
    [
        lambda m: setattr(m[2].weight, "data", m[0].weight.data.T),
        lambda m: setattr(m[2], "weight", nn.Parameter(m[0].weight.T, requires_grad=False)),
        lambda m: m.register_buffer("row", m[0].weight.data[1]),
    ],
)
def test_weights_that_are_tied_only_by_their_memory_are_refused(tie):
    tie(module := mlp())
    with pytest.raises(ValueError, match=r"0\.weight and \S+ are different tensors that share"):
        fnlab.functional(module)


def one_step(loss, params, way):
    init, step = fnlab.make_step(lambda p, x, key: (loss(p, x), {}), optim.sgd(1.0))
    args = params, init(params, KEY), torch.ones(4)
    if way == "vmap":
        return tree.unstack(vmap(step)(*tree.stack([args] * 2))[0])[0]
    return (fnlab.jit(step) if way == "jit" else step)(*args)[0]


@pytest.mark.parametrize("way", ["eager", "jit", "vmap"])
def test_a_loss_that_reads_the_modules_own_parameters_is_refused(way):
    params, apply = fnlab.functional(module := mlp())
    for loss in (
        lambda p, x: apply(p, x).sum() + sum(w.square().sum() for w in module.parameters()),
        lambda p, x: module[0](x).sum() + apply(p, x).sum(),
        lambda p, x: module(x).sum(),
    ):
        with pytest.raises(ImpureError, match=r"own 0\.weight"):
            one_step(loss, params, way)


@pytest.mark.parametrize("way", ["eager", "jit", "vmap"])
def test_a_loss_may_use_a_teacher_and_the_initial_weights_as_constants(way):
    (params, apply), (_, teacher) = fnlab.functional(module := mlp()), fnlab.functional(mlp())

    def loss(p, x):
        with torch.no_grad():
            initial = module(x)
        y = apply(p, x.to(module[0].weight)) - teacher.module(x) + initial
        return y.square().sum() + (p["0.bias"] * module[0].bias.detach()).sum()

    expected = tree.map(torch.sub, params, fnlab.grad(loss)(params, torch.ones(4)))
    assert_close(one_step(loss, params, way), expected)


def normalized():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


@pytest.mark.parametrize("jit", ["trace", pytest.param("on", marks=pytest.mark.compiled)])
def test_batch_norm_never_runs_on_the_statistics_of_other_parameters(jit):
    (module, other), x = two_copies(normalized), torch.randn(8, 4) + 3
    params, apply = fnlab.functional(other)
    init, step = stateful_step(apply)
    trained, opt_state, _ = step(params, init(params, KEY), x)

    _, apply = fnlab.functional(module)  # As in a new process, this one has seen no training.
    infer = partial(apply, train=False)
    fast = fnlab.jit(infer)
    assert_close(fast(params, x), copy.deepcopy(module).eval()(x))
    for use in (apply.write_back, lambda p: infer(p, x), lambda p: fast(p, x)):
        with pytest.raises(ValueError, match="running statistics"):
            use(trained)
    apply.write_back(trained, opt_state["model"])
    assert_close(fast(trained, x), module.eval()(x))


def test_statistics_that_are_frozen_in_training_suit_any_parameters():
    params, apply = fnlab.functional(normalized().eval())
    x = torch.randn(8, 4)
    init, step = fnlab.make_step(lambda p, x, key: (apply(p, x).square().mean(), {}), optim.sgd(1))
    state, fast = (params, init(params, KEY)), fnlab.jit(step)
    trained = fast(*fast(*state, x)[:2], x)[0]
    assert_close(apply(trained, x), apply.write_back(trained)(x))


def test_threads_may_share_a_module_and_its_parts():
    module, x = nn.Sequential(mlp(), nn.Dropout(0.5), mlp()), torch.randn(64, 4)
    own, wrong = dict(module.named_parameters()), []

    def work(part, factor):
        params, apply = fnlab.functional(part)
        gradient = fnlab.grad(lambda p: apply(p, x, key=KEY).square().sum())
        params = tree.map(lambda p: factor * p, params)
        first, *rest = (
            gradient(params)["0.weight" if part is module[0] else "0.0.weight"] for _ in range(60)
        )
        wrong.extend(not torch.equal(first, later) for later in rest)

    cases = [(module, 2), (module, 3), (module[0], -1)]
    threads = [threading.Thread(target=work, args=case) for case in cases]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 177
    assert all(p is own[name] for name, p in module.named_parameters())


def test_a_hook_for_all_modules_runs_once_for_each():
    params, apply = fnlab.functional(module := mlp())
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y):
        assert_close(apply(params, torch.ones(4)), module(torch.ones(4)))
