import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close

import fnlab
from fnlab.core import private
from fnlab.nn import windowed
from fnlab.nn.windowed import document_starts, windowed_attention


def dense(q, sources, starts, window, reach):
    """One mask over all keys, written out from the definition."""
    j = torch.arange(q.shape[2], device=q.device)
    i = j[:, None]
    seen = (j <= i) & (i - j < reach) & (j >= starts[:, None, :, None])
    masks = [seen & (i - j < window), seen & (i - j >= window)][: len(sources)]
    k, v = (torch.cat(parts, 2) for parts in zip(*sources, strict=True))
    return F.scaled_dot_product_attention(q, k, v, torch.cat(masks, -1), enable_gqa=True)


def case(length, window, reach, documents, size=8):
    torch.manual_seed(0)
    starts = document_starts((torch.rand(2, length) < documents / length).long(), 1)
    sources = [tuple(torch.randn(2, 2, 2, length, size)) for _ in range(2 if reach > window else 1)]
    return (torch.randn(2, 4, length, size), sources), (starts, window, reach)


def value_and_grads(fn):
    def loss(inputs, rest):
        out = fn(*inputs, *rest)
        return out.sin().sum(), out

    def run(*args):
        (_, out), grads = fnlab.value_and_grad(loss, has_aux=True)(*args)
        return out, grads

    return run


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 80), st.integers(0, 5), st.booleans())
def test_both_paths_equal_a_dense_mask(length, window, reach, documents, skipping):
    args = case(length, window, reach, documents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windowed, "BLOCK", 16)
        patch.setattr(windowed, "MIN_SKIPPING_LENGTH", 1 if skipping else 1000)
        got = value_and_grads(windowed_attention)(*args)
    assert_close(got, value_and_grads(dense)(*args), atol=2e-5, rtol=1e-4)


def test_the_path_under_vmap_equals_a_dense_mask():
    inputs, rest = case(30, 8, 30, 3)
    got = torch.func.vmap(lambda x: windowed_attention(*x, *rest))(fnlab.tree.stack([inputs] * 2))
    assert_close(got[1], dense(*inputs, *rest))


@pytest.mark.compiled
def test_compiled_code_follows_each_batchs_documents_and_skips_the_others(monkeypatch):
    fast, read, flash = fnlab.jit(value_and_grads(windowed_attention)), [], private.flash_forward
    monkeypatch.setattr(
        private, "flash_forward", lambda *x: read.append(x[1].shape[2]) or flash(*x)
    )
    totals = []
    for documents in (0, 8):
        args = case(1024, 128, 1024, documents)
        assert_close(fast(*args), value_and_grads(dense)(*args), atol=1e-4, rtol=1e-4)
        totals.append(sum(read))
        read.clear()
    assert totals[1] < 0.5 * totals[0] < 0.5 * (2 * 8 * 1024)


def test_the_triton_kernels_equal_a_dense_mask_in_the_interpreter():
    pytest.importorskip("triton")
    script = """
from tests.nn.test_windowed import *
windowed.MIN_SKIPPING_LENGTH, windowed._has_kernels = 1, lambda q: True
for sizes in [(150, 20, 150, 3), (70, 64, 40, 0), (131, 1, 90, 40), (1, 4, 8, 0)]:
    got, expected = (value_and_grads(fn)(*case(*sizes)) for fn in (windowed_attention, dense))
    assert_close(got, expected, atol=2e-5, rtol=1e-4)
"""
    env = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
