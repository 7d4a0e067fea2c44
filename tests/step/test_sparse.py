import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree


def stepper(rule, rows=lambda batch: {"table": batch[0]}):
    def loss_fn(params, batch, key):
        return (batch[1] * F.embedding(batch[0], params["table"])).sin().sum(), {}

    return fnlab.make_step(loss_fn, optim.on_rows(rule), gradient=fnlab.touched_rows(rows))


@pytest.mark.compiled
def test_adam_on_rows_matches_sparse_adam_in_place_and_skips_a_bad_step():
    table = torch.nn.Embedding(1000, 4, sparse=True)
    params, reference = (
        {"table": table.weight.detach().clone()},
        torch.optim.SparseAdam(table.parameters(), 0.1, eps=1e-12),
    )
    init, step = stepper(optim.adamw(0.1, eps=1e-12, weight_decay=0))
    state, fast, address = (
        init(params, random.key(0)),
        fnlab.jit(step, donate=(0, 1)),
        params["table"].data_ptr(),
    )
    for ids in torch.randint(12, (6, 2, 5)):
        params, state, _ = fast(params, state, (ids, torch.tensor(1.0)))
        params, state, metrics = fast(params, state, (ids, torch.tensor(torch.nan)))
        reference.zero_grad()
        table(ids).sin().sum().backward()
        reference.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        fast(params, state, (ids, torch.tensor(torch.nan)))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < params["table"].nbytes
    assert_close(params["table"], table.weight.detach(), atol=1e-4, rtol=0)
    assert (params["table"].data_ptr(), metrics["skipped"]) == (address, 1)


def test_a_row_that_was_not_listed_is_never_read_as_another():
    params = {"table": torch.randn(9, 2)}
    init, step = stepper(optim.sgd(0.1), lambda batch: {"table": batch[0][:1]})
    assert step(params, init(params, random.key(0)), (torch.tensor([3, 4]), 1.0))[2]["skipped"]


def test_sinkhorn_balances_rows_and_columns_and_leaves_empty_rows():
    grads = torch.randn(30, 8) * torch.rand(30, 1).add(0.1) * torch.rand(8).add(0.1)
    balanced = optim.scale_by_sinkhorn(20).update(grads, (), None)[0]
    for axis in (0, 1):
        assert_close(
            balanced.square().mean(axis), torch.ones(grads.shape[1 - axis]), atol=1e-3, rtol=0
        )
    grads[3] = 0
    assert tree.leaves(optim.scale_by_sinkhorn().update(grads, (), None))[0][3].abs().sum() == 0


def test_a_padding_row_gets_no_gradient():
    params, apply = fnlab.functional(torch.nn.Embedding(5, 2, padding_idx=0))
    init, step = fnlab.make_step(
        lambda p, ids, key: (apply(p, ids).sum(), {}),
        optim.on_rows(optim.sgd(1.0)),
        gradient=fnlab.touched_rows(lambda ids: {"weight": ids}),
    )
    new = step(params, init(params, random.key(0)), torch.tensor([0, 2, 2]))[0]
    assert_close((params["weight"] - new["weight"])[:, 0], torch.tensor([0.0, 0, 2, 0, 0]))


@pytest.mark.parametrize(
    "read",
    [
        lambda table, ids: torch.nn.functional.embedding(ids, table) @ table.T,
        lambda table, ids: table[ids],
        lambda table, ids: torch.cat([table, table]),
        lambda table, ids: torch.nn.functional.embedding_bag(ids[None], table),
    ],
)
def test_a_table_that_is_read_in_another_way_is_refused(read):
    params = {"table": torch.randn(5, 2)}
    init, step = fnlab.make_step(
        lambda p, ids, key: (read(p["table"], ids).sum(), {}),
        optim.on_rows(optim.sgd(1.0)),
        gradient=fnlab.touched_rows(lambda ids: {"table": ids}),
    )
    with pytest.raises(ValueError, match="lose the gradient of table"):
        step(params, init(params, random.key(0)), torch.tensor([0, 2]))
