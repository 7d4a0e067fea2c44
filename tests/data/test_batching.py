import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from fnlab.data import batches


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(0, 2**63))
def test_each_epoch_holds_each_row_once_whatever_was_drawn_before(count, size, seed):
    size, arrays = min(size, count), {"a": np.arange(count), "b": 2 * torch.arange(count)}
    draw = batches(arrays, size, seed)
    drawn = [draw(step) for step in range(count)]
    rows = torch.cat([batch["a"] for batch in drawn]).reshape(size, count)
    assert (rows.sort().values == torch.arange(count)).all()
    assert all(torch.equal(2 * batch["a"], batch["b"]) for batch in drawn)
    assert torch.equal(batches(arrays, size, seed)(count - 1)["a"], drawn[-1]["a"])


def test_refusals():
    with pytest.raises(ValueError, match="only 3 examples"):
        batches(np.zeros(3), 4)
    with pytest.raises(ValueError, match="one length"):
        batches([np.zeros(3), np.zeros(4)], 2)
