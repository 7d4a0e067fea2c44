"""Means of the metrics that steps and evaluations report."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

ENDS = 100  # Steps in the summary's first and last mean loss.
RECENT = 20  # Steps whose mean loss stands for the present one.
LATEST = ("lr", "loss_scale")  # Logged as they stand, not as means.


def average(results: Iterable[Mapping[str, Tensor | float]]) -> dict[str, float]:
    """The mean of each metric over batches, which count by their `"weight"` if they have one."""
    totals: dict[str, float] = {}
    mass = 0.0
    for result in results:
        weight = float(result.get("weight", 1))
        mass += weight
        for name, value in result.items():
            totals[name] = totals.get(name, 0) + (weight * float(value) if weight else 0)
    totals.pop("weight", None)
    return {name: total / mass if mass else float("nan") for name, total in totals.items()}


class History:
    """What the loop remembers between log rows. `state` goes into each checkpoint."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.state = state or {"window": [], "first": [], "last": [], "skipped": 0, "streak": 0}
        self.state.setdefault("lowest", float("inf"))  # Of the means of `RECENT` losses.
        self.state.setdefault("highest", float("-inf"))  # Of single losses.

    def add(self, columns: Mapping[str, Tensor]) -> None:
        """Take the metrics of several steps, each stacked."""
        for name, column in columns.items():
            if column.ndim != 1:
                shape = list(column.shape[1:])
                raise ValueError(f"the metric {name} must be one number, got the shape {shape}")
        state = self.state
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            row = dict(zip(columns, values, strict=True))
            if row.pop("skipped", 0) or not abs(row["loss"]) < float("inf"):
                state["skipped"] += 1
                state["streak"] += 1
                continue
            state["streak"] = 0
            state["window"].append(row)
            state["last"].append(row["loss"])
            state["lowest"] = min(state["lowest"], statistics.fmean(state["last"][-RECENT:]))
            state["highest"] = max(state["highest"], row["loss"])
            if len(state["first"]) < ENDS:
                state["first"].append(row["loss"])
        del state["last"][:-ENDS]

    def flush(self) -> dict[str, Any]:
        """The means since the last flush."""
        window, self.state["window"] = self.state["window"], []
        latest = {name: window[-1][name] for name in LATEST if window and name in window[-1]}
        skipped = {"skipped": self.state["skipped"]} if self.state["skipped"] else {}
        return {"loss": None} | average(window) | latest | skipped

    def summary(self) -> dict[str, Any]:
        ends = {
            f"{end}_{ENDS}_loss": statistics.fmean(self.state[end]) if self.state[end] else None
            for end in ("first", "last")
        }
        return ends | {"skipped_steps": self.state["skipped"]}
