"""Reading a `.pt` file without running any code from it."""

import zipfile
from pathlib import Path
from typing import Any

import torch


def load_tensors(path: Path) -> Any:
    """Load what `torch.save` wrote, with its tensors memory-mapped on the CPU."""
    with path.open("rb") as file:
        is_pickle = file.read(1) == b"\x80" and not zipfile.is_zipfile(file)
    if is_pickle:
        raise ValueError(
            f"{path} is not in the zip format of torch.save, the only one that torch reads safely: "
            "if you trust it, load it with weights_only=False and save it again"
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"cannot read {path}: it is damaged, or holds objects other than tensors"
        ) from None
