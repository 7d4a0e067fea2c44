import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import random, tree
from fnlab.methods import flow_matching_loss
from fnlab.models import Iris, IrisConfig
from fnlab.nn.convolutions import Conv3x3

SMALL = {"shape": (2, 7, 10), "text_length": 3, "vocab_size": 6, "width": 16, "heads": 2}


def model(**config):
    torch.manual_seed(0)
    params, apply = fnlab.functional(Iris(IrisConfig(**SMALL | config)))
    return tree.map(lambda p: p + 0.1 * torch.randn_like(p), params), apply


def batch():
    text = torch.tensor([[1, 2, 0], [3, 4, 5]])
    return {"x": torch.randn(2, 2, 7, 10), "condition": {"text": text, "mask": text > 0}}


@pytest.mark.parametrize(
    "config", [{}, {"conv_width": 8}, {"conv_width": 8, "patch_size": 3}, {"memory_size": 8}]
)
def test_only_real_words_count_and_examples_are_independent(config):
    (params, apply), (x, condition), t = model(**config), batch().values(), torch.rand(2)
    v = apply(params, x, t, condition)
    other = apply(params, x, t, condition | {"text": torch.tensor([[1, 2, 5], [3, 4, 1]])})
    assert v.shape == x.shape
    assert_close(other[0], v[0])
    assert not torch.allclose(other[1], v[1])


def test_iterations_share_weights_and_more_of_them_converge():
    (params, apply), (x, condition), t = model(), batch().values(), torch.rand(2)
    assert tree.size(model(num_iterations=9)[0]) == tree.size(params)
    v = [apply(params, x, t, condition, n) for n in (4, 8, 32, 64)]
    assert (v[3] - v[2]).norm() < (v[1] - v[0]).norm() / 4


def test_the_convolution_equals_a_product_with_each_neighbourhood():
    layer, x = Conv3x3(2, 5), torch.randn(3, 4, 6, 2)
    padded = torch.nn.functional.pad(x, (0, 0, 1, 1, 1, 1))
    around = [padded[:, i : i + 4, j : j + 6] for i in range(3) for j in range(3)]
    assert_close(layer(x), torch.cat(around, -1) @ layer.weight.T)


@pytest.mark.parametrize(("remat", "conv_width"), [(False, None), (True, None), (True, 8)])
def test_vmapped_and_traced_gradients_equal_plain_ones(remat, conv_width):
    params, plain = model(conv_width=conv_width)
    apply, inputs = model(remat=remat, conv_width=conv_width)[1], (batch(), random.key(0))
    expected = fnlab.grad(flow_matching_loss(plain), has_aux=True)(params, *inputs)[0]
    many = torch.func.vmap(fnlab.grad(flow_matching_loss(apply), has_aux=True), (0, None, None))
    assert_close(tree.unstack(fnlab.jit(many)(tree.stack([params] * 2), *inputs)[0])[1], expected)
