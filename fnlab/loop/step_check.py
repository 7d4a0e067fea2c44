"""Checks that a compiled step did what the eager step does, allowing for 16-bit rounding.

Comparing single elements does not work. Where a gradient is nearly zero, rounding decides its sign,
and Adam's first steps or a ternary vote then move a weight by a full step the other way. So errors
are pooled over all parameters, and measured against how far the eager step moved them.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree

# Limits on the norm of the error over the norm of the eager step's change. A step that did nothing
# or went twice as far scores 1, and one in an unrelated direction 1.4.
PARAMETER_LIMIT = 0.7  # An eighth of the signs may differ.
MOMENT_LIMIT = 0.15  # Moments follow the gradient smoothly.
# For other floats, relative to their norm. In a recurrent carry, some rows may halt differently.
OTHER_LIMIT = 0.5
# Of the trits or votes that changed, this share may differ, and this many more.
INTEGER_LIMIT, INTEGER_SLACK = 0.6, 10
METRIC_LIMITS = {"loss": (0.03, 0.01), "grad_norm": (0.15, 1e-6)}  # Relative and absolute.


class Expected:
    """An eager step's result, copied to the CPU, since the compiled step overwrites the state."""

    def __init__(self, before: tuple[Tree, Tree], result: tuple[Tree, Tree, Tree]) -> None:
        params, opt_state, self.metrics = tree.map_tensors(_on_cpu, result)
        self.leaves = _named((params, opt_state))
        parameters = {*tree.named_leaves(params)}
        # A packed weight has several leaves, and the optimizer's state names their parent.
        parameters |= {name.rpartition("/")[0] for name in parameters}
        self.roles = {name: _role(name, parameters) for name in self.leaves}
        self.changes: dict[str, float] = {}
        self.old_integers: dict[str, Tensor] = {}
        for name, old in _named(before).items():
            if old.is_floating_point():
                self.changes[name] = _distance(self.leaves[name], old.cpu())
            else:
                self.old_integers[name] = _on_cpu(old)

    def difference(
        self, state: tuple[Tree, Tree], metrics: dict[str, Tensor]
    ) -> tuple[str | None, bool]:
        """Return what differs, if anything, and whether either step overflowed in fp16.

        While the loss scale comes down, one step may overflow where the other does not. Then only
        the loss is compared.
        """
        overflowed = "loss_scale" in metrics and any(
            side["skipped"].any() for side in (metrics, self.metrics)
        )
        for name in ["loss"] if overflowed else METRIC_LIMITS:
            if name in metrics:
                got, wanted = metrics[name].cpu().double(), self.metrics[name].double()
                close = torch.isclose(got, wanted, *METRIC_LIMITS[name])
                if not (close | ~(got.isfinite() | wanted.isfinite())).all():
                    return f"{name} is {got.tolist()} instead of {wanted.tolist()}", overflowed
        return None if overflowed else self._state_difference(state), overflowed

    def restore(self, state: tuple[Tree, Tree]) -> dict[str, Tensor]:
        """Write the eager result into `state`, whatever that now holds, and return its metrics."""
        for name, x in _named(state).items():
            x.copy_(self.leaves[name])
        return tree.to(self.metrics, device_of(state))

    def _state_difference(self, state: tuple[Tree, Tree]) -> str | None:
        floats = defaultdict[str, _FloatPool](_FloatPool)
        integers = defaultdict[str, _IntegerPool](_IntegerPool)
        for name, x in _named(state).items():
            got, wanted, role = x.cpu(), self.leaves[name], self.roles[name]
            if not torch.equal(got.isfinite(), wanted.isfinite()):
                return f"{name} is finite in only one of them"
            if role and name in self.old_integers:
                integers[role].add(got, wanted, self.old_integers[name])
            elif role:
                floats[role].add(got, wanted, self.changes[name])
            elif name in self.old_integers:  # A decision such as halting may go either way.
                old = self.old_integers[name]
                if old.numel() and torch.equal(got, old) and (wanted != old).all():
                    return f"{name} has not changed"
            else:
                size = max(self.changes[name], _norm(wanted), 1e-6)
                if _distance(got, wanted) > OTHER_LIMIT * size:
                    return f"{name} differs"
        # An average of the parameters inherits their error.
        moment_limit = max(MOMENT_LIMIT, 1.5 * floats["params"].error())
        for role, pool in floats.items():
            if pool.error() > (PARAMETER_LIMIT if role == "params" else moment_limit):
                return f"the change to {role} is off by {pool.error():.0%}"
        for role, counts in integers.items():
            if counts.differing > INTEGER_LIMIT * counts.moved + INTEGER_SLACK:
                return f"{counts.differing:,} of {counts.moved:,} changes to {role} differ"
        return None


@dataclass
class _FloatPool:
    """Sums over the leaves that play one role, such as Adam's first moments."""

    squared_error: float = 0.0
    squared_change: float = 0.0

    def add(self, got: Tensor, wanted: Tensor, change: float) -> None:
        # A tiny update is mostly lost in the rounding of the value itself.
        rounding = torch.finfo(wanted.dtype).eps * _norm(wanted)
        self.squared_error += max(_distance(got, wanted) - rounding, 0) ** 2
        self.squared_change += change**2

    def error(self) -> float:
        return math.sqrt(self.squared_error / max(self.squared_change, 1e-60))


@dataclass
class _IntegerPool:
    """Counts over trits or votes. They are rounded at random, so they may be off by one."""

    moved: int = 0
    differing: int = 0

    def add(self, got: Tensor, wanted: Tensor, old: Tensor) -> None:
        got, wanted, old = got.float(), wanted.float(), old.float()
        self.moved += int(((got != old) | (wanted != old)).sum())
        self.differing += int(((got - wanted).abs() > 1 + (wanted - old).abs() / 2).sum())


def _role(name: str, parameters: Collection[str]) -> str | None:
    """Name the group in which a leaf's error is pooled, such as `opt_state/optimizer/0/m`.

    That is the leaf's path without the name of its parameter, or `None` if it belongs to none.
    """
    parts = name.split("/")
    if parts[0] == "params":
        return "params"
    cuts = (i for i in range(2, len(parts)) if "/".join(parts[i:]) in parameters)
    return next(("/".join(parts[:i]) for i in cuts), None)


def _named(state: tuple[Tree, Tree]) -> dict[str, Tensor]:
    return tree.named_leaves({"params": state[0], "opt_state": state[1]})


def _on_cpu(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True)


def _distance(a: Tensor, b: Tensor) -> float:
    """Return the Euclidean distance, over the elements that are finite in both."""
    return (a.double() - b.double()).nan_to_num(0, 0, 0).norm().item()


def _norm(x: Tensor) -> float:
    return _distance(x, torch.zeros(()))
