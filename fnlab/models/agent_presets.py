"""The agent's sizes. This module loads without torch, so that the command line can read it."""

from typing import Any


def _shape(
    width: int, layers: int, heads: int, kv_heads: int = 2, context: int = 2048, vocab: int = 32_768
) -> dict[str, Any]:
    shape = {"width": width, "layers": layers, "heads": heads, "kv_heads": kv_heads}
    return shape | {"context": context, "vocab_size": vocab}


SHAPES: dict[str, dict[str, Any]] = {
    "nano": _shape(64, 2, 2, 1, 64, 256),
    "micro": _shape(96, 3, 2, 1, 128, 256),
    "mini": _shape(192, 4, 3, 1, 256, 256),
    "XS": _shape(320, 8, 5, 1, 512, 4096),
    "S": _shape(512, 12, 8),
    "M": _shape(640, 16, 10),
    "L": _shape(768, 18, 12),
    "XL": _shape(1024, 20, 16),
}
