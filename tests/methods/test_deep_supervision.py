import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fnlab
from fnlab import optim, random, tree
from fnlab.methods import deep_supervision as ds
from fnlab.methods.deep_supervision.scores import stablemax_logits


class Cell(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.cell, self.head = nn.Linear(12, 8), nn.Linear(8, 3)
        self.halt = nn.Linear(8, values) if values else None

    def forward(self, h, batch):
        h = self.cell(torch.cat([h, batch["x"]], -1)).tanh()
        return self.head(h), h, self.halt and 4 * self.halt(h)


def setup(values=1, seed=0, per_token=False):
    torch.manual_seed(seed)
    module = Cell(values)
    params, apply = fnlab.functional(module)
    model = ds.Recurrence(apply, lambda b: torch.zeros(*b["x"].shape[:-1], 8), per_token)
    return module, params, model


def data(step, shape=(8,)):
    x = random.normal(random.key(step), (*shape, 4))
    return {"x": x, "y": x[..., :3].argmax(-1).where(x[..., 3] < 1, -1)}


def score(logits, batch):
    return ds.classification(logits, batch["y"])


def make_training(model, schedule, optimizer=None, **options):
    options = {"max_segments": 3, "example": data(0)} | options
    return ds.make_step(model, score, optimizer or optim.sgd(0.1), schedule=schedule, **options)


def run(step, state, steps):
    for i in steps:
        state = step(*state, data(i))[:2]
    return state


def test_accumulating_is_the_ordinary_loop():
    module, params, model = setup(values=0)
    init, step = make_training(
        model, "accumulate", optim.chain(optim.clip_by_global_norm(0.5), optim.sgd(1))
    )
    batch, h = data(1), torch.zeros(8, 8)
    for _ in range(3):
        logits, h, _ = module(h.detach(), batch)
        F.cross_entropy(logits, batch["y"], ignore_index=-1).backward()
    nn.utils.clip_grad_norm_(module.parameters(), 0.5)
    new, _, metrics = fnlab.jit(step)(params, init(params, random.key(0)), batch)
    torch.testing.assert_close(new, {n: p - p.grad for n, p in module.named_parameters()})
    assert metrics["depth"] == 3


def test_updating_per_segment_is_the_ordinary_loop_with_refills():
    module, params, model = setup()
    init, step = make_training(model, "per_segment", exploration=0)
    sgd, slots = torch.optim.SGD(module.parameters(), 0.1), data(0)
    h, depth, done, refills = torch.zeros(8, 8), torch.zeros(8), torch.ones(8, dtype=bool), set()
    for i in range(7):
        h[done], depth[done] = 0, 0
        for name in slots:
            slots[name][done] = data(i)[name][done]
        logits, h, halt = module(h, slots)
        real, right = slots["y"] >= 0, (logits.argmax(1) == slots["y"]).float()
        loss = F.cross_entropy(logits, slots["y"], ignore_index=-1)
        sgd.zero_grad()
        (loss + 0.5 * F.binary_cross_entropy_with_logits(halt[real, 0], right[real])).backward()
        sgd.step()
        h, depth = h.detach().clone(), depth + 1
        done = (halt[:, 0] > 0) | (depth == 3) | ~real
        refills.add(int(done.sum()))
    assert refills - {0, 8}
    new, _ = run(fnlab.jit(step), (params, init(params, random.key(0))), range(7))
    torch.testing.assert_close(new, dict(module.named_parameters()))


@pytest.mark.parametrize("schedule", ["accumulate", "per_segment"])
@pytest.mark.parametrize("values", [1, 2])
def test_vmapped_micro_batched_and_resumed_steps_match(schedule, values, tmp_path):
    model = setup(values)[2]
    init, step = make_training(model, schedule, exploration=0)
    states = [(p := setup(values, s)[1], init(p, random.key(s))) for s in range(2)]
    alone = [run(step, state, range(4)) for state in states]
    many = fnlab.jit(torch.func.vmap(step, in_dims=(0, 0, None)))
    torch.testing.assert_close(run(many, tree.stack(states), range(4)), tree.stack(alone))
    cut = fnlab.jit(make_training(model, schedule, exploration=0, accum=2)[1])
    torch.testing.assert_close(run(cut, states[0], range(4)), alone[0])
    fnlab.save(tmp_path / "s", run(step, states[0], range(2)))
    resumed = run(step, fnlab.load(tmp_path / "s"), range(2, 4))
    torch.testing.assert_close(resumed, alone[0], rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["accumulate", "per_segment"])
def test_a_batch_of_padding_changes_nothing(schedule):
    _, params, model = setup(2)
    init, step = make_training(model, schedule)
    batch = data(0) | {"y": torch.full((8,), -1)}
    new, _, metrics = step(params, init(params, random.key(0)), batch)
    assert all(x.isfinite() for x in metrics.values()) and metrics["skipped"] == 0
    torch.testing.assert_close(new, params)


def test_exploring_examples_go_on_although_they_want_to_halt():
    _, params, model = setup()
    params["halt.bias"] += 100
    depths = []
    for share in (0, 1):
        init, step = make_training(model, "accumulate", exploration=share)
        depths.append(step(params, init(params, random.key(0)), data(0))[2]["depth"])
    assert depths[0] == 1 and 2 <= depths[1] <= 3


@pytest.mark.parametrize("values", [1, 2])
def test_halting_learns_when_the_answer_is_there(values):
    """An example's answer can be read only once its own count of segments has passed."""

    def segment(params, count, batch):
        ready = (count + 1 >= batch["wait"]).float()[:, None]
        logits = F.one_hot(batch["y"], 2) * (2 * ready - 1)
        return logits, count + 1, ready * params["ready"] + (1 - ready) * params["waiting"]

    batch = {"wait": torch.arange(16) % 4 + 1, "y": torch.arange(16) % 2}
    model = ds.Recurrence(segment, lambda b: torch.zeros(len(b["y"])))
    params = {name: -torch.ones(values) for name in ("ready", "waiting")}
    init, step = make_training(
        model, "per_segment", optim.adamw(0.2), max_segments=6, example=batch
    )
    state, step = (params, init(params, random.key(0))), fnlab.jit(step)
    for _ in range(200):
        state = step(*state, batch)[:2]
    assert torch.equal(ds.Solver(model)(state[0], batch, 6).depth, batch["wait"])


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("slots", [1, 4, 64])
def test_halted_examples_leave_and_answers_do_not_depend_on_the_slots(per_token, slots):
    _, params, model = setup(seed=3, per_token=per_token)
    batch, sizes = data(5, (30, 2) if per_token else (30,)), []
    state, expected = model.slots(batch), 0
    for _ in range(5):
        going, (result, state) = state["going"], model.advance(params, state, 5)
        expected = result.output.where(going[..., None], expected)

    def counting(params, carry, batch):
        sizes.append(len(carry))
        return model.segment(params, carry, batch)

    counted = ds.Recurrence(counting, model.start, per_token)
    answer = ds.Solver(counted, slots=slots)(params, batch, 5)
    torch.testing.assert_close((answer.output, answer.depth), (expected, state["depth"]))
    assert sum(sizes) == answer.depth.reshape(30, -1).amax(1).sum() < 30 * 5
    torch.testing.assert_close(batch, data(5, batch["y"].shape))
    torch.testing.assert_close(
        ds.Solver(model, slots=slots, compile=True)(params, batch, 5), answer
    )
    assert (ds.Solver(model)(params, batch, 5, halting=False).depth == 5).all()


def test_stablemax_is_its_definition_and_has_a_slope_at_zero():
    x = torch.tensor([-30.0, -1, 0, 2, 1e6], requires_grad=True)
    s = torch.where(x < 0, 1 / (1 - x), x + 1)
    torch.testing.assert_close(stablemax_logits(x).softmax(0), s / s.sum())
    assert torch.autograd.grad(stablemax_logits(x)[2], x)[0][2] == 1


def test_a_wrong_segment_is_named():
    params, start = {"w": torch.zeros(())}, lambda batch: torch.zeros(8, 2)
    for segment, message in [
        (lambda p, c, b: c, "must return"),
        (lambda p, c, b: (c, c, c[:, 0]), r"halting values must be \[8, 1\]"),
        (lambda p, c, b: (c, c[:4]), "the carry that a segment returns"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds.Solver(ds.Recurrence(segment, start))(params, data(0), 2)


def test_slots_refuse_a_batch_of_another_size():
    _, params, model = setup()
    init, step = make_training(model, "per_segment")
    with pytest.raises(ValueError, match="must be like example="):
        step(params, init(params, random.key(0)), data(0, (1,)))


def test_the_surest_answer_is_that_of_the_highest_halt_logit():
    def segment(params, depth, logits):
        return depth + 1, depth + 1, logits.gather(1, depth.long())

    model = ds.Recurrence(segment, start=lambda logits: torch.zeros(len(logits), 1))
    logits = torch.tensor([[-1.0, -3, -2], [-3, -1, -2], [-1, -2, 1], [1, 2, 3], [-3, -2, -1]])
    answer = ds.Solver(model, slots=2, surest=True)({"p": torch.zeros(1)}, logits, 3)
    assert answer.output.flatten().tolist() == [1, 2, 3, 1, 3]
    assert answer.depth.tolist() == [3, 3, 3, 1, 3]


def test_with_q_values_the_segment_that_halts_is_the_surest():
    def segment(params, depth, values):
        return depth + 1, depth + 1, values[:, int(depth)]

    model = ds.Recurrence(segment, start=lambda values: torch.zeros(1, 1))
    values = torch.tensor([[[2.0, 3], [1, 0]]])
    assert ds.Solver(model, surest=True)({"p": torch.zeros(1)}, values, 5).output == 2


def test_restarts_free_a_stuck_example_whatever_its_slot():
    def segment(params, carry, bar):  # The carry never changes, and halts if it is above the bar.
        return carry["h"], carry, carry["h"] - bar

    def start(bar):
        return {"h": torch.zeros_like(bar), "ids": torch.zeros_like(bar).long()}

    def solve(bars, halting=True, **settings):
        return ds.Solver(ds.Recurrence(segment, start), **settings)(params, bars, 90, halting)

    params, bars = {"p": torch.zeros(1)}, torch.tensor([[-1.0], [0.05], [0.4], [9], [0.2]])
    assert solve(bars).depth.tolist() == [1, 90, 90, 90, 90]
    answer = solve(bars, slots=2, restart_every=3)
    assert (answer.output > bars).flatten().tolist() == [True, True, True, False, True]
    assert (answer.depth % 3).tolist() == [1, 1, 1, 0, 1]
    flipped = solve(bars.flip(0), slots=5, restart_every=3)
    assert torch.equal(flipped.output.flip(0), answer.output)
    assert not solve(bars, halting=False, restart_every=3).output.any()
    with pytest.raises(ValueError, match="needs a halting value"):
        ds.Solver(ds.Recurrence(lambda *x: segment(*x)[:2], start), restart_every=3)(
            params, bars, 9
        )
    with pytest.raises(ValueError, match="halts per token"):
        ds.Solver(ds.Recurrence(segment, start, per_token=True), restart_every=3)
