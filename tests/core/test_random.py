import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import fnlab
from fnlab import random


def test_splitmix64_published_vector():
    # The reference implementation's first outputs for the seed 1234567.
    expected = [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
        4593380528125082431,
        16408922859458223821,
    ]
    assert [x % 2**64 for x in random.bits(random.key(1234567), (5,)).tolist()] == expected


def test_fold_in_is_a_position_of_split():
    key = random.key(-5)
    keys = random.split(key, 4)
    assert_close(random.fold_in(key, 3), keys[3])
    assert_close(random.fold_in(key, torch.tensor(2)), keys[2])


@pytest.mark.parametrize(("draw", "law"), [(random.uniform, "uniform"), (random.normal, "norm")])
def test_distributions_within_and_across_keys(draw, law):
    within = draw(random.key(0), (50_000,))
    across = torch.func.vmap(draw)(random.split(random.key(1), 50_000))
    for sample in (within, across):
        assert stats.kstest(sample, law).pvalue > 1e-3
        assert abs(stats.pearsonr(sample[1:], sample[:-1]).statistic) < 0.02


def test_discrete_draws():
    key, p = random.key(0), torch.tensor([0.1, 0.0, 0.6, 0.3])
    counts = random.categorical(key, p.log().expand(20_000, 4)).bincount()
    assert_close(counts / 20_000, p, atol=0.01, rtol=0)
    assert counts[1] == 0
    assert stats.chisquare((random.randint(key, -2, 5, (7000,)) + 2).bincount()).pvalue > 1e-3
    assert random.permutation(key, 50).sort().values.tolist() == list(range(50))
    assert random.bernoulli(key, 0.2, (20_000,)).float().mean() == pytest.approx(0.2, abs=0.01)


@pytest.mark.compiled
def test_vmapped_and_compiled_bits_equal_looped_ones():
    def draws(key):
        return [random.bits(random.split(key)[1], (n,)) for n in (1, 3, 37, 5000)]

    keys = random.split(random.key(7), 3)
    expected = fnlab.tree.stack([draws(key) for key in keys])
    assert_close(fnlab.jit(torch.func.vmap(draws))(keys), expected)


def test_a_seed_is_not_a_key():
    with pytest.raises(ValueError, match="expected one key"):
        random.normal(0, (2,))
