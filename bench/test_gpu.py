"""Benchmarks that need a CUDA GPU: the agent at size L, and the two Triton kernels."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

import fnlab
from fnlab import cli
from fnlab.methods import ternary
from fnlab.nn.windowed import document_starts, spans, visible, windowed_attention
from fnlab.perf.timing import seconds_per_call

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def microseconds(fn, *args):
    """The time of one call. Twenty are replayed as a CUDA graph, which leaves Python's time out."""
    graph = torch.cuda.CUDAGraph()
    fn(*args)
    with torch.cuda.graph(graph):
        for _ in range(20):
            fn(*args)
    return 1e6 * seconds_per_call(graph.replay, torch.device("cuda"), 20, 0.2) / 20


def test_agent_l(once, report, tmp_path):
    once(
        cli.run, "size", ["--configs=L", "--engram=0", "--seconds=10", f"--out={tmp_path}/L.jsonl"]
    )
    row = json.loads((tmp_path / "L.jsonl").read_text())
    for name in ("tokens_per_second", "tflops", "matmul_tflops", "peak_gib", "warmup_seconds"):
        report(name, row[name])
    report("share of the bf16 rate", row["mfu"], ">= 0.45")


def test_attention_on_a_gpu(once, report):
    torch.manual_seed(0)
    length, limits = 2048, (128, 2048)
    starts = document_starts((torch.rand(8, length) < 1 / 600).long(), 1).cuda()
    q, *far_and_near = (
        torch.randn(8, length, n, 64).cuda().bfloat16().transpose(1, 2) for n in (12, 2, 2, 2, 2)
    )
    index = torch.arange(length).cuda()
    mask = torch.cat([visible(index, index, starts, span) for span in spans(*limits)], -1)

    def is_visible(b, h, i, j):
        at, far = j % length, j >= length
        return (at <= i) & (at >= starts[b, i]) & ((i - at >= limits[0]) == far)

    blocks = flex.create_block_mask(is_visible, 8, None, length, 2 * length)
    compiled_flex = torch.compile(flex.flex_attention)

    def ours(q, k, v, far_k, far_v):
        with mock.patch("fnlab.core.private.is_tracing", lambda: True):  # As in a compiled step.
            return windowed_attention(q, [(k, v), (far_k, far_v)], starts, *limits)

    def flex_attention(q, k, v, far_k, far_v):
        return compiled_flex(
            q,
            torch.cat([k, far_k], 2),
            torch.cat([v, far_v], 2),
            block_mask=blocks,
            enable_gqa=True,
        )

    def dense(q, k, v, far_k, far_v):
        k, v = (torch.cat(pair, 2).repeat_interleave(6, 1) for pair in ((k, far_k), (v, far_v)))
        return F.scaled_dot_product_attention(q, k, v, mask)

    def both_passes(fn):
        inputs = [x.detach().requires_grad_() for x in (q, *far_and_near)]
        torch.autograd.grad(fn(*inputs), inputs, q)

    times = once(
        lambda: {fn.__name__: microseconds(both_passes, fn) for fn in (ours, flex_attention, dense)}
    )
    report("forward and backward, microseconds", times["ours"])
    for name in ("flex_attention", "dense"):
        report(f"speed over {name}", times[name] / times["ours"])


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("width", [128, 1024])
def test_packed_matmul(once, report, rows, width):
    packed = ternary.pack(torch.randn(4 * width, width).cuda())
    x = torch.randn(rows, width).cuda()

    def linear(x, packed):
        return F.linear(x, ternary.unpack(packed))

    def compiled(backend):
        step = fnlab.jit(ternary.with_packed_matmuls(linear, backend))
        with mock.patch("fnlab.compile.variant.Graphed", lambda program, *_: program):
            step(x, packed)  # `microseconds` captures it, and graphs cannot be nested.
        return step

    ours = once(microseconds, compiled("triton"), x, packed)
    report("the Triton kernel, microseconds", ours)
    report("speed over compiled unpacking", microseconds(compiled("torch"), x, packed) / ours)
    unpacked = microseconds(F.linear, x, ternary.unpack(packed).clone())
    report("speed over a float32 weight that is already unpacked", unpacked / ours)
