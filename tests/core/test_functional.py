import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree

KEY = random.key(0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        shared = nn.Linear(4, 4)
        self.body = nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(4, 4).requires_grad_(False))
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)
        self.through_closure = lambda x: self.body(x)

    def forward(self, ids):
        return self.head(self.gain * self.through_closure(self.embed(ids)))


def test_tied_reused_and_frozen_parts_match_autograd_and_leave_the_module_alone():
    module, ids = Tied(), torch.arange(7)
    before = dict(module.named_parameters(remove_duplicate=False))
    params, apply = fnlab.functional(module)
    assert list(params) == ["embed.weight", "body.0.weight", "body.0.bias"]
    moved = tree.map(lambda p: p + 0.1, params)
    grads = fnlab.grad(lambda p: F.cross_entropy(apply(p, ids), ids))(moved)
    assert all(p is before[n] for n, p in module.named_parameters(remove_duplicate=False))

    assert apply.write_back(moved).head.weight is module.embed.weight
    F.cross_entropy(module(ids), ids).backward()
    assert_close(grads, {n: p.grad for n, p in module.named_parameters() if p.requires_grad})


def test_wrong_params_are_named():
    params, apply = fnlab.functional(nn.Linear(2, 3))
    with pytest.raises(ValueError, match=r"at bias: expected \[3\], got nothing"):
        apply({"weight": params["weight"]}, torch.ones(2))


def batch_norm_net():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten())


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
def test_batch_norm_matches_its_ordinary_loop(wrap):
    module = batch_norm_net()
    params, apply = fnlab.functional(copy.deepcopy(module))

    def loss_fn(params, x, key, state):
        y, state = apply(params, x, key=key, state=state)
        return y.square().mean(), {}, state

    init, step = fnlab.make_step(loss_fn, optim.sgd(0.1), model_state=apply.state)
    opt_state, step = init(params, KEY), wrap(step)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for x in torch.randn(3, 4, 1, 5, 5):
        params, opt_state, _ = step(params, opt_state, x)
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    assert_close(apply(params, x, state=opt_state["model"], train=False)[0], module.eval()(x))
    assert_close(apply.write_back(params, opt_state["model"]).state_dict(), module.state_dict())


def test_forgotten_statistics_train_under_vmap_but_cannot_be_evaluated():
    params, apply = fnlab.functional(batch_norm_net())
    x, two = torch.randn(4, 1, 5, 5), tree.stack([params, params])
    gradient = fnlab.grad(lambda p: apply(p, x).square().mean())
    assert_close(tree.unstack(torch.func.vmap(gradient)(two))[1], gradient(params))
    for use in (lambda: apply(params, x, train=False), lambda: apply.write_back(params)):
        with pytest.raises(ValueError, match=r"model_state=apply\.state"):
            use()


def test_a_part_in_eval_mode_stays_so_and_an_assigned_buffer_comes_back():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))
            self.drop = nn.Dropout(0.5).eval()

        def forward(self, x):
            self.calls = self.calls + 1
            return self.drop(x)

    module = Counter()
    params, apply = fnlab.functional(module)
    y, state = apply(params, torch.ones(9), key=KEY, state=apply.state)
    assert (y.sum(), state["calls"], module.calls, apply.state["calls"]) == (9, 1, 0, 0)


class Calls(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x, 0.3 * self.training)


@pytest.mark.parametrize(
    "module",
    [
        nn.Dropout(0.3, inplace=True),
        nn.Dropout1d(0.3),
        nn.Dropout3d(0.3),
        nn.AlphaDropout(0.3),
        nn.FeatureAlphaDropout(0.3),
        nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True),
        nn.LSTM(8, 8, 2, dropout=0.3, bidirectional=True),
        nn.GRU(8, 8, 3, dropout=0.3, batch_first=True),
        Calls(lambda x, p: F.scaled_dot_product_attention(x, x, x, dropout_p=p, is_causal=True)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_dropout_follows_the_key_and_has_torchs_distribution(module):
    params, apply = fnlab.functional(module.train())
    x, state = torch.randn(40, 6, 8), torch.get_rng_state()
    x = x[..., None, None] if isinstance(module, nn.Dropout3d) else x

    def first(output):
        return tree.leaves(output)[0].detach()

    ours = torch.stack([first(apply(params, x.clone(), key=k)) for k in random.split(KEY, 60)])
    assert_close(first(apply(params, x.clone(), key=random.fold_in(KEY, 0))), ours[0])
    assert not torch.equal(ours[0], ours[1])
    plain = first(apply(params, x.clone()))
    torch.set_rng_state(state)
    theirs = torch.stack([first(module(x.clone())) for _ in range(60)])
    assert 0.9 < ours.var(0).mean() / theirs.var(0).mean() < 1.1
    assert (ours.mean(0) - theirs.mean(0)).square().mean() < 3 * theirs.var(0).mean() / 60
    assert_close(plain, first(module.eval()(x)))


def test_noise_and_dropout_work_under_vmap_and_jit():
    def noisy(x, p):
        drop_path = x.new_empty(len(x), 1).bernoulli_(1 - p)
        return F.dropout(x, p) * drop_path + torch.randn_like(x) + torch.rand(3)

    params, apply = fnlab.functional(Calls(noisy))
    keys, x = random.split(KEY, 4), torch.ones(5, 3)
    many = fnlab.jit(torch.func.vmap(lambda key, x: apply(params, x, key=key)))(
        keys, x.expand(4, 5, 3)
    )
    assert_close(many, torch.stack([apply(params, x, key=key) for key in keys]))
