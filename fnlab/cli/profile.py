"""`fnlab profile`: a system's data, training and inference speed, and its memory."""

import itertools
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fnlab.cli.parsing import parse_given
from fnlab.core.ranges import require_at_least
from fnlab.train.lookup import find_system
from fnlab.train.options import Options, TrainOptions, listed
from fnlab.train.resolving import resolve_options
lazy from fnlab import perf
lazy from fnlab.core.devices import find_device
lazy from fnlab.loop.console import table
lazy from fnlab.train.running import make_job

COLUMNS = {
    "preset": "preset",
    "batch_size": "batch",
    "num_params": "parameters",
    "precision": "precision",
    "steps_per_second": "steps/s",
    "examples_per_second": "examples/s",
    "peak_gib": "peak GiB",
    "finite": "finite",
    "latency_one_ms": "ms alone",
    "latency_batched_ms": "ms in a batch",
    "error": "error",
}


@dataclass(frozen=True, kw_only=True)
class Profile(Options):
    """Measure a system's data, training and inference speed, and its memory.

    Each preset runs at each batch size, in a process of its own.
    """

    system: str = "forecast"
    """The system to measure: agent, forecast, iris, nova, ternary, or one that you installed."""
    presets: tuple[str, ...] = ()
    """Values of the system's --config, as A,B. By default, its default preset."""
    batch_sizes: tuple[str, ...] = ("32,128",)
    """The batch sizes, as A,B. Each case is compiled once, and then comes from the cache."""
    steps: int = 50
    """The number of timed steps, after a warm-up."""
    data: str | None = None
    """The system's --data. By default, its built-in data."""
    options: str = ""
    """More of the system's options, as in --options="--task sudoku"."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""
    output_dir: Path = Path()
    """The folder for benchmark_<node>.json. The cases that are already in that file are kept."""

    def __post_init__(self) -> None:
        require_at_least(1, **self.flags("steps"))
        if not all(x.isdecimal() and int(x) for x in listed(self.batch_sizes) or [""]):
            raise ValueError("--batch_sizes takes whole numbers above 0, such as 32,128")

    def execute(self) -> None:
        """Measure each case, add it to the file of results, and print two tables."""
        cases = self._cases()
        machine = perf.machine(find_device(self.device))
        node = re.sub(r"[^A-Za-z0-9._-]", "_", str(machine["node"]))
        path = self.output_dir / f"benchmark_{node}.json"
        results, rows = perf.Results(path, machine), []
        for case in cases:
            what = f"{self.system} {case.config} at a batch of {case.batch_size}"
            print(f"Measuring {what}.", flush=True)
            named = {"system": self.system, "preset": case.config, "batch_size": case.batch_size}
            named |= self.given("data", "options") | case.given("precision")
            rows.append(named | perf.isolated(_measure, self.system, case, self.steps))
            results.add(named, rows[-1])
        table([{title: row[key] for key, title in COLUMNS.items() if key in row} for row in rows])
        print("Examples per second from fnlab's loader, and from a DataLoader with N workers:")
        table([_loader_columns(row) for row in rows])
        print(f"Wrote {path}.")

    def _cases(self) -> list[TrainOptions]:
        system = find_system(self.system)
        more = parse_given(system.options, f"fnlab {self.system}", shlex.split(self.options))
        shared = self.given("device") | dict(system.interpret(more)) | self.given("data")
        presets = listed(self.presets) or [shared.get("config", system.options.config)]
        return [
            resolve_options(system, shared | {"config": preset, "batch_size": size})
            for preset, size in itertools.product(presets, listed(self.batch_sizes))
        ]


def _measure(system: str, options: TrainOptions, steps: int) -> dict[str, Any]:
    return perf.profile(**vars(make_job(find_system(system), options)), steps=steps)


def _loader_columns(row: dict[str, Any]) -> dict[str, Any]:
    suffix = "_examples_per_second"
    rates = {key.removesuffix(suffix): x for key, x in row.items() if key.endswith(suffix)}
    return {"preset": row["preset"], "batch": row["batch_size"]} | rates
