"""Deep supervision with keys, model state and other gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random
from fnlab.methods import deep_supervision as ds

BATCH = {"x": torch.arange(12) % 5, "y": torch.arange(12) % 2}
schedules = pytest.mark.parametrize("schedule", ["accumulate", "per_segment"])


class Cell(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.table, self.middle, self.head = nn.Embedding(9, 4), middle, nn.Linear(4, 2)

    def forward(self, carry, batch):
        h = self.middle(self.table(batch["x"]) + carry)
        return self.head(h), h, None


def start(batch):
    return torch.zeros(len(batch["x"]), 4)


def trained(segment, params, schedule, seed=0, optimizer=None, **options):
    init, step = ds.make_step(
        ds.Recurrence(segment, start),
        lambda logits, batch: ds.classification(logits, batch["y"]),
        optimizer or optim.sgd(0.1),
        max_segments=2,
        schedule=schedule,
        example=BATCH,
        **options,
    )
    return fnlab.jit(step)(params, init(params, random.key(seed)), BATCH)[:2]


@schedules
@pytest.mark.parametrize("wrapped", [False, True])
def test_dropout_follows_the_key_in_training_and_is_off_in_inference(schedule, wrapped):
    module = Cell(nn.Dropout(0.5))
    params, apply = fnlab.functional(module)
    segment = (lambda params, carry, batch: apply(params, carry, batch)) if wrapped else apply
    first, again, other = (trained(segment, params, schedule, seed)[0] for seed in (0, 0, 1))
    assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["head.weight"], other["head.weight"])
    answer = ds.Solver(ds.Recurrence(segment, start))(params, BATCH, 1)
    assert_close(answer.output, module.eval()(start(BATCH), BATCH)[0])


@schedules
def test_model_state_goes_from_segment_to_segment_and_into_inference(schedule):
    plain = Cell(nn.BatchNorm1d(4))
    params, apply = fnlab.functional(copy.deepcopy(plain))
    params, opt_state = trained(apply, params, schedule, model_state=apply.state)
    carry, sgd = start(BATCH), torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2 if schedule == "accumulate" else 1):
        logits, carry, _ = plain(carry.detach(), BATCH)
        F.cross_entropy(logits, BATCH["y"]).backward()
    sgd.step()
    solver = ds.Solver(ds.Recurrence(apply, start), state=opt_state["model"])
    assert_close(solver(params, BATCH, 1).output, plain.eval()(start(BATCH), BATCH)[0])
    assert_close(apply.write_back(params, opt_state["model"]).state_dict(), plain.state_dict())


@schedules
@pytest.mark.parametrize("sparse", [False, True])
def test_another_gradient_part_gives_the_same_step(schedule, sparse):
    params, apply = fnlab.functional(Cell(nn.Tanh()))
    rows = fnlab.touched_rows(lambda batch: {"table.weight": batch["x"]})
    options = {"gradient": rows if sparse else fnlab.accumulate(3)}
    ours = trained(apply, params, schedule, optimizer=optim.on_rows(optim.sgd(0.1)), **options)
    assert_close(ours[0], trained(apply, params, schedule)[0])


def test_touched_rows_follow_the_examples_in_the_slots():
    params, apply = fnlab.functional(Cell(nn.Tanh()))

    def two_steps(optimizer, **options):
        init, step = ds.make_step(
            ds.Recurrence(apply, start),
            lambda logits, batch: ds.classification(logits, batch["y"]),
            optimizer,
            max_segments=2,
            schedule="per_segment",
            example=BATCH,
            **options,
        )
        state = step(params, init(params, random.key(0)), BATCH)[:2]
        return step(*state, BATCH | {"x": BATCH["x"] % 4 + 5})[0]

    rows = fnlab.touched_rows(lambda batch: {"table.weight": batch["x"]})
    sparse = two_steps(optim.on_rows(optim.sgd(0.1)), gradient=rows)
    assert_close(sparse, two_steps(optim.sgd(0.1)))


@schedules
def test_a_random_first_carry_follows_the_key(schedule):
    params, apply = fnlab.functional(Cell(nn.Tanh()))
    init, step = ds.make_step(
        ds.Recurrence(apply, lambda batch: torch.randn(len(batch["x"]), 4)),
        lambda logits, batch: ds.classification(logits, batch["y"]),
        optim.sgd(0.1),
        max_segments=2,
        schedule=schedule,
        example=BATCH,
    )
    first, again, other = (
        run(params, init(params, random.key(seed)), BATCH)[2]["loss"]
        for run, seed in [(step, 0), (fnlab.jit(step), 0), (step, 1)]
    )
    assert_close(first, again)
    assert first != other


def test_inference_through_a_wrapper_never_uses_the_statistics_of_the_batch():
    module = Cell(nn.BatchNorm1d(4))
    params, apply = fnlab.functional(module)

    def solve(segment):
        return ds.Solver(ds.Recurrence(segment, start), state=apply.state)(params, BATCH, 1).output

    output = solve(lambda *args, **kwargs: apply(*args, **kwargs))
    with pytest.raises(ValueError, match="train=None"):
        solve(lambda params, carry, batch, state: apply(params, carry, batch, state=state))
    assert_close(output, module.eval()(start(BATCH), BATCH)[0])
