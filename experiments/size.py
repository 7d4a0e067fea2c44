"""Time the agent's sizes on this device, and pick the largest that a budget can train."""

import itertools
import json
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import fnlab
from experiments import agent
from fnlab.core.files import to_json
from fnlab.train import cli
from fnlab.train.options import Checked, listed

ON_A_GPU = {"configs": ("S,M,L,XL",), "engram": ("0,1",), "T": 2048, "micro_B": 8, "accum": 2}
ON_A_LAPTOP = {"configs": ("micro,mini,XS",), "engram": ("0",), "micro_B": 4, "accum": 1}
COLUMNS = {
    **{"config": "config", "engram": "engram", "backbone_params": "backbone"},
    **{"tokens_per_second": "tokens/s", "tflops": "TFLOP/s", "mfu": "mfu", "peak_gib": "peak GiB"},
    **{"tokens_per_param_24h": "tokens a parameter in 24 h", "error": "error"},
}


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """Run the agent's whole compiled step at each size, on random documents, and pick one."""

    configs: tuple[str, ...] | None = None
    """Presets, as A,B. Without it S,M,L,XL on a GPU, and else micro,mini,XS."""
    engram: tuple[str, ...] | None = None
    """0, 1 or 0,1. Without it both on a GPU, and else 0."""
    T: int | None = None
    """Tokens in a window. Without it 2048 on a GPU, and else each preset's own."""
    micro_B: int | None = None
    """Windows in a micro-batch. Without it 8 on a GPU, and else 4."""
    accum: int | None = None
    """Micro-batches in a step. Without it 2 on a GPU, and else 1."""
    seconds: float | None = None
    """Of timed steps in each case. Without it 120 on a GPU, and else 8."""
    hours: float = 24
    """The time that training may take."""
    memory_gib: float | None = None
    """The memory that it may take. Without it, what the device has."""
    tokens_per_param: float = 20
    """The least tokens for each parameter of the backbone."""
    out: Path = Path("size.jsonl")
    """Gets a line for each case, after those that it has. The plot goes beside it."""
    reuse: bool = False
    """Take a case from --out if it has been measured on this machine, as to try other --hours."""
    data: str = "YOUR_TEXT"
    """For the training command that is printed. It is not read."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """As for the agent."""

    def __post_init__(self) -> None:
        self.at_least(1, "T", "micro_B", "accum")
        self.positive("seconds", "hours", "memory_gib", "tokens_per_param")
        if self.engram is not None and {*listed(self.engram)} not in ({"0"}, {"1"}, {"0", "1"}):
            raise ValueError("--engram takes 0, 1 or 0,1")
        if self.out.suffix.lower() == ".png":
            raise ValueError("--out is for JSON Lines, and the plot goes beside it")


def arguments(options: Options, config: str, engram: int) -> list[str]:
    """The agent's options for a case."""
    assert options.micro_B and options.accum
    args = {"config": config, "context": options.T, "accum": options.accum}
    args |= {"batch_size": options.micro_B * options.accum}
    args |= {"tokenizer": "bpe" if cli.preset(agent.SHAPES, config)["vocab_size"] > 256 else None}
    args |= {name: x for name, x in options.given("device", "precision").items() if x != "auto"}
    words = (word for name, x in args.items() if x for word in (f"--{name}", str(x)))
    return [*words, "--engram" if engram else "--no_engram"]


def measure(chosen: agent.Options, config: Any, seconds: float) -> dict[str, Any]:
    device, perf = fnlab.train.start(chosen), fnlab.perf
    model, rate = fnlab.models.Agent(config).eval(), perf.matmul_rate(device, chosen.precision)
    params, apply = fnlab.functional(model)
    data = perf.random_documents(config.vocab_size, config.context, chosen.batch_size or 1)
    pair = agent.training_step(chosen, model, apply)
    job = fnlab.train.job("agent", chosen, *pair, params, data, {"model": vars(config)})
    row = perf.time_training(job, 2, seconds)
    flops = sum(perf.language_flops(model, data(i)) for i in range(8)) / 8 * row["steps_per_second"]
    tokens = row["examples_per_second"] * config.context
    return row | {
        **{"tokens_per_second": tokens, "tflops": flops / 1e12, "matmul_tflops": rate / 1e12},
        **{"mfu": flops / rate, "tokens_24h": round(tokens * 86_400)},
        "tokens_per_param_24h": tokens * 86_400 / model.param_counts()["backbone"],
    }


def earlier_rows(path: Path) -> list[dict[str, Any]]:
    """The cases in `--out`. A file that holds anything else is refused, as lines would spoil it."""
    content = path.read_bytes() if path.exists() else b""
    try:
        rows = [dict(json.loads(line)) for line in content.splitlines() if line.strip()]
    except ValueError, TypeError:
        rows = None
    if rows is None or not all("backbone_params" in row for row in rows if row):
        raise ValueError(f"{path} exists, and is not a file of sizes: choose another --out")
    return rows


def size(options: Options) -> None:
    device, perf, rows, cases = fnlab.find_device(options.device), fnlab.perf, [], []
    laptop = device.type in ("cpu", "mps")
    defaults: Any = ON_A_LAPTOP | {"seconds": 8} if laptop else ON_A_GPU | {"seconds": 120}
    options = replace(options, **defaults | options.given(*defaults))
    for name, engram in itertools.product(
        listed(options.configs), map(int, listed(options.engram))
    ):
        args = [*arguments(options, name, engram), "--num_steps", "100000"]
        chosen = cli.training_options("agent", agent.Options, agent.defaults, args)
        cases.append((chosen, agent.model_config(chosen, chosen.vocab_size or 256, 0)))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    earlier = earlier_rows(options.out)
    with options.out.open("a", encoding="utf-8") as out:
        for chosen, config in cases:
            row = {"config": chosen.config, "engram": int(chosen.engram), "T": config.context}
            row |= options.given("micro_B", "accum") | chosen.given("precision")
            row |= perf.machine(device)
            itemsize = fnlab.compute_dtype(chosen.precision, device).itemsize
            row |= {f"{part}_params": n for part, n in config.param_counts().items()}
            row |= {"kv_bytes_per_token_8k": config.kv_bytes_per_token(8192, itemsize)}
            if options.reuse and (same := [x for x in earlier if row.items() <= x.items()]):
                rows.append(same[-1])
                continue
            print(f"Measuring {chosen.config}{' with Engram' * chosen.engram}.", flush=True)
            rows.append(row | perf.isolated(measure, chosen, config, options.seconds))
            print(to_json(rows[-1]), end="", file=out, flush=True)
    fnlab.train.table([{title: x[key] for key, title in COLUMNS.items() if key in x} for x in rows])
    recommend(options, rows, options.memory_gib or perf.memory_limit(device) / 2**30)


def recommend(options: Options, rows: list[dict[str, Any]], memory_gib: float) -> None:
    best, reason = fnlab.perf.pick(rows, options.hours, memory_gib, options.tokens_per_param)
    plot = fnlab.loop.outputs.free_place(options.out.with_suffix(".png"))
    fnlab.perf.plot_sizes(plot, rows, options.hours, options.tokens_per_param, best)
    print(f"Wrote {options.out} and {plot}.\n{reason}")
    if best:
        steps = math.ceil(best["steps_per_second"] * 3600 * options.hours)
        args = ["--data", options.data, *arguments(options, best["config"], best["engram"])]
        program = "fnlab " if Path(sys.argv[0]).stem == "fnlab" else "python -m experiments."
        print(f"{program}agent {shlex.join(args)} --num_steps {steps}")


def main(argv: Sequence[str] | None = None) -> None:
    cli.single("size", size, argv)


if __name__ == "__main__":
    main()
