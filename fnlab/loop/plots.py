"""Pictures that runs write. Labels are drawn as typed, never as mathematics."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import matplotlib
lazy from matplotlib.figure import Figure

from fnlab.loop.outputs import write_output


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a matplotlib figure of this size in inches, and save it as a PNG after the block.

    If the user has a file at `path`, the picture gets another name.
    """
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawn = Figure((width, height), dpi=110, layout="constrained")
        yield drawn
        picture = io.BytesIO()
        drawn.savefig(picture, format="png")
        write_output(path, picture.getvalue())


def plot_losses(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Plot the training and validation losses of a run's log."""
    with figure(path, 6.4, 3.8) as drawn:
        axes = drawn.subplots()
        for name, label, style in (
            ("loss", "training", ".-" if len(rows) < 30 else "-"),
            ("val_loss", "validation", "o-"),
        ):
            if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
                axes.legend()
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
