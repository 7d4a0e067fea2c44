"""Choosing a device, through torch's device-neutral API."""

import os
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree


def find_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve a device name, and check that this machine has the device.

    Args:
        name: Such as `"cpu"` or `"cuda:1"`. `"auto"` is the accelerator if there is one, and
            otherwise the CPU. Under `torchrun`, each rank gets its own accelerator.

    Returns:
        The device.

    Raises:
        ValueError: If there is no such device. The message lists the ones that exist.

    Example:
        >>> find_device("cpu")
        device(type='cpu')
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and name in ("auto", accelerator.type) and accelerator.type != "mps":
        name = f"{accelerator.type}:{os.environ.get('LOCAL_RANK', 0)}"
    if name == "auto":
        return accelerator or torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator else 0
    kind = accelerator.type if accelerator else ""
    present = ["cpu", *(f"{kind}:{i}" for i in range(count))]
    if str(name) not in present and f"{name}:0" not in present:
        raise ValueError(f"there is no device {name}: this machine has {', '.join(present)}")
    return torch.device(name)


def as_tensor(value: Any, device: torch.device, copy: bool = False) -> Tensor:
    """`torch.as_tensor`, but in single precision for MPS, which has no double precision."""
    x = torch.as_tensor(value)
    narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
    dtype = narrower.get(x.dtype, x.dtype) if device.type == "mps" else x.dtype
    return x.to(device, dtype, copy=copy)


def device_of(values: tree.Tree) -> torch.device:
    """The device of the first tensor in a tree, or the CPU if there is none."""
    found = (x.device for x in tree.leaves(values) if isinstance(x, Tensor))
    return next(found, torch.device("cpu"))
