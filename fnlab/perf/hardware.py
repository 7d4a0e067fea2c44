"""The machine that a measurement runs on, and its peak matmul rate."""

import platform
from functools import partial

import torch
import torch.nn.functional as F

from fnlab.core.precision import compute_dtype
from fnlab.perf.timing import seconds_per_call


def machine(device: torch.device) -> dict[str, object]:
    """Describe the machine that a measurement runs on.

    Args:
        device: The device that is measured.

    Returns:
        The host's name as `node`, the `chip`, the `device`, the version of `torch`, and the number
        of `threads`.

    Example:
        >>> machine(torch.device("cpu"))["device"]
        'cpu'
    """
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    chip = name(device) if name else torch.cpu.get_capabilities().get("cpu_name")
    found = {"node": platform.node(), "chip": chip or platform.machine(), "device": str(device)}
    return found | {"torch": str(torch.__version__), "threads": torch.get_num_threads()}


def matmul_rate(device: torch.device, precision: str = "auto") -> float:
    """Measure how fast the device multiplies large square matrices.

    Args:
        device: The device to measure.
        precision: `"fp32"`, `"bf16"`, `"fp16"` or `"auto"`, as for `fnlab.make_step`.

    Returns:
        FLOPs per second, as the best of a few tries, sizes and libraries.

    Example:
        ```python
        teraflops = fnlab.perf.matmul_rate(torch.device("cpu"), "fp32") / 1e12
        ```
    """
    dtype, rates = compute_dtype(precision, device), []
    for side in (512, 1024) if device.type == "cpu" else (4096, 8192):
        pairs = [tuple(torch.randn(2, side, side, device=device).to(dtype))]
        if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            pairs.append(tuple(x.to_mkldnn() for x in pairs[0]))
        for pair in pairs * 4:
            rates.append(2 * side**3 / seconds_per_call(partial(F.linear, *pair), device, 2, 0.05))
    return max(rates)
