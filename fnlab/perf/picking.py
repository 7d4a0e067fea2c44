"""Which of the measured sizes a budget of time and memory can train."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from matplotlib.ticker import EngFormatter, LogLocator

from fnlab.loop.plots import figure

Row = dict[str, Any]

MEAN_DOCUMENT = 600


def random_documents(vocab_size: int, context: int, batch_size: int) -> Callable[[int], Tensor]:
    """Windows of random tokens, in which token 0 opens a document once in 600."""

    def batch(step: int) -> Tensor:
        rng, shape = np.random.default_rng(step), (batch_size, context + 1)
        going = rng.random(shape) >= 1 / MEAN_DOCUMENT
        return torch.from_numpy(rng.integers(1, vocab_size, shape) * going)

    return batch


def pick(
    rows: Sequence[Row], hours: float, memory_gib: float, tokens_per_param: float
) -> tuple[Row | None, str]:
    """The largest size that fits and gets enough tokens, and the reason."""
    fits = [x for x in rows if "error" not in x and x["finite"] and x["peak_gib"] <= memory_gib]
    if not fits:
        return None, f"No size trained within {memory_gib:.3g} GiB: try a smaller --micro_B or --T."
    enough = [x for x in fits if _ratio(x, hours) >= tokens_per_param]
    if not enough:
        nearest = max(fits, key=lambda x: _ratio(x, hours))
        needed = tokens_per_param / _ratio(nearest, 1)
        return None, (
            f"No size gets {tokens_per_param:g} tokens a backbone parameter in {hours:g} h. "
            f"The nearest is {_name(nearest)}, which would need {needed:.3g} h."
        )
    best = max(enough, key=lambda x: (x["backbone_params"], x["num_params"]))
    reason = (
        f"Pick {_name(best)}: in {hours:g} h it gets {_ratio(best, hours):,.1f} tokens a backbone "
        f"parameter, of the {tokens_per_param:g} asked for, in {best['peak_gib']:.3g} GiB."
    )
    larger = [x for x in rows if x["backbone_params"] > best["backbone_params"]]
    if not larger:
        return best, f"{reason} No larger size was measured."
    above = min(larger, key=lambda x: (x["backbone_params"], x["engram"]))
    if above in fits:
        return best, f"{reason} {_name(above)} would get {_ratio(above, hours):.3g}."
    fault = above.get("error") or (
        f"over {memory_gib:.3g} GiB" if above["finite"] else "not finite"
    )
    return best, f"{reason} {_name(above)} is ruled out: {fault}."


def plot_sizes(
    path: Path, rows: Sequence[Row], hours: float, tokens_per_param: float, picked: Row | None
) -> None:
    with figure(path, 6.4, 4) as drawn:
        axes = drawn.subplots()
        axes.axhline(tokens_per_param, color="0.4", linestyle="--", label="asked for")
        for row in (x for x in rows if "error" not in x):
            place = row["backbone_params"], _ratio(row, hours)
            star = {"marker": "*", "markersize": 16, "label": "the pick"} if row is picked else {}
            axes.plot(*place, **{"marker": "o", "color": f"C{row['engram']}"} | star, linestyle="")
            offset = (8, -12 if row["engram"] else 4)
            axes.annotate(_name(row), place, offset, textcoords="offset points", fontsize=8)
        axes.set(xscale="log", xlabel="backbone parameters")
        axes.set(yscale="log", ylabel=f"tokens a backbone parameter in {hours:g} h")
        for axis in (axes.xaxis, axes.yaxis):  # The usual labels are written as mathematics.
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter(EngFormatter(sep=""))
            axis.set_minor_formatter("")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
        axes.legend()


def _ratio(row: Row, hours: float) -> float:
    return row["tokens_per_second"] * 3600 * hours / row["backbone_params"]


def _name(row: Row) -> str:
    return row["config"] + " with Engram" * row["engram"]
