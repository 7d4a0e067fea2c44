"""Modules that keep things in plain Python attributes are right under fnlab, or are refused."""

import copy
import random as python_random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.compile.signature import describe
from fnlab.compile.stepper import Stepper, compiled
from fnlab.core.errors import ImpureError

KEY = random.key(0)
X = torch.linspace(-1, 2, 12).view(3, 4)


class Layer(nn.Linear):
    """A linear layer with the given attributes, whose output is `fn(self, linear(x))`."""

    def __init__(self, fn, **attributes):
        super().__init__(4, 4)
        self.register_buffer("frequencies", torch.arange(4.0), persistent=False)
        self.register_buffer("table", attributes.pop("table", None), persistent=False)
        self.fn = fn
        vars(self).update(attributes)

    def forward(self, x):
        return self.fn(self, super().forward(x))


def angles(self, x):
    return torch.outer(torch.arange(len(x)).type_as(x), self.frequencies).cos()


def caches_in_an_attribute(self, x):
    if len(x) > self.length:
        self.length, self.cos = len(x), angles(self, x)
    return x * self.cos[: len(x)]


def caches_in_a_buffer(self, x):
    if len(x) > self.length:
        self.length = len(x)
        self.register_buffer("table", angles(self, x), persistent=False)
    return x * self.table[: len(x)]


def caches_in_a_helper_object(self, x):
    return x * self.helper.masks.setdefault(len(x), torch.ones_like(x).tril())


def stores_its_loss(self, x):
    self.penalty = x.square().mean()
    return x


def overwrites_a_buffer(self, x):
    """As transformers' LongRoPE does."""
    self.table.copy_(self.frequencies.to(self.table.dtype) * len(x))
    return x * (self.table + 1)


def installs_a_hook_once(self, args):
    if not self.hooked:
        self.hooked = True
        self[0].register_forward_hook(lambda module, args, y: 2 * y)


CACHING = {
    "attribute": lambda: Layer(caches_in_an_attribute, length=0),
    "empty_buffer": lambda: Layer(caches_in_a_buffer, length=0),
    "short_buffer": lambda: Layer(caches_in_a_buffer, length=1, table=torch.ones(1, 4)),
    "helper": lambda: Layer(caches_in_a_helper_object, helper=SimpleNamespace(masks={})),
    "scratch_buffer": lambda: Layer(overwrites_a_buffer, table=torch.ones(4)),
    "stored_loss": lambda: Layer(stores_its_loss),
}


def loss_of(module, call):
    # Two lengths, so that a cache grows within one step.
    return call(X[:2]).sum() + call(X).square().mean() + getattr(module, "penalty", 0)


@pytest.mark.parametrize("way", ["eager", "jit", "vmap"])
@pytest.mark.parametrize("name", CACHING)
def test_a_cache_or_a_stored_loss_trains_as_in_a_plain_loop(name, way):
    module = CACHING[name]()
    plain, names = copy.deepcopy(module), set(vars(module))
    params, apply = fnlab.functional(module)

    def loss_fn(params, batch, key, state):
        return loss_of(module, lambda x: apply(params, x, state=state)[0]), {}, state

    init, step = fnlab.make_step(loss_fn, optim.sgd(0.1), model_state=apply.state)
    state = params, init(params, KEY)
    if way == "vmap":
        state, step = tree.stack([state] * 2), vmap(step, (0, 0, None))
    step = step if way == "eager" else fnlab.jit(step)
    sgd = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        *state, _ = step(*state, ())
        sgd.zero_grad()
        loss_of(plain, plain).backward()
        sgd.step()
    params = tree.unstack(state[0])[1] if way == "vmap" else state[0]
    assert_close(params, dict(plain.named_parameters()))
    if way != "eager":
        assert set(vars(module)) == names
    assert_close(apply.write_back(params)(X), plain(X))  # A fake tensor would not compare.


def test_a_buffer_that_is_overwritten_before_it_is_read_needs_no_state():
    module = CACHING["scratch_buffer"]()
    params, apply = fnlab.functional(module)
    grads = fnlab.grad(lambda p: apply(p, X).sum())(params)
    module(X).sum().backward()
    assert_close(grads["weight"], module.weight.grad)


def test_a_hook_that_the_first_call_installs_is_not_installed_twice():
    module = nn.Sequential(Layer(lambda self, x: x))
    module.hooked = False
    module.register_forward_pre_hook(installs_a_hook_once)
    expected = 2 * module[0](X)
    params, apply = fnlab.functional(module)
    assert_close(fnlab.jit(apply)(params, X), expected)
    assert_close(module(X), expected)


def counts(self, x):
    self.steps += 1
    return x if self.steps < 1000 else 2 * x


def counts_in_a_tensor(self, x):
    self.steps = self.steps + torch.ones(())
    return x * self.steps


def carries(self, x):
    self.hidden = x if self.hidden is None else x + self.hidden.detach()
    return self.hidden


def keeps_its_first_input(self, x):
    if self.first is None:
        self.first = x.detach()
    return x - self.first


def keeps_its_first_noise(self, x):
    if self.noise is None:
        self.noise = torch.randn(4)
    return x + self.noise


def initializes_once(self, x):
    if not self.ready:
        self.ready, x = True, x / x.std()
    return x


@pytest.mark.parametrize("directly", [False, True])
@pytest.mark.parametrize(
    ("forward", "name", "value"),
    [
        (counts, "steps", 0),
        (counts_in_a_tensor, "steps", torch.zeros(())),
        (carries, "hidden", None),
        (keeps_its_first_input, "first", None),
        (keeps_its_first_noise, "noise", None),
        (initializes_once, "ready", False),
        (lambda self, x: self.history.append(x) or x, "history", []),
        (lambda self, x: x * self.rng.random(), "rng", python_random.Random(0)),
    ],
)
def test_jit_refuses_state_that_it_would_freeze(forward, name, value, directly):
    module = Layer(forward, **{name: value})
    params, apply = fnlab.functional(module)
    with pytest.raises(ImpureError, match=rf"Layer\.{name}"):
        fnlab.jit(module)(X) if directly else fnlab.jit(apply)(params, X, key=KEY)
    assert getattr(module, name) is value
    assert name != "history" or not value


def test_a_trace_that_fails_leaves_no_fake_tensors_either():
    module = nn.ModuleList([Layer(caches_in_an_attribute, length=0), nn.LSTM(4, 4)])
    expected = copy.deepcopy(module[0])(X)
    params, apply = fnlab.functional(module[1])
    with pytest.raises(ValueError, match="values"):
        fnlab.jit(lambda p, x: apply(p, module[0](x))[0].sum().item())(params, X)
    assert_close(module[0](X), expected)
    assert_close(copy.deepcopy(module[1])(X), module[1](X))


def test_eagerly_a_counter_counts_as_in_pytorch():
    module = Layer(counts, steps=0)
    params, apply = fnlab.functional(module)
    for _ in range(3):
        apply(params, X)
    assert module.steps == 3


@pytest.mark.filterwarnings("ignore:jit runs eagerly")
@pytest.mark.parametrize("in_fit", [False, True])
def test_jit_follows_an_attribute_that_is_changed_between_calls(in_fit):
    module = Layer(lambda self, x: 0 * x.sum() + self.temperature, temperature=0.0)
    params, apply = fnlab.functional(module)
    init, step = fnlab.make_step(lambda p, x, key: (apply(p, x), {}), optim.sgd(0.1))
    state = params, init(params, KEY)
    stepper, fast = Stepper(compiled(step), state), fnlab.jit(step)
    assert not in_fit or stepper.compile(X, describe(X)[1])
    for temperature in [0.0, 0.0, *map(float, range(7))]:
        module.temperature = temperature
        metrics = stepper(X) if in_fit else fast(*state, X)[2]
        assert metrics["loss"] == temperature


def caches_its_weight_in_eval(self, x):
    return x @ self.cache.setdefault("cpu", self.weight.exp())


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
def test_a_cache_that_was_computed_from_other_parameters_is_not_used(wrap):
    module = Layer(caches_its_weight_in_eval, cache={}).eval()
    params, apply = fnlab.functional(module)
    infer = wrap(apply)
    for _ in range(2):
        apply(params, X)
        params["weight"].data.mul_(2)
        expected = (X @ params["weight"].T + params["bias"]) @ params["weight"].exp()
        assert_close(infer(params, X), expected)


def test_streaming_inference_keeps_its_state_while_the_parameters_stay():
    module = Layer(carries, hidden=None).eval()
    params, apply = fnlab.functional(module)
    first = apply(params, X)
    assert_close(apply(params, X), 2 * first)


def in_a_list(module):
    module.weights = [module.weight]
    module.fn = lambda self, x: x @ self.weights[0]


def in_a_closure(module):
    weight = module.weight
    module.register_forward_hook(lambda _, args, y: y @ weight)


def as_a_view(module):
    module.transposed = module.weight.T[1:]
    module.fn = lambda self, x: x[:, 1:] @ self.transposed


@pytest.mark.parametrize("wrap", [lambda f: f, fnlab.jit])
@pytest.mark.parametrize("refer", [in_a_list, in_a_closure, as_a_view])
def test_another_reference_to_a_parameter_stands_for_the_given_one(refer, wrap):
    refer(module := Layer(lambda self, x: x).eval())
    params, apply = fnlab.functional(module)
    params = tree.map(lambda p: -2 * p, params)
    output, grads = apply(params, X), wrap(fnlab.grad(lambda p: apply(p, X).square().sum()))(params)
    expected = apply.write_back(params)(X)
    expected.square().sum().backward()
    assert_close((output, grads), (expected, {n: p.grad for n, p in module.named_parameters()}))


def builds_a_layer(self, x):
    self.head = getattr(self, "head", None) or nn.Linear(4, 2)
    return self.head(x)


def replaces_a_parameter(self, x):
    self.bias = nn.Parameter(x[0].detach())
    return x


def averages(self, x):
    self.frequencies = 0.9 * self.frequencies + x.detach().mean(0)
    return x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (builds_a_layer, r"creates Layer\.head"),
        (replaces_a_parameter, "parameter bias"),
        (averages, "buffer frequencies"),
        (lambda self, x: x * self.frequencies.copy_(self.frequencies + 1), "buffer frequencies"),
        (lambda self, x: x * self.frequencies.add_(1), "buffer frequencies"),
    ],
)
def test_what_training_would_ignore_is_refused(forward, message):
    params, apply = fnlab.functional(Layer(forward))
    with pytest.raises(ImpureError, match=message):
        fnlab.grad(lambda p: apply(p, X, key=KEY).sum())(params)


def test_a_lazy_module_must_be_called_first():
    with pytest.raises(ValueError, match="weight has no shape yet"):
        fnlab.functional(nn.LazyLinear(3))


@pytest.mark.parametrize("copied", [False, True])
def test_a_write_is_seen_after_calls_that_wrote_nothing(copied):
    def grows(self, x):
        if len(x) > 1:
            self.extras["scale"] = nn.Parameter(torch.ones(()))
        return x

    params, apply = fnlab.functional(Layer(grows))
    apply(params, X[:1])
    apply = copy.deepcopy(apply) if copied else apply
    apply.module.extras = {}  # A container that the earlier call did not see.
    apply(params, X[:1])
    with pytest.raises(ImpureError, match=r"creates Layer\.extras"):
        fnlab.grad(lambda p: apply(p, X).sum())(params)
