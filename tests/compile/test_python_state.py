"""`jit` follows the Python state that a function reads, and loses none that the function writes."""

import functools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.compile import jit as jit_module
from fnlab.core import private

X = torch.arange(4.0)
SCALE = 2.0


@pytest.fixture(autouse=True)
def warnings_repeat():
    jit_module._warn_once.cache_clear()


# Each of these returns a function, and a way to change something that the function closes over.


def variable(first, second):
    value = first

    def change():
        nonlocal value
        value = second

    return lambda x: x * value, change


def item(container, key, new):
    return lambda x: x * container[key], lambda: container.__setitem__(key, new)


def attribute_read_by_a_helper():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2))

    def helper(x, config):
        return x * config.inner.scale

    return lambda x: helper(x, config), lambda: setattr(config.inner, "scale", 3)


def method_under_transforms():
    class Scaler:
        scale = 2.0

        def __call__(self, x):
            return x * self.scale

    scaler = Scaler()
    fn = torch.func.vmap(fnlab.grad(functools.partial(scaler)))
    return fn, lambda: setattr(scaler, "scale", 5.0)


def array_contents():
    array = np.ones(2)
    return lambda x: x * float(array.sum()), lambda: array.fill(2)


def module(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0), nn.Linear(4, 4), nn.LeakyReLU())
    return model, lambda: change(model)


CHANGES = {
    "number": lambda: variable(2.0, 3.0),
    "tensor": lambda: variable(torch.ones(4), torch.zeros(4)),
    "dict": lambda: item({"scale": 2}, "scale", 3),
    "list": lambda: item([torch.ones(4)], 0, torch.zeros(4)),
    "attribute": attribute_read_by_a_helper,
    "method": method_under_transforms,
    "array": array_contents,
    "eval": lambda: module(nn.Module.eval),
    "option": lambda: module(lambda m: setattr(m[1], "p", 0.0)),
    "parameter": lambda: module(lambda m: setattr(m[2], "bias", nn.Parameter(torch.ones(4)))),
    "layer": lambda: module(lambda m: m.append(nn.Sigmoid())),
    "hook": lambda: module(lambda m: m[2].register_forward_hook(lambda _, x, y: y + 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_closed_over_value_is_followed(name):
    fn, change = CHANGES[name]()
    fast = fnlab.jit(fn)
    before = fast(X)
    change()
    assert_close(fast(X), fn(X))
    assert not torch.equal(fast(X), before)


def test_a_change_to_a_global_is_followed(monkeypatch):
    fast = fnlab.jit(lambda x: x * SCALE)
    fast(X)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_close(fast(X), 3 * X)


def test_only_a_change_that_matters_traces_again():
    model, state, counts = nn.Dropout(1.0), {"scale": 2.0, "epoch": 0}, {"traces": 0}

    def fn(x):
        counts["traces"] += 1
        return model(x) * state["scale"]

    fast = fnlab.jit(fn)
    for epoch in range(3):
        state |= {"epoch": epoch, "scale": float("2")}
        model.train()
        assert_close(fast(X), 0 * X)
        model.eval()
        assert_close(fast(X), 2 * X)
    assert counts["traces"] == 2


def test_fit_follows_a_number_that_changes_at_every_step():
    schedule = {"weight": 0.0}

    def data(step):
        schedule["weight"] = float(step)
        return torch.ones(2)

    init, step = fnlab.make_step(
        lambda params, x, key: (schedule["weight"] * params @ x, {}), optim.sgd(1.0)
    )
    with pytest.warns(UserWarning, match="'weight' keeps changing"):
        result = fnlab.fit(init, step, torch.zeros(2), data, num_steps=5)
    assert_close(result.params, torch.full((2,), -10.0))


# Each of these returns a function with a side effect that a trace cannot hold.


def replaces_a_buffer():
    model = nn.Module()
    model.register_buffer("total", torch.zeros(4))

    def fn(x):
        model.total = model.total + x
        return model.total

    return fn


def keeps_a_hidden_state():
    hidden = None

    def fn(x):
        nonlocal hidden
        hidden = (x if hidden is None else hidden[0] + x, x)
        return hidden[0]

    return fn


def draws_from(generator):
    return lambda x: x * generator.random()


def draws_from_a_torch_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda x: x * torch.rand(4, generator=generator)


def seeds_torch(x):
    torch.manual_seed(0)
    return x * torch.rand(4)


def calls_backward():
    weight = nn.Parameter(torch.ones(4))

    def fn(x):
        (weight * x).sum().backward()
        return weight.grad

    return fn


def writes_to_an_array():
    array = np.zeros(4, np.float32)
    return lambda x: torch.from_numpy(array).add_(x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (replaces_a_buffer, "assigns a tensor to 'total'"),
        (keeps_a_hidden_state, "assigns a tensor to 'hidden'"),
        (lambda: draws_from(random.Random(0)), "generator that it closes over"),
        (lambda: draws_from(np.random.default_rng(0)), "generator that it closes over"),
        (lambda: draws_from(np.random.RandomState(0)), "generator that it closes over"),
        (draws_from_a_torch_generator, "torch.Generator"),
        (lambda: seeds_torch, "torch.manual_seed"),
        (calls_backward, "calls backward"),
        (writes_to_an_array, "numpy array"),
    ],
)
def test_a_side_effect_that_cannot_be_traced_runs_eagerly(make, reason):
    fast, eager = fnlab.jit(make()), make()
    with pytest.warns(UserWarning, match=reason):
        got = [fast(X).clone() for _ in range(3)]
    assert_close(got, [eager(X).clone() for _ in range(3)])


def test_a_change_to_an_arguments_dict_reaches_the_caller():
    state = {"total": X}
    with pytest.warns(UserWarning, match="changes a dict"):
        fnlab.jit(lambda state: state.update(total=state["total"] + 1))(state)
    assert_close(state["total"], X + 1)


def test_a_closed_over_tensors_grad_is_read_on_every_call():
    weight = torch.zeros(4)
    fast = fnlab.jit(lambda x: x + weight.grad)
    with pytest.warns(UserWarning, match="closed-over tensor's .grad"):
        for scale in (1, 2):
            weight.grad = scale * X
            assert_close(fast(X), (1 + scale) * X)


class SineIsCosine(torch.Tensor):
    @classmethod
    def __torch_function__(cls, fn, types, args=(), kwargs=None):
        return super().__torch_function__(torch.cos if fn is torch.sin else fn, types, args, kwargs)


@pytest.mark.parametrize(
    ("special", "reason"),
    [
        (X.as_subclass(SineIsCosine), "subclass SineIsCosine"),
        (torch.complex(X, X).conj(), "conjugate view"),
    ],
)
@pytest.mark.parametrize("closed_over", [False, True])
def test_a_tensor_that_is_more_than_its_memory_runs_eagerly(special, reason, closed_over):
    fast = fnlab.jit(lambda x: torch.sin(special if closed_over else x))
    with pytest.warns(UserWarning, match=reason):
        fast(torch.zeros(4, dtype=special.dtype))
        assert fast(special).tolist() == torch.sin(special).tolist()


def test_a_forward_mode_tangent_is_kept():
    traced = []
    fast = fnlab.jit(lambda x: traced.append(private.is_tracing()) or x * x)
    with forward_ad.dual_level(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        result = fast(forward_ad.make_dual(X, torch.ones(4)))
        assert_close(forward_ad.unpack_dual(result).tangent, 2 * X)
    assert traced == [False]  # A compiled kernel would drop the tangent.


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook(lambda module, args, y: 2 * y),
        lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda layer: layer.register_full_backward_pre_hook(lambda module, g: (2 * g[0],)),
        lambda layer: layer.weight.register_hook(lambda grad: 2 * grad),
    ],
)
def test_a_hook_that_is_added_or_removed_between_calls_is_followed(register):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    params, apply = fnlab.functional(module)
    gradient = fnlab.grad(lambda params: apply(params, X).sum())
    fast = fnlab.jit(gradient)
    without_hook = fast(params)
    with register(module[1]):
        assert_close(fast(params), gradient(params))
        assert not torch.equal(fast(params)["1.weight"], without_hook["1.weight"])
    assert_close(fast(params), without_hook)
