"""All of torch's randomness follows the key."""

import pytest
import scipy.stats
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.core.draws import DRAWS
from fnlab.core.errors import ImpureError
from fnlab.core.layers import LAYERS
from fnlab.core.private import modules

N = 4000
WEIGHTS = torch.tensor([0.5, 0.0, 2.0, 1.5, 0.0])


def filled_by_a_statement(x):
    noise = torch.zeros(N)
    noise.uniform_(-1, 3)
    return noise


def written_to_out(x):
    noise = torch.empty(N)
    torch.randn(N, out=noise)
    return noise + 0


# Each takes N ones.
NOISES = {
    "rand": lambda x: torch.rand(N),
    "rand_bf16": lambda x: torch.rand((N,), dtype=torch.bfloat16).float(),
    "randn": lambda x: torch.randn(size=(N,), dtype=torch.float64),
    "randn_complex": lambda x: torch.randn(N, dtype=torch.complex64).imag,
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(7, (N,)),
    "randint_low": lambda x: torch.randint(low=-3, high=4, size=(N,), dtype=torch.int32),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "randperm": lambda x: torch.randperm(N).diff(),
    "normal": lambda x: torch.normal(x, 2 * x),
    "normal_std": lambda x: torch.normal(mean=3.0, std=x),
    "normal_size": lambda x: torch.normal(2.0, 3.0, size=(N,)),
    "normal_": lambda x: torch.empty(N).normal_(1, std=2),
    "uniform_": filled_by_a_statement,
    "out": written_to_out,
    "exponential_": lambda x: x.clone().exponential_(2),
    "cauchy_": lambda x: x.new_empty(N).cauchy_(1, 2),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(),
    "geometric_": lambda x: torch.empty(N).geometric_(0.3),
    "random_": lambda x: torch.empty(N, dtype=torch.int8).random_(),
    "random_to": lambda x: torch.empty(N).random_(3, to=8),
    "bernoulli": lambda x: torch.bernoulli(0.3 * x),
    "bernoulli_": lambda x: torch.empty(N).bernoulli_(0.8),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, N, replacement=True),
    "multinomial_two": lambda x: WEIGHTS.expand(N, 5).multinomial(2)[:, 1],
    "poisson": lambda x: torch.poisson(4 * x),
    "aten": lambda x: torch.ops.aten.rand.default([N]),
    "init": lambda x: nn.init.xavier_normal_(torch.empty(N, 2))[:, 0],
    "init_kaiming": lambda x: nn.init.kaiming_uniform_(torch.empty(N, 4))[:, 0],
    "gumbel": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS)[:, 0],
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "dropout_": lambda x: F.dropout(x.clone(), 0.25, inplace=True),
    "Normal": lambda x: D.Normal(x, 2).rsample(),
    "Laplace": lambda x: D.Laplace(x, 2).sample(),
    "Categorical": lambda x: D.Categorical(WEIGHTS).sample((N,)),
    "Binomial": lambda x: D.Binomial(10, 0.3 * x).sample(),
    "Gamma": lambda x: D.Gamma(0.7 * x, 2).rsample(),
    "StudentT": lambda x: D.StudentT(3 * x).rsample(),
}


class Calls(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def keyed(fn):
    params, apply = fnlab.functional(Calls(fn))
    return lambda key, x: apply(params, x, key=key)


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # In torch's own Gamma.
@pytest.mark.parametrize("name", NOISES)
def test_noise_has_torchs_distribution_and_depends_on_the_key_alone(name):
    draw, x, keys = keyed(NOISES[name]), torch.ones(N), random.split(random.key(0))
    before = torch.get_rng_state()
    ours = torch.stack([draw(key, x) for key in keys])
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(*ours)
    theirs = NOISES[name](x)
    assert (ours.dtype, ours.shape[1:]) == (theirs.dtype, theirs.shape)
    assert scipy.stats.ks_2samp(ours[0], theirs).pvalue > 1e-3
    assert_close(fnlab.jit(draw)(keys[0], x), ours[0])
    assert_close(fnlab.jit(vmap(draw, (0, None)))(keys, x), ours)


@pytest.mark.compiled
def test_compiled_noise_equals_eager():
    names = ["randint", "uniform_", "multinomial", "poisson", "gumbel", "Gamma"]
    draw = keyed(lambda x: [NOISES[name](x) for name in names])
    args = random.key(0), torch.ones(N)
    assert_close(fnlab.jit(draw)(*args), draw(*args))


def test_every_public_random_operator_has_a_keyed_form_and_the_others_are_refused():
    public = {name for name in (*dir(torch), *dir(torch.Tensor)) if not name.startswith("_")}
    unkeyed = {name for name in public if modules.is_seeded(name)} - DRAWS.keys() - LAYERS.keys()
    assert unkeyed == {"miopen_rnn"}  # ROCm's kernel for what is called as torch.lstm.
    with pytest.raises(ImpureError, match="_fused_dropout"):
        keyed(lambda x: torch._fused_dropout(x, 0.5))(random.key(0), torch.ones(2))


def test_a_reparametrized_gamma_has_the_gradient_of_its_mean():
    mean = keyed(lambda a: D.Gamma(a.expand(N), 2).rsample().mean())
    assert_close(
        fnlab.grad(lambda a: mean(random.key(0), a))(torch.tensor(3.0)).item(),
        0.5,
        atol=0.02,
        rtol=0,
    )


def test_a_generator_of_the_users_own_is_left_alone():
    def fixed(x):
        return torch.randn(3, generator=torch.Generator().manual_seed(5))

    assert_close(keyed(fixed)(random.key(0), None), fixed(None))
    with pytest.raises(ValueError, match=r"torch\.Generator"):
        fnlab.jit(keyed(fixed))(random.key(0), None)


@pytest.mark.parametrize("place", ["loss", "module", "hook", "optimizer"])
def test_noise_anywhere_in_a_step_follows_its_key(place):
    def noise(where):
        return D.Beta(2.0, 3.0).sample() + torch.randperm(3) if where == place else 0

    module = nn.Sequential(nn.Linear(2, 3), Calls(lambda x: x + noise("module")))
    module[0].bias.register_hook(lambda grad: grad + noise("hook"))
    params, apply = fnlab.functional(module)
    noisy = optim.Transform(
        lambda params: (),
        lambda grads, state, params: (grads | {"0.bias": grads["0.bias"] + noise("optimizer")}, ()),
    )
    init, step = fnlab.make_step(
        lambda params, x, key: ((apply(params, x) + noise("loss")).square().sum(), {}), noisy
    )

    def bias(step, seed):
        return step(params, init(params, random.key(seed)), torch.ones(2))[0]["0.bias"]

    assert_close(bias(step, 0), bias(step, 0), atol=0, rtol=0)
    assert_close(bias(fnlab.jit(step), 0), bias(step, 0))
    assert not torch.equal(bias(step, 0), bias(step, 1))


def test_a_loss_and_its_module_draw_different_noise_and_no_key_still_means_no_dropout():
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(9, 9), nn.Dropout(0.5)))
    noise = keyed(torch.randn_like)

    def loss_fn(params, x, key):
        same = (noise(key, x) == torch.randn_like(x)).sum()
        return apply(params, x).sum(), {"same": same, "dropped": (apply(params, x) == 0).sum()}

    init, step = fnlab.make_step(loss_fn, optim.sgd(0.1))
    metrics = step(params, init(params, random.key(0)), torch.ones(9))[2]
    assert (metrics["same"], metrics["dropped"]) == (0, 0)


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
@pytest.mark.parametrize("key", [None, random.key(0)])
@pytest.mark.parametrize(
    "recomputed",
    [fnlab.remat, lambda f: lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)],
    ids=["remat", "checkpoint"],
)
def test_what_is_computed_again_sees_the_same_noise(wrap, key, recomputed):
    linear = recomputed(lambda x: (x * torch.empty(5).exponential_() * torch.randn(5)).sum())
    for fn in (linear, lambda x: keyed(linear)(key, x)):
        value, grads = wrap(fnlab.value_and_grad(fn))(torch.ones(5))
        assert_close(tree.leaves(grads)[0].sum(), value)


def repeats_its_draws(x):
    state = torch.get_rng_state()
    first = torch.randn_like(x)
    torch.set_rng_state(state)
    repeated = torch.randn_like(x)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        seeded = torch.randn_like(x)
    return first, repeated, seeded, torch.randn_like(x)


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
def test_a_seed_or_a_saved_generator_state_repeats_a_draw(wrap):
    draw, before = wrap(keyed(repeats_its_draws)), torch.get_rng_state()
    a, b = (draw(key, torch.ones(5)) for key in random.split(random.key(0)))
    assert torch.equal(a[0], a[1])
    assert [torch.equal(x, y) for x, y in zip(a, b, strict=True)] == [False, False, True, False]
    assert torch.equal(torch.get_rng_state(), before)
