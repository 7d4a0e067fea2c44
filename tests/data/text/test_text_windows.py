import numpy as np
import pytest
import torch

from fnlab.data.text.windows import random_windows, scoring_windows

TOKENS = np.arange(1003, dtype=np.uint16)


def test_a_batch_depends_only_on_seed_and_step():
    batch = random_windows(TOKENS, 8, 4, seed=0)
    steps = [0, 5000, 1, 10**9, 1024]
    batches = [batch(step) for step in steps]
    for step, rows in zip(steps, batches, strict=True):
        assert (rows.shape, rows.dtype) == ((4, 9), torch.int64)
        assert (rows.diff() == 1).all()
        assert torch.equal(rows, random_windows(TOKENS, 8, 4, seed=0)(step))
        assert not torch.equal(rows, random_windows(TOKENS, 8, 4, seed=-1)(step))


def test_an_epoch_visits_each_window_once_in_a_fresh_order():
    batch = random_windows(TOKENS, 10, 7, seed=3)
    epochs = torch.cat([batch(step) for step in range(99 * 10)])[:, 0].reshape(70, 99)
    starts, orders = epochs.sort()
    assert (starts.diff() == 10).all()
    assert len(orders.unique(dim=0)) == 70
    assert (starts.min(), starts.max()) == (0, len(TOKENS) - 11)
    assert abs(np.corrcoef(orders[:, 1:].ravel(), orders[:, :-1].ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("size", [9, 10, 16, 17, 24, 25])
def test_tiny_corpora_reach_both_ends(size):
    rows = torch.cat(list(map(random_windows(TOKENS[:size], 8, 1, seed=0), range(200))))
    assert rows.unique().tolist() == list(range(size))


def test_shuffling_takes_no_memory():
    tokens = np.broadcast_to(np.uint8(7), 10**13)
    assert (random_windows(tokens, 8, 4, seed=0)(10**10) == 7).all()


def targets(batches):
    rows = torch.stack(list(batches))
    assert (rows.shape[1:], rows.dtype) == ((4, 9), torch.int64)
    real = rows[..., 1:] != -1
    assert (rows.diff()[real] == 1).all()
    return rows[..., 1:][real].tolist()


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("size", [2, 9, 10, 33, 34, 1003])
def test_scoring_covers_each_target_once(size, spread):
    for cap in (None, 5000):
        assert targets(scoring_windows(TOKENS[:size], 8, 4, cap, spread)) == list(range(1, size))


@pytest.mark.parametrize("cap", [1, 8, 100, 1001])
def test_scoring_with_a_cap(cap):
    assert targets(scoring_windows(TOKENS, 8, 4, cap)) == list(range(1, cap + 1))
    spread = targets(scoring_windows(TOKENS, 8, 4, cap, spread=True))
    assert len(set(spread)) == len(spread) == cap
    assert cap <= 8 or spread[-1] > 900


def test_bad_sizes():
    with pytest.raises(ValueError, match="at least 9 tokens"):
        random_windows(TOKENS[:8], 8, 4, seed=0)
    with pytest.raises(ValueError, match="at least 2 tokens"):
        scoring_windows(TOKENS[:1], 8, 4)
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        random_windows(TOKENS, 8, 0, seed=0)
