"""A machine's file of measurements."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.core.files import to_json, write_text


class Results:
    """A JSON file that holds a machine's description, and its measurements under `results`.

    Args:
        path: The file. If it exists, its rows are kept.
        machine: The description from `fnlab.perf.machine`.

    Raises:
        ValueError: If the file exists and holds something else.
    """

    def __init__(self, path: Path, machine: Mapping[str, Any]) -> None:
        self.path, self.machine = path, machine
        try:
            saved = json.loads(path.read_bytes()) if path.exists() else {**machine, "results": []}
        except ValueError:
            saved = None
        if not isinstance(saved, dict) or saved.keys() != {*machine, "results"}:
            raise ValueError(f"{path} is not a file of results: move it away")
        self.rows = list(saved["results"])
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, case: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        """Write the measurements `row` for the settings `case`, replacing its earlier row."""
        case = {"data": None, **case, **self.machine}
        kept = [x for x in self.rows if any(x.get(key) != value for key, value in case.items())]
        self.rows = [*kept, {**case, **row}]
        write_text(self.path, to_json({**self.machine, "results": self.rows}, indent=2))
