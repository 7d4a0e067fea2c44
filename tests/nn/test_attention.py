"""The unfused attention equals torch's fused kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap
from torch.testing import assert_close

import fnlab
from fnlab.core import keyed
from fnlab.nn.attention import attention


def mask_with_an_empty_row(*batch):
    mask = torch.rand(*batch, 3, 5) < 0.7
    mask[..., 1, :] = False
    return mask


# The shapes of the queries' and the keys' leading axes, and the other arguments.
CASES = {
    "no_heads": lambda: ((), (), {"is_causal": True}),
    "scale": lambda: ((2,), (2,), {"scale": 0.3, "attn_mask": mask_with_an_empty_row()}),
    "grouped": lambda: ((2, 4), (2, 2), {"enable_gqa": True, "is_causal": True}),
    "mask_for_each_head": lambda: (
        (2, 4),
        (2, 2),
        {"enable_gqa": True, "attn_mask": mask_with_an_empty_row(2, 4)},
    ),
    "bias": lambda: (
        (2, 2, 2),
        (2, 2, 1),
        {"attn_mask": torch.randn(3, 5).where(mask_with_an_empty_row(), -math.inf)},
    ),
    "shared_queries": lambda: ((1, 1), (2, 3), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_modules_attention_under_vmap_equals_torchs(name):
    queries, keys, options = CASES[name]()
    inputs = torch.randn(*queries, 3, 4), torch.randn(*keys, 5, 4), torch.randn(*keys, 5, 6)

    def loss(inputs):
        output = F.scaled_dot_product_attention(*inputs, **options)
        return output.sin().sum(), output

    gradient = fnlab.grad(loss, has_aux=True)
    with keyed.keyed(fnlab.random.key(0)):
        ours = vmap(gradient)(fnlab.tree.stack([inputs] * 2))
    assert_close(fnlab.tree.unstack(ours)[1], gradient(inputs))


@pytest.mark.parametrize("num_queries", [1, 3])
def test_several_sources_are_attended_to_as_one(num_queries):
    q, mask = torch.randn(2, 4, num_queries, 8), torch.arange(7).view(1, 1, 1, 7) != 2
    keys, values = ([torch.randn(2, 2, length, 8) for length in (3, 4)] for _ in range(2))
    expected = F.scaled_dot_product_attention(
        q, torch.cat(keys, 2), torch.cat(values, 2), mask, enable_gqa=True
    )
    assert_close(attention(q, keys, values, mask), expected)
    assert_close(fnlab.jit(attention)(q, keys, values, mask), expected)
