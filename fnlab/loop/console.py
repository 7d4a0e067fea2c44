"""What a run shows in the terminal. Nothing is read as markup, so users' text stays text."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

_quiet = ContextVar("quiet", default=False)


def _console(width: int | None = None) -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=width)


@contextmanager
def quiet() -> Iterator[None]:
    """Inside, only warnings are shown."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def say(text: object) -> None:
    if not _quiet.get():
        print(text, flush=True)


def table(rows: Sequence[Mapping[str, object]]) -> None:
    """Rows under their keys, with no cell cut short."""
    shown = Table(*{name: None for row in rows for name in row}, box=None, pad_edge=False)
    for row in rows:
        shown.add_row(*(figure(row.get(str(column.header), "")) for column in shown.columns))
    with (console := _console(width=1000)).capture() as captured:
        console.print(shown)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def figures(values: Mapping[str, object]) -> str:
    """Names and numbers on one line."""
    return "  ".join(f"{name} {figure(value)}" for name, value in values.items())


def figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, Mapping[str, object] | None], None]]:
    """Gives `show(step, values)`: a live bar in a terminal, and else a line for each `values`."""
    console = _console()
    text = TextColumn("{task.fields[text]}", markup=False)
    columns = (*Progress.get_default_columns()[1:], MofNCompleteColumn(), text)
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
