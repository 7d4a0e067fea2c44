"""What a run shows in the terminal. Nothing is read as markup, so users' text stays text."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    print(text, flush=True)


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
        *columns, console=console, disable=not console.is_terminal, transient=True
    ) as bar:
        task = bar.add_task("", total=total, text="")

        def show(step: int, values: Mapping[str, object] | None) -> None:
            if values and (bar.disable or "val_loss" in values):
                say(figures(values))
            if values:
                bar.update(task, text=figures({"loss": values["loss"]}))
            bar.update(task, completed=step)

        yield show
