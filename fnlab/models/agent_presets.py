"""The agent's sizes. This module loads without torch, so that the command line can read it."""

from typing import Any


def _large(width: int, layers: int, heads: int) -> dict[str, Any]:
    shape = {"width": width, "layers": layers, "heads": heads, "kv_heads": 2}
    return shape | {"context": 2048, "vocab_size": 32_768}


SHAPES: dict[str, dict[str, Any]] = {
    "nano": {"width": 64, "layers": 2, "heads": 2, "kv_heads": 1, "context": 64, "vocab_size": 256},
    "micro": {
        "width": 128,
        "layers": 3,
        "heads": 4,
        "kv_heads": 1,
        "context": 256,
        "vocab_size": 256,
    },
    "mini": {
        "width": 192,
        "layers": 4,
        "heads": 6,
        "kv_heads": 2,
        "context": 256,
        "vocab_size": 256,
    },
    "S": _large(512, 12, 8),
    "M": _large(640, 16, 10),
    "L": _large(768, 18, 12),
    "XL": _large(1024, 20, 16),
}
