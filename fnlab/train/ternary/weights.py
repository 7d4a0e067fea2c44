"""ARB's weights as they are stored, and as the floats that the network takes."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fnlab.checkpoint.exports import is_export, load_export
from fnlab.core import private
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.loop.run import Run
from fnlab.methods import ternary
from fnlab.methods.lora import with_lora
from fnlab.methods.ternary.packing import is_placeholder
from fnlab.methods.ternary.two_bits import suits_two_bits, with_two_bit_weights
from fnlab.models.arb import Arb, ArbConfig

# The packed weights under "params", and in a fine-tuned model the float "adapters".
type StoredWeights = dict[str, Tree]


def stored_weights(saved: Mapping[str, Any]) -> StoredWeights:
    """The weights in a checkpoint or an export."""
    if frozen := saved.get("opt_state", {}).get("model"):  # A fine-tuning run's checkpoint.
        return {"params": frozen, "adapters": saved["params"]}
    return {name: saved[name] for name in ("params", "adapters") if name in saved}


def load_weights(path: Path) -> StoredWeights:
    """The weights of an export, or of a run's best healthy checkpoint."""
    return stored_weights(
        load_export(path) if is_export(path) else Run(path).load_healthy(best=True)
    )


def as_floats(weights: StoredWeights, lazily: bool = False) -> Tree:
    """The network's parameters. With `lazily`, a large layer stays packed until it is used."""
    lazily = lazily and "adapters" not in weights
    unpacked = ternary.unpack(weights["params"], lambda name: lazily and not Arb.is_table(name))
    return with_lora(unpacked, weights.get("adapters", {}))


def for_sampling(weights: StoredWeights) -> Tree | None:
    """The network's parameters, with its large layers in two bits a weight, if any can be."""
    packed = weights["params"]

    def stays_packed(name: str) -> bool:
        return not Arb.is_table(name) and suits_two_bits(packed[name])

    if "adapters" in weights:
        return None
    params = with_two_bit_weights(ternary.unpack(packed, stays_packed))
    return params if any(map(is_placeholder, params.values())) else None


def network(shape: Mapping[str, Any]) -> Any:
    """The `apply` of an ARB that holds no weights of its own."""
    return functional(Arb.without_weights(ArbConfig(**shape)))[1]


def packed_method(apply: Callable[..., Any], method: str, backend: str) -> Callable[..., Any]:
    """One of the network's methods, which multiplies by packed weights where `backend` says so."""
    return ternary.with_packed_matmuls(partial(apply, method=method), backend)


def decoder(apply: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """The network's `decode`, for weights from `as_floats` of which none stayed packed."""
    packed, plain = packed_method(apply, "decode", backend), partial(apply, method="decode")

    def decode(*args: Any) -> Any:
        # Otherwise no layer would read packed weights, and looking for one slows every operator.
        return (packed if backend == "triton" or private.is_tracing() else plain)(*args)

    return decode
