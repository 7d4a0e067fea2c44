"""Decides whether a training state is fit to use, or has diverged or is worse than its start.

The training loss alone is a poor judge, since one batch is noisy and a run may start at its
optimum. So is `val_loss` alone, which also rises in a sound run that overfits. The check therefore
uses both: the training loss says whether the run is still learning, and `val_loss`, which is
measured on fixed data, is held to a tighter limit if it is not.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from fnlab.loop.metrics import RECENT_STEPS

FAULT = "unhealthy"  # The key of the reason, in a checkpoint and in the summary.
# Each margin is a share of the loss that it is added to, or of 1 if that loss is smaller.
MIN_IMPROVEMENT = 0.005  # A model that has improved by less has learned nothing.
TOLERANCE = 0.05  # A sound run may get this much worse.
CLEAR_RISE = 0.5  # More than the noise of a batch explains.
EXPLOSION = 3.0  # More than overfitting explains.
FLAT_STEPS = 5  # A model that ignores its input has the same loss for this many steps.


def find_fault(
    history: Mapping[str, Any],
    *,
    latest_val_loss: float | None,
    is_current: bool,
    best_val_loss: float,
    validate: Callable[[], float | None],
    validate_start: Callable[[], float | None],
) -> str | None:
    """Say why the present state should not be used, or return `None` if it is healthy.

    The two functions are called only if something looks wrong, so a run that is learning does not
    pay for them. If they return `None`, the run has no `val_loss`, and its training loss decides.

    Args:
        history: The state of the run's `History`.
        latest_val_loss: The result of the latest validation, if there has been one.
        is_current: Whether that validation was of the present state.
        best_val_loss: The lowest `val_loss` so far.
        validate: Computes the `val_loss` of the present state.
        validate_start: Computes the `val_loss` of the initial state.
    """
    learning = _is_learning(history)
    if learning and latest_val_loss is None:
        return None
    if learning and latest_val_loss is not None:
        limit = min(history["first"][0], _plus(best_val_loss, EXPLOSION))
        if math.isfinite(latest_val_loss) and latest_val_loss <= limit:
            return None
    if (start := validate_start()) is None:
        return _fault_in_training_loss(history)
    if learning and latest_val_loss is not None and latest_val_loss <= _plus(start, EXPLOSION):
        return None
    if (now := latest_val_loss if is_current else validate()) is None:
        return _fault_in_training_loss(history)
    if not math.isfinite(now):
        return f"its val_loss is {now}"
    if now > _plus(start, EXPLOSION if learning else TOLERANCE):
        return f"its val_loss is {now:.4g}, and was {start:.4g} before training"
    if not learning and _has_collapsed(history) and _plus(now, MIN_IMPROVEMENT) > start:
        return f"its loss shot up to {history['highest']:.4g}, and it has lost all that it learned"
    if not learning and now > _plus((start + best_val_loss) / 2, TOLERANCE):
        return f"its val_loss has gone back up from {best_val_loss:.4g} to {now:.4g}"
    return None


def recorded_fault(saved: Mapping[str, Any]) -> str | None:
    """Say why a checkpoint should not be used, or return `None` if it is healthy.

    One that was saved without a health check, as in release 0.1.0, is judged by its own losses.
    """
    if FAULT in saved:
        return saved[FAULT]
    if not math.isfinite(val_loss := saved["scores"].get("val_loss", 0)):
        return f"its val_loss is {val_loss}"
    return _fault_in_training_loss(saved["history"])


def _fault_in_training_loss(history: Mapping[str, Any]) -> str | None:
    if history["streak"] >= RECENT_STEPS or not history["first"]:
        return f"its last {history['streak']} steps were not finite"
    first, recent = history["first"][0], statistics.median_low(history["last"][-RECENT_STEPS:])
    if recent > _plus(first, CLEAR_RISE):
        return f"its loss has risen from {first:.4g} to {recent:.4g}"
    return None


def _is_learning(history: Mapping[str, Any]) -> bool:
    """Whether the training loss has fallen, and has kept over half of its greatest fall."""
    if history["streak"] or not history["first"]:
        return False
    first, recent = history["first"][0], statistics.fmean(history["last"][-RECENT_STEPS:])
    return bool(_plus(recent, TOLERANCE) < first and recent < (first + history["lowest"]) / 2)


def _has_collapsed(history: Mapping[str, Any]) -> bool:
    """Whether the training loss shot up, and is now flat, not finite or still very high.

    Weights that explode can saturate a model, which then guesses as evenly as it did at the start.
    """
    if not history["first"] or history["highest"] <= _plus(history["first"][0], CLEAR_RISE):
        return False
    latest = history["last"][-FLAT_STEPS:]
    flat = max(latest) < _plus(min(latest), TOLERANCE)
    very_high = statistics.fmean(latest) > _plus(history["first"][0], EXPLOSION)
    return bool(flat or history["streak"] or very_high)


def _plus(loss: float, margin: float) -> float:
    return loss + margin * max(abs(loss), 1)
