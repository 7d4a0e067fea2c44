"""Which precision a command's `--precision auto` stands for."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from fnlab.core.devices import find_device
from fnlab.core.precision import DTYPES, compute_dtype
from fnlab.train.options import TrainOptions

# The values of ONEDNN_MAX_CPU_ISA that keep oneDNN from using bf16 instructions on x86.
ISAS_WITHOUT_BF16 = (
    "SSE41",
    "AVX",
    "AVX2",
    "AVX2_VNNI",
    "AVX2_VNNI_2",
    "AVX512_CORE",
    "AVX512_CORE_VNNI",
)


def cpu_has_bf16() -> bool:
    """Whether torch multiplies bf16 matrices with this processor's own instructions.

    It does so through oneDNN, and on Arm through the Arm Compute Library behind that. Anywhere
    else bf16 is emulated, which is slower than fp32.
    """
    onednn, capabilities = torch.backends.mkldnn, torch.cpu.get_capabilities()
    if not (onednn.is_available() and onednn.enabled):
        return False
    if capabilities.get("bf16"):
        return bool(onednn.is_acl_available())
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(native) and limit.upper() not in ISAS_WITHOUT_BF16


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
