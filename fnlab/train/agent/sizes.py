"""`fnlab size`: time the agent's sizes, and pick the largest that a budget can train."""

import itertools
import json
import math
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from fnlab.core import ranges
from fnlab.core.files import to_json
from fnlab.models.agent_presets import SHAPES
from fnlab.train.agent import SYSTEM
from fnlab.train.options import Options, listed, preset
from fnlab.train.resolving import resolve_options
lazy from fnlab import perf
lazy from fnlab.core.devices import find_device
lazy from fnlab.loop.console import table
lazy from fnlab.loop.outputs import free_place
lazy from fnlab.train.agent.measuring import describe, measure
lazy from fnlab.train.agent.picking import pick, plot_sizes

GPU_DEFAULTS: dict[str, Any] = {
    "configs": ("S,M,L,XL",),
    "engram": ("0,1",),
    "T": 2048,
    "micro_B": 8,
    "accum": 2,
    "seconds": 120,
}
LAPTOP_DEFAULTS: dict[str, Any] = {
    "configs": ("micro,mini,XS",),
    "engram": ("0",),
    "micro_B": 4,
    "accum": 1,
    "seconds": 8,
}
COLUMNS = {
    "config": "config",
    "engram": "engram",
    "backbone_params": "backbone",
    "tokens_per_second": "tokens/s",
    "tflops": "TFLOP/s",
    "mfu": "mfu",
    "peak_gib": "peak GiB",
    "tokens_per_param_24h": "tokens per parameter in 24 h",
    "error": "error",
}


@dataclass(frozen=True, kw_only=True)
class Size(Options):
    """Time the agent's sizes on this device, and pick the largest that a budget can train.

    Each size runs the agent's whole compiled step on random documents.
    """

    configs: tuple[str, ...] | None = None
    """The presets to measure, as A,B. By default S,M,L,XL on a GPU, and else micro,mini,XS."""
    engram: tuple[str, ...] | None = None
    """Without Engram (0), with it (1), or both (0,1). By default both on a GPU, and else 0."""
    T: int | None = None
    """Tokens in a window. By default 2048 on a GPU, and else each preset's own."""
    micro_B: int | None = None
    """Windows in a micro-batch. By default 8 on a GPU, and else 4."""
    accum: int | None = None
    """Micro-batches in a step. By default 2 on a GPU, and else 1."""
    seconds: float | None = None
    """How long to time each case. By default 120 on a GPU, and else 8."""
    hours: float = 24
    """The time that training may take."""
    memory_gib: float | None = None
    """The memory that training may take. By default, what the device has."""
    tokens_per_param: float = 20
    """The fewest training tokens that each parameter of the backbone must get."""
    out: Path = Path("size.jsonl")
    """A line for each case is appended to this file. The plot goes beside it."""
    reuse: bool = False
    """Take a case from --out if this machine has measured it, for example to try other --hours."""
    data: str = "YOUR_TEXT"
    """The --data of the training command that is printed. It is not read."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The agent's --precision."""

    def __post_init__(self) -> None:
        ranges.require_at_least(1, **self.flags("T", "micro_B", "accum"))
        ranges.require_positive(**self.flags("seconds", "hours", "memory_gib", "tokens_per_param"))
        if self.engram is not None and {*listed(self.engram)} not in ({"0"}, {"1"}, {"0", "1"}):
            raise ValueError("--engram takes 0, 1 or 0,1")
        if self.out.suffix.lower() == ".png":
            raise ValueError("--out is for JSON Lines, and the plot goes beside it")

    def execute(self) -> None:
        """Measure each size, print a table, and print the command that trains the best one."""
        device = find_device(self.device)
        defaults = LAPTOP_DEFAULTS if device.type in ("cpu", "mps") else GPU_DEFAULTS
        options = replace(self, **defaults | self.given(*defaults))
        rows = options._measure_all()
        table([{title: row[key] for key, title in COLUMNS.items() if key in row} for row in rows])
        options._recommend(rows, self.memory_gib or perf.memory_limit(device) / 2**30)

    def _agent_options(self, config: str, engram: bool) -> dict[str, Any]:
        """The options that the agent is given for one case."""
        assert self.micro_B and self.accum
        given = {
            "config": config,
            "context": self.T,
            "accum": self.accum,
            "batch_size": self.micro_B * self.accum,
            "tokenizer": "bpe" if preset(SHAPES, config)["vocab_size"] > 256 else None,
            "device": self.device,
            "precision": self.precision,
            "engram": engram,
        }
        return {name: value for name, value in given.items() if value not in (None, "auto")}

    def _measure_all(self) -> list[dict[str, Any]]:
        cases = [
            resolve_options(SYSTEM, self._agent_options(name, on == "1") | {"num_steps": 100_000})
            for name, on in itertools.product(listed(self.configs), listed(self.engram))
        ]
        rows = [describe(case) for case in cases]
        self.out.parent.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_rows(self.out)
        with self.out.open("a", encoding="utf-8") as out:
            for case, row in zip(cases, rows, strict=True):
                if self.reuse and (same := [x for x in earlier if row.items() <= x.items()]):
                    row |= same[-1]
                    continue
                print(
                    f"Measuring {case.config}{' with Engram' if case.engram else ''}.", flush=True
                )
                row |= perf.isolated(measure, case, self.seconds)
                print(to_json(row), end="", file=out, flush=True)
        return rows

    def _recommend(self, rows: list[dict[str, Any]], memory_gib: float) -> None:
        best, reason = pick(rows, self.hours, memory_gib, self.tokens_per_param)
        plot = free_place(self.out.with_suffix(".png"))
        plot_sizes(plot, rows, self.hours, self.tokens_per_param, best)
        print(f"Wrote {self.out} and {plot}.\n{reason}")
        if best is None:
            return
        given = {"data": self.data} | self._agent_options(best["config"], best["engram"])
        given["num_steps"] = math.ceil(best["steps_per_second"] * 3600 * self.hours)
        engram = "--engram" if given.pop("engram") else "--no_engram"
        words = [word for name, value in given.items() for word in (f"--{name}", str(value))]
        program = "fnlab " if Path(sys.argv[0]).stem == "fnlab" else "python -m experiments."
        print(f"{program}agent {shlex.join([*words, engram])}")


def _earlier_rows(path: Path) -> list[dict[str, Any]]:
    """The cases in `--out`. Any other file is refused, since appending would spoil it."""
    content = path.read_bytes() if path.exists() else b""
    try:
        rows = [dict(json.loads(line)) for line in content.splitlines() if line.strip()]
    except ValueError, TypeError:
        rows = None
    if rows is None or not all("backbone_params" in row for row in rows if row):
        raise ValueError(f"{path} exists, and is not a file of sizes: choose another --out")
    return rows
