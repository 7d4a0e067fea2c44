"""The task files of ARC, the Abstraction and Reasoning Corpus."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from fnlab.data.pairs.examples import Example
from fnlab.data.tables import format_suffix, open_text
from fnlab.data.tables.files import DAMAGE, naming_errors

MAX_NESTING = 2  # A file is one task, tasks by name, or such collections by the name of a split.


def read_arc(path: Path) -> list[Example]:
    """The pairs of all the ARC tasks in a file. Any other file gives none."""
    if format_suffix(path) != ".json":
        return []
    document = _load(path)
    if beside := solutions_beside(path):
        with naming_errors(beside):
            _add_solutions(document, _load(beside))
    tasks = _tasks(document, str(path), MAX_NESTING)
    return [example for where, task in tasks for example in _examples(task, where)]


def solutions_beside(path: Path) -> Path | None:
    """Kaggle keeps the test outputs of `NAME_challenges.json` in `NAME_solutions.json`."""
    beside = path.with_name(path.name.replace("challenges.json", "solutions.json"))
    return beside if beside != path and beside.exists() else None


def _load(path: Path) -> Any:
    try:
        with open_text(path) as file:
            return json.load(file)
    except (ValueError, RecursionError, *DAMAGE):  # The reader of tables names the cause.
        return None


def _add_solutions(tasks: Any, solutions: Any) -> None:
    try:
        for name, task in tasks.items():
            for pair, output in zip(task["test"], solutions[name], strict=True):
                pair["output"] = output
    except AttributeError, KeyError, TypeError:
        raise ValueError("it does not hold the test outputs of the challenges beside it") from None


def _tasks(node: Any, where: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, dict) and isinstance(node.get("train"), list):
        yield where, node
    elif depth and isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node, 1):
            yield from _tasks(child, f"{where}, {name}", depth - 1)


def _examples(task: dict[str, Any], where: str) -> Iterator[Example]:
    # A task is known by its demonstrations, so its file may be renamed or merged with others.
    name = xxhash.xxh3_64_hexdigest(json.dumps(task["train"], sort_keys=True).encode())
    for part in ("train", "test"):
        pairs = task.get(part, [])
        for number, pair in enumerate(pairs if isinstance(pairs, list) else [pairs], 1):
            place = f"{where}, {part} pair {number}"
            if not isinstance(pair, dict) or "input" not in pair:
                raise ValueError(f"{place}: expected an object with an input and an output")
            yield Example(pair["input"], pair.get("output"), place, name, part == "test")
