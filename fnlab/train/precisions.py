"""Which precision a command's `--precision auto` stands for."""

from collections.abc import Mapping
from typing import Any

from fnlab.core.cpu import cpu_has_bf16
from fnlab.core.devices import find_device
from fnlab.core.precision import DTYPES, compute_dtype
from fnlab.train.options import TrainOptions


def step_precision(precision: str, device: str) -> str:
    """The name of the precision that `make_step(precision=...)` computes in on a device."""
    if precision != "auto":
        return precision
    dtype = compute_dtype(precision, find_device(device))
    return next(name for name in DTYPES if DTYPES[name] == dtype)


def default_precision(options: TrainOptions) -> str:
    """The precision of a new run that names none."""
    if find_device(options.device).type == "cpu" and options.bf16_on_cpu and cpu_has_bf16():
        return "bf16"
    return step_precision("auto", options.device)


def stored_precision(config: Mapping[str, Any], device: str) -> str:
    """The precision that a run trained in.

    Release 0.1.0 recorded `"auto"`, and left the choice to `make_step`. Unless such a run names
    the CPU, it is taken to have trained on the kind of `device` that it is resumed on.
    """
    return step_precision(config["precision"], "cpu" if config["device"] == "cpu" else device)
