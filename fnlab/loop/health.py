"""Telling a state that is fit to use from one that has diverged, or is worse than its start.

The training loss alone cannot tell, since one batch is noisy and a run may start at its optimum.
Nor can `val_loss`, which also rises in a sound run that overfits. So the training loss raises the
doubt, and `val_loss`, which is measured on fixed data, settles it.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from fnlab.loop.metrics import RECENT

FAULT = "unhealthy"  # The key of the reason, in a checkpoint and in the summary.
# Each is a share of the starting loss, or of 1 if that is smaller.
LEAST_GAIN = 0.005  # A model that has gained less has learned nothing.
TOLERANCE = 0.05  # A sound run may lose this much.
CLEAR_RISE = 0.5  # More than the noise of a batch explains.
EXPLOSION = 3.0  # More than overfitting explains.
FLAT_STEPS = 5  # A model that has stopped reading its input gives the same loss on each of these.


def find_fault(
    history: Mapping[str, Any],
    val_loss: float | None,
    best_val_loss: float,
    validate: Callable[[], float],
    validate_start: Callable[[], float],
) -> str | None:
    """Why the present state should not be used, if there is a reason.

    Args:
        history: The state of the run's `History`.
        val_loss: That of the present state, if it has been validated.
        validate, validate_start: The `val_loss` of the present and of the initial state. They are
            called only in doubt, so a run that is learning does not pay for them.
    """
    learning = _is_learning(history)
    if learning and (val_loss is None or val_loss <= history["first"][0]):
        return None
    now, start = validate() if val_loss is None else val_loss, validate_start()
    if not math.isfinite(now):
        return f"its val_loss is {now}"
    if now > _raised(start, EXPLOSION) or (not learning and now > _raised(start, TOLERANCE)):
        return f"its val_loss is {now:.4g}, and was {start:.4g} before training"
    if not learning and _has_collapsed(history) and _raised(now, LEAST_GAIN) > start:
        return f"its loss shot up to {history['highest']:.4g}, and it has lost all that it learned"
    if not learning and now > _raised((start + best_val_loss) / 2, TOLERANCE):
        return f"its val_loss has gone back up from {best_val_loss:.4g} to {now:.4g}"
    return None


def recorded_fault(saved: Mapping[str, Any]) -> str | None:
    """The fault that a checkpoint was saved with.

    Release 0.1.0 recorded none, so its checkpoints are judged by the losses that they hold.
    """
    history = saved["history"]
    if "lowest" in history:
        return saved.get(FAULT)
    if not math.isfinite(val_loss := saved["scores"].get("val_loss", 0)):
        return f"its val_loss is {val_loss}"
    if history["streak"] >= RECENT or not history["first"]:
        return f"its last {history['streak']} steps were not finite"
    first, recent = history["first"][0], statistics.median_low(history["last"][-RECENT:])
    if recent > _raised(first, CLEAR_RISE):
        return f"its loss has risen from {first:.4g} to {recent:.4g}"
    return None


def _is_learning(history: Mapping[str, Any]) -> bool:
    """Whether the training loss has fallen, and has kept over half of its greatest fall."""
    if history["streak"] or not history["first"]:
        return False
    first, recent = history["first"][0], statistics.fmean(history["last"][-RECENT:])
    return bool(_raised(recent, TOLERANCE) < first and recent < (first + history["lowest"]) / 2)


def _has_collapsed(history: Mapping[str, Any]) -> bool:
    """Whether the training loss shot up, and is now flat, not finite or still very high.

    Weights that explode can saturate a model, which then guesses as evenly as it did at the start.
    """
    if not history["first"] or history["highest"] <= _raised(history["first"][0], CLEAR_RISE):
        return False
    latest = history["last"][-FLAT_STEPS:]
    flat = max(latest) < _raised(min(latest), TOLERANCE)
    very_high = statistics.fmean(latest) > _raised(history["first"][0], EXPLOSION)
    return bool(flat or history["streak"] or very_high)


def _raised(loss: float, share: float) -> float:
    return loss + share * max(abs(loss), 1)
