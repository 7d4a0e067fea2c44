import importlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim, tree
from fnlab.methods import ternary
from fnlab.nn.windowed import windowed_attention
from tests.nn.test_windowed import case, dense, value_and_grads


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
@pytest.mark.parametrize(
    "sizes", [(2048, 128, 2048, 3, 64), (777, 50, 300, 9, 48), (700, 900, 700, 0, 128)]
)
def test_attention_equals_a_dense_mask_and_repeats(sizes, dtype, most, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "trace")
    inputs, rest = tree.to(case(*sizes), "cuda")
    ours = fnlab.jit(value_and_grads(fnlab.with_precision(windowed_attention, dtype)))
    got, exact = (
        ours(inputs, rest),
        value_and_grads(dense)(tree.map(torch.Tensor.double, inputs), rest),
    )
    assert max(tree.leaves(tree.map(error, got, exact))) < most
    assert_close(ours(inputs, rest), got, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(7, 5), (700, 333)])
def test_the_packed_matmul_equals_an_unpacked_one(rows, columns):
    packed, x = tree.to(
        (ternary.pack(torch.randn(rows, columns)), torch.randn(3, 13, columns)), "cuda"
    )

    def loss(x):
        return torch.nn.functional.linear(x, ternary.unpack(packed)).sin().sum()

    ours = fnlab.value_and_grad(ternary.with_packed_matmuls(loss, "triton"))
    assert_close(ours(x), fnlab.value_and_grad(loss)(x), atol=1e-2, rtol=1e-3)


def test_muon_on_stacks_equals_the_cpus():
    grads = [torch.randn(shape) for shape in [(32, 96), (96, 32), (32, 96), (40, 40)]]
    update = optim.scale_by_muon().update
    got = tree.to(update(tree.to(grads, "cuda"), (), None)[0], "cpu")
    assert max(tree.map(error, got, update(grads, (), None)[0])) < 0.08


@pytest.mark.parametrize(("mode", "launches"), [("off", 0), ("trace", 1)])
def test_only_compiled_code_chooses_the_packed_kernel(mode, launches, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", mode)
    packed, x = tree.to((ternary.pack(torch.randn(64, 32)), torch.randn(2, 32)), "cuda")

    def product(packed, x):
        return torch.nn.functional.linear(x, ternary.unpack(packed))

    kernel = importlib.import_module("fnlab.methods.ternary.kernel")
    with mock.patch.object(kernel, "packed_matmul", wraps=kernel.packed_matmul) as launch:
        assert_close(fnlab.jit(ternary.with_packed_matmuls(product))(packed, x), product(packed, x))
    assert launch.call_count == launches
