"""Measure a system's data, training and inference speed, and its memory."""

import importlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import fnlab
from fnlab.train import cli
from fnlab.train.options import Checked, listed

COLUMNS = {
    **{"preset": "preset", "batch_size": "batch", "num_params": "parameters"},
    "precision": "precision",
    **{"steps_per_second": "steps/s", "examples_per_second": "examples/s", "peak_gib": "peak GiB"},
    **{"finite": "finite", "latency_one_ms": "ms alone", "latency_batched_ms": "ms in a batch"},
    "error": "error",
}


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """Profile each preset at each batch size, in a process of its own."""

    system: Literal["forecast", "agent", "iris", "nova", "ternary"] = "forecast"
    """What to measure."""
    presets: tuple[str, ...] = ()
    """Values of the system's --config, as A,B. Without it, its default."""
    batch_sizes: tuple[str, ...] = ("32,128",)
    """As A,B. Each case is compiled once, and then comes from the cache."""
    steps: int = 50
    """Timed steps, after a warm-up."""
    data: str | None = None
    """As for the system. Without it, built-in data."""
    options: str = ""
    """More of the system's options, as in --options="--task sudoku"."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""
    output_dir: Path = Path()
    """The folder for benchmark_<node>.json, whose earlier cases are kept."""

    def __post_init__(self) -> None:
        self.at_least(1, "steps")
        if not all(x.isdecimal() and int(x) for x in listed(self.batch_sizes) or [""]):
            raise ValueError("--batch_sizes takes whole numbers above 0, such as 32,128")


def measure(system: str, chosen: Any, steps: int) -> dict[str, Any]:
    job = importlib.import_module(f"experiments.{system}").train(chosen)
    return fnlab.perf.profile(**vars(job), steps=steps)


def profile(options: Options) -> None:
    system, cases = importlib.import_module(f"experiments.{options.system}"), []
    shared = ["--device", options.device, *shlex.split(options.options)]
    for preset in listed(options.presets) or [system.Options.config]:
        for size in listed(options.batch_sizes):
            args = [*shared, "--config", preset, "--batch_size", size]
            args += ["--data", options.data] if options.data else []
            cases.append(
                cli.training_options(options.system, system.Options, system.defaults, args)
            )
    machine = fnlab.perf.machine(fnlab.find_device(options.device))
    path = (
        options.output_dir
        / f"benchmark_{re.sub(r'[^A-Za-z0-9._-]', '_', str(machine['node']))}.json"
    )
    results, rows = fnlab.perf.Results(path, machine), []
    for case in cases:
        print(
            f"Measuring {options.system} {case.config} at a batch of {case.batch_size}.", flush=True
        )
        named = {"system": options.system, "preset": case.config, "batch_size": case.batch_size}
        named |= options.given("data", "options") | case.given("precision")
        rows.append(named | fnlab.perf.isolated(measure, options.system, case, options.steps))
        results.add(named, rows[-1])
    fnlab.train.table([{title: x[key] for key, title in COLUMNS.items() if key in x} for x in rows])
    print("Examples a second from fnlab's loader, and from a DataLoader with N workers:")
    fnlab.train.table(
        [{"preset": x["preset"], "batch": x["batch_size"]} | loader_columns(x) for x in rows]
    )
    print(f"Wrote {path}.")


def loader_columns(row: dict[str, Any]) -> dict[str, float]:
    suffix = "_examples_per_second"
    return {key.removesuffix(suffix): x for key, x in row.items() if key.endswith(suffix)}


def main(argv: Sequence[str] | None = None) -> None:
    cli.single("profile", profile, argv)


if __name__ == "__main__":
    main()
