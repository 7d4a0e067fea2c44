"""Each of fnlab's patches to Inductor, on against off. One that gains under 5% should go."""

import time

import pytest
import torch
import torch.nn.functional as F

import fnlab
from fnlab.compile.private import patches


def decode():
    """One token through the linear layers of a small transformer."""

    def fn(x, weights):
        for up, down in weights:
            x = F.linear(F.linear(x, up).relu(), down).tanh()
        return x

    weights = [(torch.randn(512, 128), torch.randn(128, 512)) for _ in range(4)]
    return fn, (torch.randn(1, 128), weights), ()


def widen():
    """A narrow input projected to many features, as by a patch embedding."""
    args = torch.randn(8192, 16), torch.randn(256, 16), torch.randn(256)
    return lambda x, weight, bias: F.linear(x, weight, bias).relu(), args, ()


def write_one_row():
    """A token's keys written into a cache."""
    args = torch.zeros(4, 1024, 64), torch.tensor([3]), torch.randn(4, 1, 64)
    return lambda cache, position, row: cache.index_copy(1, position, row), args, (0,)


def rotate():
    """Rotary positions: one table of sines for every head of every example."""

    def fn(x, frequencies):
        angles = torch.arange(x.shape[-2])[:, None] * frequencies
        return x * angles.cos() + x.flip(-1) * angles.sin()

    return fn, (torch.randn(16, 4, 128, 32), torch.rand(32)), ()


def many_leaves(rate):
    """A step on a state of many tensors. Another rate gives other source, which no cache has."""

    def fn(weights, x):
        def loss(weights):
            y = x
            for weight, bias in weights:
                y = F.linear(y, weight, bias).tanh()
            return y.square().mean()

        return fnlab.tree.map(lambda w, g: w - rate * g, weights, fnlab.grad(loss)(weights))

    weights = [(torch.randn(16, 16), torch.randn(16)) for _ in range(12)]
    return fn, (weights, torch.randn(8, 16)), ()


@pytest.fixture
def compiled(monkeypatch, tmp_path_factory):
    """Compiles a workload with an empty cache, leaving out one patch or none."""

    def build(workload, without=None):
        fn, args, donate = workload
        with monkeypatch.context() as change:
            change.setenv("FNLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
            kept = [patch for patch in patches.FOR_LIBRARIES if patch is not without]
            change.setattr(patches, "FOR_LIBRARIES", kept)
            variant = fnlab.jit(fn, donate=donate).variant(args, {})
        run, tensors = variant.runner(), fnlab.tree.leaves(args)
        return lambda: run(tensors)

    return build


@pytest.mark.parametrize(
    ("patch", "workload"),
    [
        (patches.one_row_products, decode),
        (patches.fused_biases, widen),
        (patches.puts_in_place, write_one_row),
        (patches.stored_broadcasts, rotate),
    ],
)
def test_a_patch_shortens_a_step(patch, workload, compiled, race, report):
    times = race({"on": compiled(workload()), "off": compiled(workload(), without=patch)}, 1.0)
    report("speed-up", times["off"] / times["on"], ">= 1.05")


@pytest.mark.parametrize("patch", [patches.parallel_build])
def test_a_patch_shortens_a_compile(patch, compiled, once, report):
    def measure():
        compiled(rotate())  # The first compile also imports the compiler.
        seconds = {None: [], patch: []}
        for without in (None, patch, patch, None):
            start = time.perf_counter()
            compiled(many_leaves(rate=1 / time.time()), without)
            seconds[without].append(time.perf_counter() - start)
        return min(seconds[None]), min(seconds[patch])

    on, off = once(measure)
    report("on, s", on)
    report("off, s", off)
    report("speed-up", off / on, ">= 1.05")
