"""Pictures of a grid or a sequence being worked out, and of accuracy by segments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import matplotlib
lazy from matplotlib.patches import Patch

from fnlab.data.pairs import Pairs
from fnlab.data.pairs.examples import trimmed
from fnlab.loop.plots import figure
from fnlab.train.nova.pictures import segments_axis

MAX_ATTEMPTS = 6
MAX_LABELLED_SIDE, MAX_LABELLED_LENGTH = 12, 64
MAX_LEGEND = 20


def plot_by_segments(path: Path, scores: Mapping[str, Any]) -> None:
    """The share of right answers and of right cells, by the limit on segments."""
    with figure(path, 6.4, 3.8) as drawn:
        axes = drawn.subplots()
        for name, label in {"solved": "whole answers", "cell_accuracy": "cells"}.items():
            curve = scores[f"{name}_by_segments"]
            axes.plot([*map(int, curve)], [100 * x for x in curve.values()], "o-", label=label)
        segments_axis(axes, "right, %")


def plot_attempts(path: Path, symbols: Sequence[Any], pair: Pairs, attempts: np.ndarray) -> None:
    """One pair's question, the answer as it changes with wrong cells marked, and the truth."""
    (question,), (truth,) = pair.inputs, pair.targets
    changes = [i for i, x in enumerate(attempts) if i == 0 or (x != attempts[i - 1]).any()]
    shown = [changes[round(i)] for i in np.linspace(0, len(changes) - 1, MAX_ATTEMPTS)]
    panels = {"question": question} | {f"segment {i + 1}": attempts[i] for i in shown}
    panels["true answer"] = truth
    # The pale and the strong colours of this map alternate. Padding is white.
    palette = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    colours = np.concatenate([np.ones((1, 4)), np.resize(palette, (len(symbols), 4))])
    columns, panel_height = (1, 0.75) if len(truth) == 1 else (min(4, len(panels)), 2.3)
    rows = -(-len(panels) // columns)
    with figure(path, 9.5, panel_height * rows + 0.6) as drawn:
        for place, (title, ids) in enumerate(panels.items(), 1):
            axes = drawn.add_subplot(rows, columns, place, title=title, xticks=[], yticks=[])
            grid = ids if len(ids) == 1 else trimmed(ids)
            axes.imshow(colours[grid], aspect="auto" if len(ids) == 1 else "equal")
            if max(grid.shape) <= (MAX_LABELLED_LENGTH if len(ids) == 1 else MAX_LABELLED_SIDE):
                for y, x in np.argwhere(grid):
                    axes.text(x, y, str(symbols[grid[y, x] - 1])[:4], ha="center", va="center")
            if title != "question":
                y, x = np.nonzero((ids != truth)[: grid.shape[0], : grid.shape[1]])
                axes.plot(x + 0.3, y - 0.3, "k.", markersize=5, scalex=False, scaley=False)
        used = np.setdiff1d(list(panels.values()), [0])[:MAX_LEGEND]
        handles = [Patch(color=colours[i], label=repr(symbols[i - 1])[:12]) for i in used]
        handles += axes.plot([], [], "k.", label="wrong")
        drawn.legend(handles=handles, loc="outside lower center", ncols=min(11, len(handles)))
