"""Which score decides what is best, and in which direction."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Mode = Literal["min", "max"]


class Monitor(NamedTuple):
    """The name of a score, and whether its lowest or its highest value is the best."""

    name: str = "val_loss"
    mode: Mode = "min"

    @classmethod
    def of(cls, name: str, mode: Mode | None) -> Monitor:
        """Check a user's choice. Only a loss may go without a mode."""
        if mode is None and not name.endswith("loss"):
            raise ValueError(f'say which {name} is best: give mode="min" or mode="max"')
        if mode not in (None, "min", "max"):
            raise ValueError(f'mode must be "min" or "max", got {mode!r}')
        return cls(name, mode or "min")

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return 1 if self.mode == "min" else -1

    def read(self, scores: Mapping[str, Any]) -> float:
        """Return the score, which is NaN if it has no value because every step was skipped."""
        if self.name not in scores:
            raise ValueError(f"there is no {self.name} to monitor: there are {', '.join(scores)}")
        if isinstance(score := scores[self.name], list):
            raise ValueError(f"{self.name} cannot be monitored, since it is not a single number")
        return math.nan if score is None else float(score)

    def improves(self, score: float, best: float | None, margin: float = 0.0) -> bool:
        """Whether a score is finite, and beats the best so far by more than `margin`."""
        is_better = best is None or self.sign * score < self.sign * best - margin
        return math.isfinite(score) and is_better
