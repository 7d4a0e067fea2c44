"""Gradients, remat, scan and precision."""

import weakref

import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import fnlab
from fnlab import Sum, random, tree
from fnlab.core import private
from fnlab.core.precision import without_tf32

WRAPS = [lambda f: f, fnlab.jit]


def test_second_order_through_arguments_and_closures():
    x = torch.tensor(0.7)
    assert_close(fnlab.grad(fnlab.grad(torch.sin))(x), -x.sin())
    for outer in (fnlab.grad, torch.func.grad):
        slope = outer(lambda a: fnlab.grad(lambda b: (a * b) ** 2)(torch.tensor(3.0)))(x)
        assert_close(slope, 12 * x)


def test_first_order_keeps_no_graph_and_integer_leaves_get_zeros():
    params = {"w": torch.ones(2), "unused": torch.ones(1), "n": torch.tensor(3)}
    (loss, aux), grads = fnlab.value_and_grad(
        lambda p: ((p["w"] * p["n"]).sum(), {"w": p["w"] * 2, "tag": "x"}), has_aux=True
    )(params)
    assert_close(
        grads, {"w": torch.full((2,), 3.0), "unused": torch.zeros(1), "n": torch.tensor(0)}
    )
    assert (loss.grad_fn, aux["w"].grad_fn, aux["tag"]) == (None, None, "x")


class Deep(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh()
        self.block, self.wrap = nn.Sequential(*layers), wrap

    def forward(self, x):
        for _ in range(3):
            x = self.wrap(self.block)(x)
        return nn.functional.dropout(x, 0.2).square().mean()


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_remat_of_a_module_changes_nothing(wrap, dtype):
    results, x = [], torch.randn(6, 4)
    for remat in (lambda f: f, fnlab.remat):
        torch.manual_seed(0)
        params, apply = fnlab.functional(Deep(remat))
        loss = fnlab.with_precision(lambda p, s, key, f=apply: f(p, x, key=key, state=s), dtype)
        gradient = fnlab.value_and_grad(loss, has_aux=True)
        one = (tree.map(lambda p: p + 0.1, params), apply.state, random.key(1))
        results.append([wrap(gradient)(*one), wrap(vmap(gradient))(*tree.stack([one, one]))])
    assert_close(*results)


def test_remat_keeps_closures_and_second_order_right_and_frees_activations():
    def loss(x, wrap):
        gain = x.cos()
        return wrap(lambda y, n: ((y * gain).sin() ** n, y.argmax()))(x, 2)[0].sum()

    x = torch.randn(3)
    assert_close(fnlab.grad(loss)(x, fnlab.remat), fnlab.grad(loss)(x, lambda f: f))
    cubed = fnlab.remat(lambda y: y**3)
    assert_close(fnlab.grad(fnlab.grad(cubed))(torch.tensor(2.0)), torch.tensor(12.0))

    inner = []
    output = fnlab.remat(lambda y: inner.append(weakref.ref(z := y.exp())) or z.sin())(
        x.requires_grad_()
    )
    assert output.requires_grad
    assert inner[0]() is None


def recurrence(w, xs):
    def inner(h, _):
        return (h @ w).tanh(), ()

    def body(carry, x):
        h, _ = fnlab.scan(inner, carry["h"] + x, length=2)
        return {"h": h, "n": carry["n"] + 1}, (h.T, Sum({"x": x, "w": w}))

    return fnlab.scan(body, {"h": torch.zeros(2, 3), "n": torch.tensor(0)}, xs)


def unrolled(w, xs):
    h, hs = torch.zeros(2, 3), []
    for x in xs:
        h = (((h + x) @ w).tanh() @ w).tanh()
        hs.append(h.T)
    return {"h": h, "n": torch.tensor(len(xs))}, (
        torch.stack(hs),
        {"x": xs.sum(0), "w": len(xs) * w},
    )


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("length", [1, 2, 5])
def test_scan_equals_a_python_loop(wrap, length):
    w, xs = torch.randn(4, 2, 3, 3), torch.randn(length, 2, 3)
    assert_close(wrap(recurrence)(w[0, 0], xs), unrolled(w[0, 0], xs))
    ours, plain = (vmap(vmap(f, (0, None)), (0, None)) for f in (recurrence, unrolled))
    assert_close(wrap(ours)(w, xs), plain(w, xs))
    ours, plain = (
        fnlab.grad(lambda w, f=f: f(w, xs)[0]["h"].sum()) for f in (recurrence, unrolled)
    )
    assert_close(wrap(ours)(w[0, 0]), plain(w[0, 0]))


def test_jit_traces_a_scan_body_once_and_checks_its_carry():
    calls = []
    count = fnlab.jit(
        lambda n: fnlab.scan(lambda n, _: (calls.append(1) or n + 1, ()), n, None, 50)
    )
    assert (count(torch.tensor(0))[0], calls) == (50, [1])
    with pytest.raises(ValueError, match=r"carry .* expected int64\[\], got float32"):
        fnlab.scan(lambda n, _: (n / 2, ()), torch.tensor(1), length=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_rounds_products_only_even_under_vmap(dtype):
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)))
    x = torch.randn(3, 8)
    product = nn.functional.linear(
        *(t.to(dtype) for t in (x, params["0.weight"], params["0.bias"]))
    )
    expected = nn.functional.layer_norm(product.float(), (8,))
    mixed = fnlab.with_precision(lambda p: apply(p, x), dtype)
    assert_close(mixed(params), expected)
    assert_close(vmap(mixed)(tree.stack([params] * 2))[1], expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_precision_by_device(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert fnlab.compute_dtype("auto", torch.device("cuda")) == dtype
    assert fnlab.compute_dtype("auto", torch.device("cpu")) == torch.float32


def test_fp32_on_cuda_turns_tf32_off_for_a_while():
    before = torch.backends.cudnn.conv.fp32_precision
    with without_tf32(torch.float32, torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


class Methods(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.first, self.second, self.wrap = nn.Linear(3, 3), nn.Linear(3, 3), wrap

    def inner(self, x):
        return self.second(x).tanh()

    def forward(self, x):
        x = self.wrap(self.inner)(self.first(x))
        return self.wrap(lambda y: self.first(self.wrap(self.second)(y)).sin())(x).sum()


@pytest.mark.parametrize("wrap", WRAPS)
def test_remat_of_a_method_or_a_lambda_uses_the_weights_it_was_called_with(wrap):
    results, x = [], torch.randn(2, 3)
    for remat in (lambda f: f, fnlab.remat):
        torch.manual_seed(0)
        params, apply = fnlab.functional(Methods(remat))
        params, gradient = tree.map(lambda p: -2 * p, params), fnlab.grad(apply)
        many = wrap(vmap(gradient, (0, None)))(tree.stack([params] * 2), x)
        results.append([wrap(gradient)(params, x), many])
    assert_close(*results)


def test_remat_recomputes_outside_torch_func_so_that_fused_kernels_run():
    seen = []
    fnlab.grad(fnlab.remat(lambda x: seen.append(private.transforms()) or x.sum()))(torch.ones(2))
    assert seen == [[], []]


def with_autocast_off(fn):
    def exact(*args):
        with torch.autocast("cpu", enabled=False):
            return fn(*args)

    return exact


def checkpointed(fn):
    return lambda *args: torch.utils.checkpoint.checkpoint(fn, *args, use_reentrant=False)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("recomputed", [lambda f: f, fnlab.remat, checkpointed])
def test_a_block_that_switches_autocast_off_stays_in_float32(wrap, recomputed):
    def loss(x):
        return (x @ x).sin().sum()

    def gradient(fn):
        return wrap(fnlab.grad(fnlab.with_precision(fn, torch.bfloat16)))(x)

    x = torch.randn(4, 4)
    assert_close(gradient(with_autocast_off(recomputed(loss))), fnlab.grad(loss)(x))
    assert_close(gradient(recomputed(with_autocast_off(loss))), fnlab.grad(loss)(x))
    assert_close(gradient(recomputed(loss)), gradient(loss))
    assert not torch.allclose(gradient(loss), fnlab.grad(loss)(x))


@pytest.mark.parametrize(
    "outer", [lambda a, b: a[:, None] @ b[None], lambda a, b: torch.einsum("i , j -> i j", a, b)]
)
def test_mixed_precision_does_not_round_the_positions_of_a_rotary_embedding(outer):
    positions, frequencies = torch.arange(1000.0), torch.rand(4)
    angles = fnlab.with_precision(outer, torch.bfloat16)(positions, frequencies)
    assert_close(angles, torch.outer(positions, frequencies))
