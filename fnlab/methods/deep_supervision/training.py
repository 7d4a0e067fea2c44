"""The two schedules of deep supervision, as parts of fnlab's one step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import keyed, random, tree
from fnlab.core.knobs import knob
from fnlab.core.ranges import require_at_least, require_probability
from fnlab.core.scan import Sum, scan
from fnlab.core.tree import Tree
from fnlab.methods.deep_supervision.scores import Score, Scorer
from fnlab.methods.deep_supervision.segments import Recurrence, choose, leading, per_example
from fnlab.optim.base import Transform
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
DISCOUNT = 0.98  # Of Q-learning. Without it, continuing would never be worse than halting.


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
    """Make a training step with a loss at every segment, and no gradient between segments.

    Args:
        model: The recurrence.
        score: `(output, batch) -> Score`, which gives each target's loss and whether it is correct.
        optimizer: Any `(init, update)` pair.
        max_segments: The most segments that an example runs.
        schedule: `"accumulate"` runs all of a batch's segments in one step, sums their gradients
            and updates once. `"per_segment"` runs one segment a step. Its examples stay in slots in
            `opt_state["model"]`, and when one halts, the example at the same position in the step's
            batch takes its slot.
        example: Any batch, which gives the slots their shapes. `"per_segment"` needs it.
        exploration: The fraction of examples that may not halt before a random segment.
        halt_weight: The weight of the halting loss, relative to the task's loss.
        accum: The number of micro-batches that a batch is split into.
        model_state: A dict that each segment updates, such as `apply.state`. It is kept in
            `opt_state["model"]`.
        gradient: How a segment's gradient is computed, as in `fnlab.make_step`.
        precision: As in `fnlab.make_step`.

    Returns:
        `init(params, key)` and `step(params, opt_state, batch)`, as from `fnlab.make_step`. The
            metrics include `accuracy` and `depth`, and with halting `task_loss` and `halt_loss`.

    Raises:
        ValueError: If an argument is out of range, or `"per_segment"` is given no `example`.

    Example:
        >>> from fnlab import optim
        >>> from fnlab.methods.deep_supervision import classification
        >>> def segment(params, h, batch):
        ...     return h + params["b"], h + params["b"]  # The logits and the carry.
        >>> model = Recurrence(segment, start=lambda batch: torch.zeros(len(batch), 2))
        >>> init, step = make_step(model, classification, optim.sgd(0.1), max_segments=3)
        >>> params, labels = {"b": torch.zeros(2)}, torch.tensor([1, 1])
        >>> params, opt_state, metrics = step(params, init(params, random.key(0)), labels)
        >>> metrics["depth"]
        tensor(3.)

    References:
        Wang et al., "Hierarchical Reasoning Model", 2025, arXiv:2506.21734, for deep supervision
        and halting by Q-learning.

        Jolicoeur-Martineau, "Less is More: Recursive Reasoning with Tiny Networks", 2025,
        arXiv:2510.04871, for halting by a single logit.
    """
    if schedule not in SCHEDULES:
        raise ValueError(f"the schedule must be {' or '.join(SCHEDULES)}, got {schedule}")
    require_at_least(1, max_segments=max_segments)
    require_probability(exploration=exploration)
    per_segment = schedule == "per_segment"
    if per_segment and example is None:
        raise ValueError("the schedule per_segment needs example=, a batch for the slots' shapes")

    def new_slots(batch: Tree, key: Tensor) -> dict[str, Any]:
        """Start a batch. `"least"` is the depth before which an example may not halt."""
        with keyed.keyed(key, keyed.LOSS):  # The first carry may be noise.
            slots = model.slots(batch)
        explore_key, depth_key = random.split(key)
        shape = slots["going"].shape[:1]
        min_depth = random.randint(depth_key, 2, max(3, max_segments + 1), shape)
        explores = random.bernoulli(explore_key, knob("exploration", exploration), shape)
        return slots | {"least": min_depth * explores}

    def loss_fn(
        params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tensor, Metrics, Tree]:
        slots, model_key = state[PER_EXAMPLE], random.split(key)[1]
        buffers = None if model_state is None else _without_slots(state)
        result, buffers = model.run(params, slots["carry"], slots["batch"], model_key, buffers)
        (output, _, halt), after = result, model.after(result, slots, max_segments)
        losses, is_correct, counts = _by_unit(Score(*score(output, slots["batch"])), slots["going"])
        weight = counts.sum()

        def mean(x: Tensor) -> Tensor:
            return (x * counts).sum() / weight.clamp_min(1)

        loss, depth = losses.sum() / weight.clamp_min(1), after["depth"]
        metrics = {"weight": weight, "accuracy": mean(is_correct), "depth": mean(depth)}
        if halt is not None:
            targets = [is_correct]
            if halt.shape[-1] == 2:
                targets.append(_q_target(model, params, buffers, after, max_segments))
            halt_losses = F.softplus(halt.float()) - halt * torch.stack(targets, -1)
            metrics |= {"task_loss": loss, "halt_loss": mean(halt_losses.sum(-1))}
            loss = loss + knob("halt_weight", halt_weight) * metrics["halt_loss"]
        explores = depth < leading(slots["least"].clamp_max(max_segments), depth)
        going = (after["going"] | explores) & (counts > 0)
        return loss, metrics, {**(buffers or {}), PER_EXAMPLE: after | {"going": going}}

    def one_segment(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        slots = state[PER_EXAMPLE]
        tree.check_like(batch, slots["batch"], "the batch, which must be like example=,")
        is_busy = per_example(slots["going"]).any(1)
        slots = choose(is_busy, slots, new_slots(batch, random.split(key)[0]))
        # A part such as `touched_rows` must see the examples that run, not those that were offered.
        return gradient(objective, params, slots["batch"], key, state | {PER_EXAMPLE: slots})

    def all_segments(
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
        start = {**(state or {}), PER_EXAMPLE: new_slots(batch, first)}
        end, (grads, metrics, weights) = scan(body, start, random.split(rest, max_segments))
        targets, total = weights[0].clamp_min(1), weights.sum().clamp_min(1)
        metrics = tree.map(lambda x: x / total, metrics) | {"depth": total / targets}
        grads = tree.map(lambda g: g / targets if g.is_floating_point() else g[0], grads)
        return grads, metrics | {"weight": weights[0]}, _without_slots(end) or state

    state: Tree = () if model_state is None else dict(model_state)
    if per_segment:
        empty = new_slots(tree.map(torch.as_tensor, example), random.key(0))
        state = {**(model_state or {}), PER_EXAMPLE: tree.zeros_like(empty)}
    step_gradient = accumulate(accum, one_segment if per_segment else all_segments)
    return steps.make_step(
        loss_fn, optimizer, model_state=state, gradient=step_gradient, precision=precision
    )


def _without_slots(state: dict[str, Tree]) -> dict[str, Tree]:
    return {name: x for name, x in state.items() if name != PER_EXAMPLE}


def _by_unit(score: Score, going: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each running unit: its summed loss, whether it is all correct, and its target count."""
    real = leading(going, score.losses).expand(score.losses.shape)
    real = real if score.real is None else real & score.real
    losses, wrong, counts = (
        x.reshape(*going.shape, -1).sum(-1)
        for x in (score.losses.where(real, 0), (real & ~score.correct).float(), real.float())
    )
    return losses, (wrong == 0).float(), counts


def _q_target(
    model: Recurrence, params: Tree, state: Tree, slots: Tree, max_segments: int
) -> Tensor:
    """The Q-learning target for continuing, which takes one more segment to compute."""
    with torch.no_grad(), keyed.keyed(None, dropout="off"):
        halt = model.run(params, slots["carry"], slots["batch"], state=state)[0].halt
    assert halt is not None
    best = torch.where(slots["depth"] + 1 >= max_segments, halt[..., 0], halt.amax(-1))
    return DISCOUNT * best.detach().float().sigmoid()
