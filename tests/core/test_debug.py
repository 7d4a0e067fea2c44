"""`debug.print` prints what the eager function prints, however the function is transformed."""

import pytest
import torch

import fnlab
from fnlab import debug, optim, random


def straight(x):
    y = x * 2
    debug.print("before {} and {name}", y, name="text {0}")
    y.add_(1)
    debug.print(t"after {y[1:]:.2f}, a constant {torch.tensor(3)}, a tree { {'a': x.sum()} }")
    debug.print("no tensors")
    return y.sum()


def scanned(x):
    def body(total, row):
        debug.print("total {:.3f}", total)
        return (total + row).sin(), None

    return fnlab.scan(body, x.sum(), x.repeat(6))[0]


def nested_vmap(x):
    return torch.func.vmap(torch.func.vmap(straight), in_dims=1)(x * torch.ones(2, 2, 1).cumsum(0))


CASES = {
    "straight": straight,
    "scan": scanned,
    "grad of scan": fnlab.grad(scanned),
    "vmap": nested_vmap,
    "vmap of scan": lambda x: torch.func.vmap(scanned)(torch.stack([x, -x])),
    "vmap of grad": lambda x: torch.func.vmap(fnlab.grad(straight))(torch.stack([x, -x])),
}


def check_like_eager(fn, capsys):
    fast = fnlab.jit(fn)
    for x in (torch.arange(3.0), torch.ones(3)):
        expected, printed = fn(x), capsys.readouterr().out
        torch.testing.assert_close(fast(x), expected)
        assert printed and capsys.readouterr().out == printed


@pytest.mark.parametrize("name", CASES)
def test_a_traced_function_prints_on_every_call(name, capsys):
    check_like_eager(CASES[name], capsys)


@pytest.mark.compiled
def test_a_compiled_function_prints_on_every_call(capsys):
    check_like_eager(lambda x: straight(x) + fnlab.grad(scanned)(x), capsys)


def test_the_text(capsys):
    straight(torch.arange(3.0))
    assert capsys.readouterr().out.splitlines() == [
        "before tensor([0., 2., 4.]) and text {0}",
        "after [3.00, 5.00], a constant 3, a tree {'a': 3.0}",
        "no tensors",
    ]


def test_each_member_of_a_vmap_is_named(capsys):
    def show(x, shared):
        debug.print(t"{x} {shared}")
        return x

    inner = torch.func.vmap(show, in_dims=(0, None))
    torch.func.vmap(inner, in_dims=(1, 0))(torch.tensor([[1, 2], [3, 4]]), torch.tensor([8, 9]))
    lines = ["[0, 0] 1 8", "[0, 1] 3 8", "[1, 0] 2 9", "[1, 1] 4 9"]
    assert capsys.readouterr().out.splitlines() == lines


def test_fit_prints_once_a_step(capsys):
    def loss_fn(params, batch, key):
        debug.print(t"seen {batch} {params:.1f}")
        return params * batch, {}

    init, step = fnlab.make_step(loss_fn, optim.sgd(1.0))
    fnlab.fit(init, step, torch.zeros(()), lambda i: torch.tensor(i + 1.0), num_steps=3)
    lines = [x for x in capsys.readouterr().out.splitlines() if x.startswith("seen")]
    assert lines == ["seen 1.0 0.0", "seen 2.0 -1.0", "seen 3.0 -3.0"]


@pytest.mark.parametrize("message", ["loss", t"loss", 3])
@pytest.mark.parametrize("value", [random.key(0), 1.5])
def test_a_value_without_a_field_is_refused(message, value):
    with pytest.raises(ValueError, match="needs a field"):
        debug.print(message, value)


def test_a_format_applies_to_each_tensor_of_a_tree_and_a_field_may_index(capsys):
    def show(x):
        values = {"a": x, "b": [x.sum()]}
        debug.print(t"{values:.1f}")
        debug.print("{0.shape} {0[1]:.2f} {1!r}", x, "text")
        return x + 1

    fnlab.jit(show)(torch.tensor([1.0, 2.0]))
    expected = "{'a': [1.0, 2.0], 'b': [3.0]}\ntorch.Size([2]) 2.00 'text'\n"
    assert capsys.readouterr().out == expected
