"""Train any model with ternary weights, with no float master copy and no float moments."""

from fnlab.methods.ternary.auditing import audit
from fnlab.methods.ternary.linear import check_backend, with_packed_matmuls
from fnlab.methods.ternary.packing import count, pack, unpack
from fnlab.methods.ternary.stepping import make_step
from fnlab.methods.ternary.voting import updater

__all__ = [
    "audit",
    "check_backend",
    "count",
    "make_step",
    "pack",
    "unpack",
    "updater",
    "with_packed_matmuls",
]
