"""Reading a file of arrays or tensors without running any code from it."""

import zipfile
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file


def load_arrays(path: Path, names: Container[str] = ()) -> Any:
    """What a `.npy`, `.npz`, `.safetensors` or `.pt` file holds, memory-mapped if it can be.

    A `.npz` file cannot be, so only its arrays of the given `names` are read.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        if suffix == ".safetensors":
            return load_file(path)
        if suffix == ".npz":
            with np.load(path) as archive:
                return {name: archive[name] for name in archive if name in names}
        with path.open("rb") as file:
            if file.read(1) != b"\x80" or zipfile.is_zipfile(file):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Each format raises its own kinds of exception.
        cause = "it is damaged, or holds objects other than tensors"
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 0) or cause}") from None
    raise ValueError(
        f"{path} is not in the zip format of torch.save, the only one that torch reads safely: "
        "if you trust it, load it with weights_only=False and save it again"
    )
