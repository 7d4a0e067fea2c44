"""Terminal output. Nothing is interpreted as rich's markup, so a user's text is shown as it is."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table

_quiet = ContextVar("quiet", default=False)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence `say`, `table` and `progress` inside the block. Warnings are still shown."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def say(text: object) -> None:
    """Print a line to standard output, unless inside `quiet()`.

    Ranks other than 0 are quiet, and so are a sweep's members after the first.

    Args:
        text: What to print.

    Example:
        >>> say("Read 12 series.")
        Read 12 series.
    """
    if not _quiet.get():
        print(text, flush=True)


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Lay out dicts as a plain-text table, with a column for each key and no cell cut short.

    >>> print(format_table([{"name": "a", "loss": 0.123456}, {"name": "long", "steps": 1000}]))
    name  loss    steps
    a     0.1235
    long          1,000
    """
    names = list(dict.fromkeys(name for row in rows for name in row))
    layout = Table(*names, box=None, pad_edge=False)
    for row in rows:
        layout.add_row(*(figure(row.get(name, "")) for name in names))
    text = io.StringIO()
    Console(
        file=text, width=10_000, color_system=None, force_jupyter=False, markup=False, emoji=False
    ).print(layout)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print dicts as a table, unless inside `quiet()`.

    Args:
        rows: A dict for each row. The keys are the columns' titles.

    Example:
        >>> table([{"model": "linear", "mae": 0.51234}])
        model   mae
        linear  0.5123
    """
    say(format_table(rows))


def warn(text: str) -> None:
    """Print a line to standard error, even inside `quiet()`."""
    print(text, file=sys.stderr, flush=True)


def figures(values: Mapping[str, object]) -> str:
    """Format names and numbers on one line, as in `step 1,000  loss 0.25`."""
    return "  ".join(f"{name} {figure(value)}" for name, value in values.items())


def figure(value: object) -> str:
    """Format a float with four significant digits, and a large number with commas."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours, whichever suits its size."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, Mapping[str, object] | None], None]]:
    """Yield `show(step, row)`, which moves a bar in a terminal, and otherwise prints each row."""
    console = Console(markup=False, emoji=False, highlight=False)
    text = TextColumn("{task.fields[text]}", markup=False)
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), MofNCompleteColumn(), text)
    with Progress(
        *columns, console=console, disable=_quiet.get() or not console.is_terminal, transient=True
    ) as bar:
        task = bar.add_task("", total=total, text="")

        def show(step: int, values: Mapping[str, object] | None) -> None:
            if values and (bar.disable or "val_loss" in values):
                say(figures(values))
            if values:
                bar.update(task, text=figures({"loss": values["loss"]}))
            bar.update(task, completed=step)

        yield show
