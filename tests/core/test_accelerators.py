"""Behaviour on GPUs and MPS, tested on a CPU with mock devices."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from fnlab.core import private
from fnlab.loop.sources import Source
from fnlab.methods import ternary
from fnlab.methods.ternary import linear
from fnlab.nn import windowed

ON_CUDA = SimpleNamespace(is_cuda=True, itemsize=2, shape=torch.Size([4, 64]), device="cuda:1")


@pytest.mark.parametrize(("device", "real"), [("mps", torch.float32), ("cpu", torch.float64)])
def test_no_double_precision_reaches_mps(device, real, monkeypatch):
    to = Tensor.to
    monkeypatch.setattr(Tensor, "to", lambda x, device, *args, **kw: to(x, "cpu", *args, **kw))
    batch = [np.ones(2), np.float64(1), torch.ones(2).double(), np.ones(2, complex), np.arange(2)]
    placed = Source(lambda step: batch, 0, torch.device(device))(0)
    assert [x.dtype for x in placed] == [real, real, real, real.to_complex(), torch.int64]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    batch = {"x": pack_sequence([torch.ones(3), torch.ones(2)])}
    placed = Source(lambda step: batch, 0, torch.device("meta"))(0)["x"]
    assert placed.data.is_meta and placed.batch_sizes.tolist() == [2, 2, 1]


@pytest.mark.parametrize("tracing", [False, True])
def test_the_ternary_kernel_is_chosen_only_for_compiled_code(tracing, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(private, "is_tracing", lambda: tracing)
    assert linear._PackedMatmuls("auto")._uses_triton(ON_CUDA) == tracing


def test_the_ternary_kernel_is_launched_on_the_device_of_its_input(monkeypatch):
    kernel = pytest.importorskip("fnlab.methods.ternary.kernel")
    current, launched_on = [], []

    @contextmanager
    def device_of(x):
        current.append(x)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(kernel, "_kernel", {(1, 1): lambda *_, **__: launched_on.extend(current)})
    packed, x = ternary.pack(torch.randn(7, 5)), torch.randn(3, 5)
    kernel.packed_matmul(x, packed["trits"], packed["log_scale"], True)
    assert len(launched_on) == 1 and launched_on[0] is x


@pytest.mark.parametrize(("capability", "used"), [((7, 5), False), ((8, 0), True)])
def test_the_windowed_kernels_need_tensor_cores(capability, used, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"cuda:1": capability}.get)
    assert windowed._has_kernels(ON_CUDA) == used
