"""Compile a whole function: forward, backward and update together."""

import collections
import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnlab.compile import aliasing, compiler, writes
from fnlab.compile.signature import describe as describe
from fnlab.compile.timer import timed_compilation
from fnlab.compile.variant import SHARED_MEMORY, Variant, build, through_cache
from fnlab.core import knobs, private, settings, tree
from fnlab.core.grad import is_differentiating
from fnlab.core.private import compat
from fnlab.distributed import ranks

MAX_VARIANTS = 12
_UNKNOWN = sentinel("_UNKNOWN")


def jit(
    fn: Callable[..., Any], *, donate: Sequence[int] = (), cache_key: str | None = None
) -> Jitted:
    """`fn`, compiled on its first call with each set of shapes, dtypes and Python arguments.

    As in JAX, `fn` must be pure: its Python code runs once, to be traced. It may write to
    tensors in place and close over them, but it may not read their values into Python, or draw
    from Python's or numpy's global generator.

    Args:
        donate: Positions of arguments whose memory the results may reuse, such as `(0, 1)` for a
            step. Do not read those arguments again.
        cache_key: Skips tracing in later processes. It must change whenever `fn`'s code or the
            values it closes over do. Compiled kernels are cached safely without it.
    """
    return Jitted(fn, tuple(donate), cache_key)


def is_worth_compiling(flops: float, device: torch.device) -> bool:
    """Whether one-off work would, eagerly, take a few times as long as a compile."""
    return flops > (4e12 if device.type == "cpu" else 1e15)


class Jitted:
    """A compiled function."""

    def __init__(self, fn: Callable[..., Any], donate: tuple[int, ...], key: str | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.donate, self.cache_key = fn, donate, key
        self._variants: dict[Hashable, Variant | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        transformed = private.is_tracing() or private.transforms() or is_differentiating()
        if transformed or private.is_intercepted() or knobs.are_read():
            return self.fn(*args, **kwargs)
        tensors, signature = describe((args, kwargs))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            _say_once("jit runs eagerly while an argument requires grad; use fnlab.grad inside it")
            return self.fn(*args, **kwargs)
        if self.donate and not all(x.is_contiguous() for x in tensors):
            # Results are written over contiguous tensors, whatever strides the first state has.
            args = self._with_donated(args, Tensor.contiguous)
            tensors, signature = describe((args, kwargs))
        variant = self.variant(args, kwargs, signature)
        if variant and not variant.accepts(tensors):
            _say_once(f"jit runs eagerly while {SHARED_MEMORY}")
            variant = None
        with private.deterministic():
            if variant is None:
                return self.fn(*args, **kwargs)
            if self.donate:
                _unshare(tensors, variant)
            return variant.rebuild(variant.run(tensors))

    def variant(self, args: Any, kwargs: Any, signature: Hashable = None) -> Variant | None:
        """The compiled function for such arguments, or `None` if they are run eagerly."""
        signature = (signature or describe((args, kwargs))[1], ranks.size())
        variant = self._variants.get(signature, _UNKNOWN)
        if _is_usable(variant):
            return variant
        with settings.compiler_lock:
            if not _is_usable(self._variants.get(signature, _UNKNOWN)):  # Or a thread just made it.
                if signature not in self._variants and len(self._variants) >= MAX_VARIANTS:
                    _say_once(
                        f"jit has met {MAX_VARIANTS} sets of shapes and Python arguments, and runs "
                        "further ones eagerly: pad to a few shapes, and pass changing numbers as "
                        "tensors"
                    )
                    return None
                self._variants[signature] = self._prepare(signature, args, kwargs)
            return self._variants[signature]

    def _with_donated(self, args: Any, fn: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        return tuple(tree.map_tensors(fn, x) if i in self.donate else x for i, x in enumerate(args))

    def _prepare(self, signature: Hashable, args: Any, kwargs: Any) -> Variant | None:
        mode = os.environ.get("FNLAB_JIT", "on")
        if mode not in ("on", "trace", "off"):
            raise ValueError(f"FNLAB_JIT must be on, trace or off, got {mode!r}")
        if mode == "off":
            return None
        try:
            with timed_compilation():
                return self._compile(signature, args, kwargs, mode == "on")
        except compat.CompileError as error:
            if not compat.was_reported(error.__cause__):
                _say_once(f"jit cannot compile, and runs eagerly, which is slower: {error}")
            return None

    def _compile(self, signature: Hashable, args: Any, kwargs: Any, native: bool) -> Variant:
        owners = [i for i, arg in enumerate(args) for _ in tree.split_tensors(arg)[0]]
        donated = [position for position, i in enumerate(owners) if i in self.donate]
        make = functools.partial(build, self.fn, (args, kwargs), donated, native)
        if self.cache_key is None or not native:
            return make()
        tensors = tree.split_tensors((args, kwargs))[0]
        source = compiler.source_hash(Path(__file__).parent.parent)
        key = compiler.cache_key(tensors, self.cache_key, source, signature, donated)
        return through_cache(key, make)


def _is_usable(variant: Any) -> bool:
    return variant is None or (variant is not _UNKNOWN and not variant.is_stale())


def _unshare(tensors: list[Tensor], variant: Variant) -> None:
    """Replace each donated tensor whose memory another input shares with a copy."""
    addresses = [aliasing.address(x) for x in (*tensors, *variant.closed_over)]
    if len(set(addresses)) < len(addresses):
        users = collections.Counter(addresses)
        for i in variant.donated:
            if users[addresses[i]] > 1:
                tensors[i] = tensors[i].clone()


def overwrite(donated: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Write each output over the first free donated tensor of its shape and dtype."""
    places = writes.matches(donated, outputs, range(len(donated)))
    targets = [None if place is None else donated[place] for place in places]
    # An output may be a view of what is about to be overwritten.
    values = [
        x.clone() if donated and x is not to else x for x, to in zip(outputs, targets, strict=True)
    ]
    return [
        x if to is None or x is to else to.copy_(x) for x, to in zip(values, targets, strict=True)
    ]


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
