"""The two schedules of deep supervision, as parts of fnlab's one step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import keyed, random, tree
from fnlab.core.knobs import knob
from fnlab.core.scan import Sum, scan
from fnlab.core.tree import Tree
from fnlab.methods.deep_supervision.scores import Score, Scorer
from fnlab.methods.deep_supervision.segments import Recurrence, choose, leading, per_example
from fnlab.optim.base import Transform, require
from fnlab.step import make_step as steps
from fnlab.step.gradients import (
    PER_EXAMPLE,
    Gradient,
    Metrics,
    Objective,
    accumulate,
    backprop,
    weighted,
)

SCHEDULES = ("accumulate", "per_segment")
DISCOUNT = 0.98  # Without one, going on would never be worse than halting.


def make_step(
    model: Recurrence,
    score: Scorer,
    optimizer: Transform,
    *,
    max_segments: int,
    schedule: str = "accumulate",
    example: Tree = None,
    exploration: float = 0.1,
    halt_weight: float = 0.5,
    accum: int = 1,
    model_state: Tree = None,
    gradient: Gradient = backprop,
    precision: str = "auto",
) -> tuple[steps.Init, steps.Step]:
    """`fnlab.make_step` with a loss at every segment, and no gradient between segments.

    Args:
        score: `(output, batch) -> Score`.
        schedule: `"accumulate"` sums the gradients of a batch's segments, and updates once.
            `"per_segment"` updates after each, and a slot whose example has halted takes the one
            at its place in the step's batch. The slots are kept in `opt_state["model"]`.
        example: Any batch, for the slots' shapes. `"per_segment"` needs it.
        exploration: The share of examples that may not halt before a random segment.
        halt_weight: Of the halting loss.
        accum: Micro-batches that a batch is cut into.
        model_state: A dict that each segment updates, such as `apply.state`. It is kept in
            `opt_state["model"]`.
        gradient: How a segment's gradient is computed, as in `fnlab.make_step`.
    """
    require(schedule in SCHEDULES, "the schedule", " or ".join(SCHEDULES), schedule)
    require(max_segments >= 1, "max_segments", "at least 1", max_segments)
    require(0 <= exploration <= 1, "exploration", "from 0 to 1", exploration)
    refills = schedule == "per_segment"
    if refills and example is None:
        raise ValueError("the schedule per_segment needs example=, a batch for the slots' shapes")

    def fresh(batch: Tree, key: Tensor) -> dict[str, Any]:
        slots = model.slots(batch)
        explores, depth = random.split(key)
        least = random.randint(depth, 2, max(3, max_segments + 1), slots["going"].shape[:1])
        return slots | {
            "least": least
            * random.bernoulli(explores, knob("exploration", exploration), least.shape)
        }

    def loss_fn(
        params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tensor, Metrics, Tree]:
        slots, (refill, noise) = state[PER_EXAMPLE], random.split(key)
        if refills:
            tree.check_like(batch, slots["batch"], "the batch, which must be like example=,")
            slots = choose(per_example(slots["going"]).any(1), slots, fresh(batch, refill))
        own = None if model_state is None else _without_slots(state)
        result, own = model.run(params, slots["carry"], slots["batch"], noise, own)
        (output, _, halt), after = result, model.after(result, slots, max_segments)
        losses, right, counts = _by_unit(Score(*score(output, slots["batch"])), slots["going"])
        weight = counts.sum()

        def mean(x: Tensor) -> Tensor:
            return (x * counts).sum() / weight.clamp_min(1)

        loss, depth = losses.sum() / weight.clamp_min(1), after["depth"]
        metrics = {"weight": weight, "accuracy": mean(right), "depth": mean(depth)}
        if halt is not None:
            targets = [right]
            if halt.shape[-1] == 2:
                targets.append(_value_of_going_on(model, params, own, after, max_segments))
            misses = F.softplus(halt.float()) - halt * torch.stack(targets, -1)
            metrics |= {"task_loss": loss, "halt_loss": mean(misses.sum(-1))}
            loss = loss + knob("halt_weight", halt_weight) * metrics["halt_loss"]
        explores = depth < leading(slots["least"].clamp_max(max_segments), depth)
        going = (after["going"] | explores) & (counts > 0)
        return loss, metrics, {**(own or {}), PER_EXAMPLE: after | {"going": going}}

    def over_segments(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        def body(state: Tree, key: Tensor) -> tuple[Tree, Tree]:
            grads, metrics, state = gradient(objective, params, batch, key, state)
            weight = metrics.pop("weight")
            # What is not a float, such as the index of `Rows`, is the same in every segment.
            totals = tree.map(
                lambda g: Sum(weighted(g, weight)) if g.is_floating_point() else g, grads
            )
            return state, (totals, Sum(weighted(metrics, weight)), weight)

        first, rest = random.split(key)
        start = {**(state or {}), PER_EXAMPLE: fresh(batch, first)}
        end, (grads, metrics, weights) = scan(body, start, random.split(rest, max_segments))
        targets, total = weights[0].clamp_min(1), weights.sum().clamp_min(1)
        metrics = tree.map(lambda x: x / total, metrics) | {"depth": total / targets}
        grads = tree.map(lambda g: g / targets if g.is_floating_point() else g[0], grads)
        return grads, metrics | {"weight": weights[0]}, _without_slots(end) or state

    state: Tree = () if model_state is None else dict(model_state)
    if refills:
        empty = fresh(tree.map(torch.as_tensor, example), random.key(0))
        state = {**(model_state or {}), PER_EXAMPLE: tree.zeros_like(empty)}
    whole = accumulate(accum, gradient if refills else over_segments)
    return steps.make_step(
        loss_fn, optimizer, model_state=state, gradient=whole, precision=precision
    )


def _without_slots(state: dict[str, Tree]) -> dict[str, Tree]:
    return {name: x for name, x in state.items() if name != PER_EXAMPLE}


def _by_unit(score: Score, going: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of each unit that is going: its total loss, whether all of it is right, and its targets."""
    real = leading(going, score.losses).expand(score.losses.shape)
    real = real if score.real is None else real & score.real
    losses, wrong, counts = (
        x.reshape(*going.shape, -1).sum(-1)
        for x in (score.losses.where(real, 0), (real & ~score.correct).float(), real.float())
    )
    return losses, (wrong == 0).float(), counts


def _value_of_going_on(
    model: Recurrence, params: Tree, state: Tree, slots: Tree, max_segments: int
) -> Tensor:
    """Q-learning's target, from one more segment."""
    with torch.no_grad(), keyed.keyed(None, dropout="off"):
        halt = model.run(params, slots["carry"], slots["batch"], state=state)[0].halt
    assert halt is not None
    best = torch.where(slots["depth"] + 1 >= max_segments, halt[..., 0], halt.amax(-1))
    return DISCOUNT * best.detach().float().sigmoid()
