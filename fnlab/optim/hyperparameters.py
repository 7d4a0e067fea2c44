"""Reading and changing an optimizer's hyperparameters by name."""

import difflib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.ranges import require_at_least, require_fraction, require_that
from fnlab.core.tree import Tree
from fnlab.optim.state import HYPER, group_rule_states, rule_states

# The state keeps 1 minus each of these decay rates, under another key.
DECAY_RATES = {"gain1": "b1", "gain2": "b2", "gain": "ema_decay"}
SCHEDULE_LENGTHS = {"warmup": "warmup_steps", "total": "total_steps", "decay": "decay_steps"}
FRACTIONS = {"momentum", *DECAY_RATES.values()}
NOT_NEGATIVE = {"lr", "peak", "floor", "weight_decay", "eps"}

Value = float | Tensor | Callable[[Tensor], float | Tensor]


def get_hyper(opt_state: Tree, name: str, *, group: str | None = None) -> Tensor:
    """Read a hyperparameter by name.

    `"lr"` is the constant rate or the schedule's peak, in the first rule where that is not 0. The
    rate that a schedule gives at the current step is the step's `metrics["lr"]`.

    Args:
        opt_state: The `opt_state` of a step, or the state of the optimizer alone.
        name: One of the names that `set_hyper` takes.
        group: Look only in this group of a `partition`.

    Returns:
        A copy of the value in the first rule that has the name. It is a scalar, or has one element
        for each member of a stacked state.

    Raises:
        ValueError: If no rule has the name. The message lists the names that exist.

    Example:
        >>> from fnlab import optim
        >>> get_hyper(optim.adamw(0.1, b1=0.8).init(torch.ones(2)), "b1")
        tensor(0.8000)
    """
    if name == "lr":
        peaks = (rate["peak"].read() for rate in _rates(opt_state, group))
        return functools.reduce(lambda first, later: torch.where(first == 0, later, first), peaks)
    return _slots(opt_state, name, group)[0].read()


def set_hyper(opt_state: Tree, *, group: str | None = None, **values: Value) -> Tree:
    """Return a state with other hyperparameters, in every rule that has them.

    `lr` sets the rate that `get_hyper` reads, and scales every other peak and floor by the
    same factor. So `lr=lambda lr: lr / 2` halves every rate, and schedules keep their shape.
    Shapes, dtypes and devices are kept, so nothing compiles again.

    Args:
        opt_state: The `opt_state` of a step, or the state of the optimizer alone. It is unchanged.
        group: Change only this group of a `partition`.
        **values: `lr`, `weight_decay`, `b1`, `b2`, `eps`, `momentum`, `max_norm`, a number of a
            schedule, or any name given to `hyper`. Each is a number, a tensor with one
            element for each member of a stacked state, or a function of the old value.

    Returns:
        The new state, which shares all its other tensors with the old one.

    Raises:
        ValueError: If no rule has a name, or a value is out of range or has the wrong shape.

    Example:
        >>> from fnlab import optim
        >>> optimizer, params = optim.sgd(0.1), torch.ones(1)
        >>> state = set_hyper(optimizer.init(params), lr=0.5)
        >>> optimizer.update(torch.ones(1), state, params)[0]
        tensor([-0.5000])
    """
    state = tree.map(lambda x: x, opt_state)  # New containers, which the slots then change.
    for name, value in values.items():
        if name == "lr":
            _set_rate(state, value, group)
        else:
            for slot in _slots(state, name, group):
                slot.write(_resolve(name, value, slot.read()))
    return state


@dataclass(frozen=True)
class _Slot:
    """The place of one hyperparameter in a state."""

    name: str
    holder: dict[str, Tensor]
    key: str
    is_complement: bool = False  # Whether the state keeps 1 minus the value.

    def read(self) -> Tensor:
        stored = self.holder[self.key]
        return 1 - stored if self.is_complement else stored.clone()

    def write(self, value: float | Tensor) -> None:
        old = self.holder[self.key]
        new = 1 - value if self.is_complement else value
        new = torch.as_tensor(new, dtype=old.dtype, device=old.device)
        self.holder[self.key] = torch.zeros_like(old) + new


def _resolve(name: str, value: Value, old: Tensor) -> float | Tensor:
    """Return the checked new value of a hyperparameter."""
    new = value(old) if callable(value) else value
    require_that(lambda x: not math.isnan(x), "a number", {name: new})
    if name in FRACTIONS:
        require_fraction(**{name: new})
    if name in NOT_NEGATIVE:
        require_at_least(0, **{name: new})
    if name in ("max_norm", "limit"):
        require_that(lambda x: x > 0, "above 0", {name: new})  # Infinity is allowed.
    if (shape := torch.as_tensor(new).shape) not in ((), old.shape):
        raise ValueError(f"{name} has the shape {list(old.shape)}, got {list(shape)}")
    return new


def _set_rate(state: Tree, value: Value, group: str | None) -> None:
    old = get_hyper(state, "lr", group=group)
    new = torch.as_tensor(_resolve("lr", value, old), dtype=old.dtype, device=old.device)
    for rate in _rates(state, group):
        # No factor turns a rate of 0 into another, so if all are 0, they are replaced.
        rate["peak"].write(torch.where(old == 0, new, new * (rate["peak"].read() / old)))
        if floor := rate.get("floor"):
            floor.write(torch.where(old == 0, 0, new * (floor.read() / old)))


def _rates(state: Tree, group: str | None) -> list[dict[str, _Slot]]:
    """Return the hyperparameters of each rule that has a learning rate."""
    rules = (rule for rule in _rules(state, group) if "lr" in rule)
    rates = [{slot.name: slot for slot in _slots_of(rule)} for rule in rules]
    if not rates or any("peak" not in rate for rate in rates):
        raise ValueError(
            "the learning rate must be a number, or a schedule with a value named peak. Write a "
            "function f(count) as optim.Schedule(lambda count, peak: peak * f(count), {'peak': 1})"
        )
    return rates


def _slots(state: Tree, name: str, group: str | None) -> list[_Slot]:
    slots = [slot for rule in _rules(state, group) for slot in _slots_of(rule)]
    if found := [slot for slot in slots if slot.name == name]:
        return found
    names = sorted({slot.name for slot in slots} | {"lr" for slot in slots if slot.name == "peak"})
    hint = "".join(f". Did you mean {x}?" for x in difflib.get_close_matches(name, names, 1))
    raise ValueError(
        f"the optimizer has no hyperparameter {name!r}; it has {', '.join(names) or 'none'}{hint}"
    )


def _rules(state: Tree, group: str | None) -> list[dict[str, Any]]:
    if group is None:
        return list(rule_states(state))
    if not (rules := list(group_rule_states(state, group))):
        raise ValueError(f"the optimizer has no group {group!r} that has parameters to train")
    return rules


def _slots_of(rule: dict[str, Any]) -> Iterator[_Slot]:
    """Yield a rule's hyperparameters, under the names of the arguments that they came from."""
    nested = [x for x in rule[HYPER].values() if isinstance(x, dict)]
    for holder in (rule[HYPER], *nested):
        for key in (key for key, x in holder.items() if isinstance(x, Tensor)):
            is_length = "lr" in rule and key in SCHEDULE_LENGTHS and "total" in holder
            yield _Slot(SCHEDULE_LENGTHS[key] if is_length else key, holder, key)
            if key in DECAY_RATES and (key != "gain" or "ema" in rule):
                yield _Slot(DECAY_RATES[key], holder, key, is_complement=True)
            if key == "decay" and "momentum" in rule:
                yield _Slot("momentum", holder, key)
