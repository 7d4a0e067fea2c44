"""Means of the metrics that steps and evaluations report."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

SUMMARY_STEPS = 100  # The summary has the mean loss of this many first and last steps.
RECENT_STEPS = 20  # The mean loss of this many steps counts as the present loss.
NOT_AVERAGED = ("lr", "loss_scale")  # The log has their latest value.


def as_logged(name: str, value: Any) -> Any:
    """Convert a metric to a float, or to nested lists if it has more than one element."""
    try:
        if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) == 0:
            return float(value)
        array = torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError) as error:
        kind = type(value).__name__
        raise ValueError(f"{name} must be a number or an array of numbers, got a {kind}") from error
    return array.item() if array.numel() == 1 else array.tolist()


def average(results: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Average metrics over batches.

    Args:
        results: A dict of numbers or tensors for each batch. A batch counts by its `"weight"`, such
            as its number of tokens, or else by 1.

    Returns:
        The weighted mean of each metric but `"weight"`. It is NaN if all weights are 0. The mean
            of scalars is a float, and that of larger tensors is a float64 tensor.

    Example:
        >>> average([{"loss": 1.0, "weight": 3}, {"loss": 5.0, "weight": 1}])
        {'loss': 2.0}
    """
    totals: dict[str, Any] = {}
    total_weight = 0.0
    for result in results:
        weight = float(result.get("weight", 1))
        total_weight += weight
        for name, value in result.items():
            is_array = math.prod(getattr(value, "shape", ())) != 1
            value = torch.as_tensor(value).detach().cpu().double() if is_array else float(value)
            totals[name] = totals.get(name, 0) + (weight * value if weight else 0)
    totals.pop("weight", None)
    return {
        name: total / total_weight if total_weight else float("nan")
        for name, total in totals.items()
    }


def require_one_shape(name: str, values: Iterable[Tensor]) -> None:
    """Refuse a metric whose shape differs between steps, since it has no mean."""
    if len(shapes := sorted({tuple(x.shape) for x in values})) > 1:
        raise ValueError(
            f"the metric {name} must keep its shape, and was {list(shapes[0])} and "
            f"{list(shapes[1])} in different steps"
        )


class History:
    """The training metrics that the log, the summary and the health check still need.

    Attributes:
        state: Saved in each checkpoint. `window` has the metrics since the last row of the log,
            `first` and `last` have the losses at the two ends of the run, and `skipped` and
            `streak` count the skipped steps in all and in a row. Metrics that are not scalars are
            summed as they come, in `sums`.
    """

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.state = state or {"window": [], "first": [], "last": [], "skipped": 0, "streak": 0}
        self.state.setdefault("lowest", float("inf"))  # The lowest mean of recent losses.
        self.state.setdefault("highest", float("-inf"))  # The highest single loss.

    @property
    def streak(self) -> int:
        """The number of steps in a row, up to the latest, that were skipped as not finite."""
        return int(self.state["streak"])

    def add(self, columns: Mapping[str, Tensor]) -> None:
        """Record several steps. Each metric has the shape `[steps, ...]`."""
        if columns["loss"].ndim != 1:
            shape = list(columns["loss"].shape[1:])
            raise ValueError(f"the metric loss must be one number, got the shape {shape}")
        state = self.state
        scalars = {name: x.tolist() for name, x in columns.items() if x.ndim == 1}
        arrays = {name: x.cpu() for name, x in columns.items() if x.ndim > 1}
        for i, values in enumerate(zip(*scalars.values(), strict=True)):
            row = dict(zip(scalars, values, strict=True))
            if row.pop("skipped", 0) or not math.isfinite(row["loss"]):
                state["skipped"] += 1
                state["streak"] += 1
                continue
            state["streak"] = 0
            state["window"].append(row)
            for name, column in arrays.items():
                self._add_array(name, column[i], row.get("weight", 1))
            state["last"].append(row["loss"])
            recent = statistics.fmean(state["last"][-RECENT_STEPS:])
            state["lowest"] = min(state["lowest"], recent)
            state["highest"] = max(state["highest"], row["loss"])
            if len(state["first"]) < SUMMARY_STEPS:
                state["first"].append(row["loss"])
        del state["last"][:-SUMMARY_STEPS]

    def _add_array(self, name: str, value: Tensor, weight: float) -> None:
        sums = self.state.setdefault("sums", {})
        total = sums.get(name, torch.zeros(value.shape, dtype=torch.float64))
        require_one_shape(name, [total, value])
        sums[name] = total + weight * value.double() if weight else total

    def flush(self) -> dict[str, Any]:
        """Return the means since the last call, for a row of the log."""
        window, self.state["window"] = self.state["window"], []
        latest = {name: window[-1][name] for name in NOT_AVERAGED if window and name in window[-1]}
        skipped = {"skipped": self.state["skipped"]} if self.state["skipped"] else {}
        weight = sum(row.get("weight", 1) for row in window)
        sums = self.state.pop("sums", {})
        arrays = {name: as_logged(name, x / weight) for name, x in sums.items()}
        return {"loss": None} | average(window) | arrays | latest | skipped

    def summary(self) -> dict[str, Any]:
        """Return the entries for the run's summary."""
        ends = {
            f"{end}_{SUMMARY_STEPS}_loss": statistics.fmean(self.state[end])
            if self.state[end]
            else None
            for end in ("first", "last")
        }
        return ends | {"skipped_steps": self.state["skipped"]}
