"""Times a workload with and without each patch to Inductor. Delete a patch that gains under 5%."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fnlab
from fnlab.compile.private import patches


class Workload(NamedTuple):
    fn: Callable
    args: tuple
    donate: tuple[int, ...] = ()


def decode():
    """One token through the linear layers of a small transformer."""

    def fn(x, weights):
        for up, down in weights:
            x = F.linear(F.linear(x, up).relu(), down).tanh()
        return x

    weights = [(torch.randn(512, 128), torch.randn(128, 512)) for _ in range(4)]
    return Workload(fn, (torch.randn(1, 128), weights))


def write_one_row():
    """A token's keys written into a cache."""
    args = torch.zeros(4, 1024, 64), torch.tensor([3]), torch.randn(4, 1, 64)
    return Workload(
        lambda cache, position, row: cache.index_copy(1, position, row), args, donate=(0,)
    )


def rotary_embeddings():
    """Queries and keys are rotated by one table of sines, which every head and example shares."""

    def fn(queries, keys, frequencies):
        angles = torch.arange(queries.shape[-2])[:, None] * frequencies  # (length, head_dim / 2)
        cos, sin = angles.cos(), angles.sin()

        def rotate(x):  # (batch, heads, length, head_dim)
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        return rotate(queries), rotate(keys)

    queries, keys = torch.randn(8, 4, 128, 32), torch.randn(8, 4, 128, 32)
    return Workload(fn, (queries, keys, 10_000 ** -torch.linspace(0, 1, 16)))


def max_pooling():
    """The gradient of a convolution that is followed by max pooling."""

    def loss(weight, images):
        return F.max_pool2d(F.conv2d(images, weight, padding=1).relu(), 2).square().mean()

    return Workload(fnlab.grad(loss), (torch.randn(32, 8, 3, 3), torch.randn(32, 8, 32, 32)))


@pytest.fixture
def compiled(monkeypatch, tmp_path_factory):
    """Compiles a workload with an empty cache, leaving out one patch or none."""

    def build(workload, without=None):
        fn, args, donate = workload
        with monkeypatch.context() as change:
            change.setenv("FNLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
            change.setenv("FNLAB_JIT", "on")
            kept = [patch for patch in patches.FOR_CPU if patch is not without]
            change.setattr(patches, "FOR_CPU", kept)
            variant = fnlab.jit(fn, donate=donate).variant(args, {})
        run, tensors = variant.runner(), fnlab.tree.leaves(args)
        return lambda: run(tensors)

    return build


@pytest.mark.parametrize(
    ("patch", "workload"),
    [
        (patches.one_row_products, decode),
        (patches.puts_in_place, write_one_row),
        (patches.stored_broadcasts, rotary_embeddings),
        (patches.native_pool_gradients, max_pooling),
    ],
)
def test_a_patch_shortens_a_step(patch, workload, compiled, race, report):
    times = race({"on": compiled(workload()), "off": compiled(workload(), without=patch)}, 1.0)
    report("speed-up", times["off"] / times["on"], ">= 1.05")
