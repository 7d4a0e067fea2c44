"""MRPT's sizes. This module loads without torch, for a quick `--help`."""

from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
    "small": {"width": 48, "layers": 2, "heads": 3, "patches": 8},
    "spec": {"width": 128, "layers": 3, "heads": 4, "patches": 16},
    "base": {"width": 256, "layers": 6, "heads": 8, "patches": 16},
}
