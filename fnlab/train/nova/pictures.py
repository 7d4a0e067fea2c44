"""Plots of how more segments solve more of a Sudoku."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fnlab.data.sudoku import Puzzles
from fnlab.loop.plots import figure

MAX_PANELS = 8


def plot_accuracy(
    path: Path, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], max_segments: int
) -> None:
    """From each puzzle's depth and whether it was solved, the share solved by each segment."""
    segments = np.arange(1, max_segments + 1)
    with figure(path, 6.4, 3.8) as drawn:
        axes = drawn.subplots()
        for name, (depth, solved) in curves.items():
            counts = np.bincount(depth[solved], minlength=max_segments + 1)[1:].cumsum()
            axes.plot(segments, 100 * counts / len(solved), label=name)
        segments_axis(axes, "grids right and halted, %")


def segments_axis(axes: Any, label: str) -> None:
    """Label a plot of percentages against a number of segments."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="segments", ylabel=label, ylim=(0, 101))
    axes.grid(alpha=0.3)
    axes.legend()


def plot_filling(path: Path, puzzle: Puzzles, beliefs: Sequence[np.ndarray]) -> None:
    """One grid after each segment, from the probabilities `[81, 9]` in `beliefs`.

    Clues are black, right digits blue and wrong ones red. A digit is paler the less sure it is.
    """
    shown = np.unique(np.linspace(0, len(beliefs) - 1, MAX_PANELS).round().astype(int))
    (clues,), (solution,) = puzzle.grids, puzzle.all_solutions()
    columns = min(4, len(shown))
    rows = -(-len(shown) // columns)
    with figure(path, 2.1 * columns, 2.3 * rows) as drawn:
        for place, segment in enumerate(shown, 1):
            axes = drawn.add_subplot(rows, columns, place, aspect="equal")
            axes.set(title=f"segment {segment + 1}", xlim=(-0.05, 9.05), ylim=(9.05, -0.05))
            for draw in (axes.hlines, axes.vlines):
                draw(range(10), 0, 9, "0.3", linewidths=[1.2, 0.3, 0.3])
            for cell, belief in enumerate(beliefs[segment]):
                digit = belief.argmax() + 1
                colour = (
                    "tab:red" if digit != solution[cell] else "k" if clues[cell] else "tab:blue"
                )
                style = {"color": colour, "alpha": min(1, belief.max()) ** 2, "fontsize": 10}
                axes.text(
                    cell % 9 + 0.5, cell // 9 + 0.55, digit, ha="center", va="center", **style
                )
            axes.set_axis_off()
