"""Which of the measured sizes a budget of time and memory can train."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy from matplotlib.ticker import EngFormatter, LogLocator

from fnlab.loop.plots import figure

Row = dict[str, Any]


def pick(
    rows: Sequence[Row], hours: float, memory_gib: float, tokens_per_param: float
) -> tuple[Row | None, str]:
    """The largest size that fits and gets enough tokens, and the reason."""
    fits = [x for x in rows if "error" not in x and x["finite"] and x["peak_gib"] <= memory_gib]
    if not fits:
        return None, f"No size trained within {memory_gib:.3g} GiB: try a smaller --micro_B or --T."
    enough = [x for x in fits if _tokens_per_param(x, hours) >= tokens_per_param]
    if not enough:
        nearest = max(fits, key=lambda x: _tokens_per_param(x, hours))
        needed = tokens_per_param / _tokens_per_param(nearest, 1)
        return None, (
            f"No size gets {tokens_per_param:g} tokens per backbone parameter in {hours:g} h. "
            f"The nearest is {_name(nearest)}, which would need {needed:.3g} h."
        )
    best = max(enough, key=lambda x: (x["backbone_params"], x["num_params"]))
    reason = (
        f"Pick {_name(best)}: in {hours:g} h it gets {_tokens_per_param(best, hours):,.1f} tokens "
        f"per backbone parameter, of the {tokens_per_param:g} asked for, in "
        f"{best['peak_gib']:.3g} GiB."
    )
    larger = [x for x in rows if x["backbone_params"] > best["backbone_params"]]
    if not larger:
        return best, f"{reason} No larger size was measured."
    above = min(larger, key=lambda x: (x["backbone_params"], x["engram"]))
    if above in fits:
        return best, f"{reason} {_name(above)} would get {_tokens_per_param(above, hours):.3g}."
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
            place = row["backbone_params"], _tokens_per_param(row, hours)
            star = {"marker": "*", "markersize": 16, "label": "the pick"} if row is picked else {}
            axes.plot(*place, **{"marker": "o", "color": f"C{row['engram']}"} | star, linestyle="")
            offset = (8, -12 if row["engram"] else 4)
            axes.annotate(_name(row), place, offset, textcoords="offset points", fontsize=8)
        axes.set(xscale="log", xlabel="backbone parameters")
        axes.set(yscale="log", ylabel=f"tokens per backbone parameter in {hours:g} h")
        for axis in (axes.xaxis, axes.yaxis):  # The default labels need mathtext, which is off.
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter(EngFormatter(sep=""))
            axis.set_minor_formatter("")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
        axes.legend()


def _tokens_per_param(row: Row, hours: float) -> float:
    return row["tokens_per_second"] * 3600 * hours / row["backbone_params"]


def _name(row: Row) -> str:
    return f"{row['config']} with Engram" if row["engram"] else row["config"]
