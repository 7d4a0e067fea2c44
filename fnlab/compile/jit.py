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

from fnlab.compile import aliasing, compiler
from fnlab.compile.costs import Extent
from fnlab.compile.failures import raise_explained
from fnlab.compile.signature import describe
from fnlab.compile.timer import timed_compilation
from fnlab.compile.variant import SHARED_MEMORY, Call, Variant, build_variant, load_or_build
from fnlab.core import knobs, private, settings, tree
from fnlab.core.grad import is_differentiating
from fnlab.core.private import compat, tracing
from fnlab.core.user_code import short_tracebacks
from fnlab.distributed import ranks

MODES = ("auto", "on", "trace", "off")  # The values of `FNLAB_JIT`.
MAX_VARIANTS = 12
MAX_RETRACES = 2  # How often a change to a closed-over value may compile one signature again.
_NOT_TRACED = sentinel("_NOT_TRACED")


def jit[**P, R](
    fn: Callable[P, R], *, donate: Sequence[int] = (), cache_key: str | None = None
) -> Jitted[P, R]:
    """Compile a function on its first call with each set of shapes, dtypes and Python arguments.

    As in JAX, `fn` must be pure, because its Python code runs only to be traced. It may close over
    tensors and write to tensors in place. It may not read a tensor's values into Python, or draw
    from Python's or numpy's global random generator. If a Python value that it closes over changes,
    such as a number or a module's `training` flag, it is traced again. Its results carry no
    autograd history, so take gradients inside it, or around it with `fnlab.grad`.

    If torch cannot compile the function, as on a machine with no C++ compiler, it runs eagerly
    after one warning. Set the environment variable `FNLAB_JIT` to `off` to run eagerly, or to
    `trace` to run the traced operators without compiling them.

    Args:
        fn: A function whose arguments and result are trees of tensors, numbers, strings and frozen
            dataclasses.
        donate: The positions of the arguments whose memory the results may reuse, such as `(0, 1)`
            for a training step. Do not read those arguments after the call.
        cache_key: Lets later processes skip tracing. It must change whenever the code of `fn`, or
            a Python value that it closes over, changes, since `jit` then trusts it. Compiled
            kernels are cached safely without it.

    Returns:
        A callable with the signature of `fn`. It raises a `ValueError` if `fn` is not pure in the
        sense above, or if an argument is a mutable object other than a dict or a list.

    Example:
        >>> fast = jit(lambda x, scale: (scale * x).sum())
        >>> fast(torch.ones(3), 2.0)
        tensor(6.)
    """
    return Jitted(fn, tuple(donate), cache_key)


class Jitted[**P, R]:
    """The callable that `jit` returns. It keeps the variants that it has compiled."""

    def __init__(self, fn: Callable[P, R], donate: tuple[int, ...], cache_key: str | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.donate, self.cache_key = fn, donate, cache_key
        # A signature has one variant for each set of closed-over values. `None` runs eagerly.
        self._variants: dict[tuple[Hashable, ...], list[Variant | None]] = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if _is_inside_transform():
            return self.fn(*args, **kwargs)
        with short_tracebacks():
            return self._call((args, kwargs))

    def _call(self, call: Call) -> R:
        args, kwargs = call
        tensors, signature = describe(call)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            _warn_once("jit runs eagerly while an argument requires grad; use fnlab.grad inside it")
            return self.fn(*args, **kwargs)
        if self.donate and not all(x.is_contiguous() for x in tensors):
            # Results overwrite contiguous tensors, whatever strides the first state has.
            args = tuple(
                tree.map_tensors(Tensor.contiguous, arg) if i in self.donate else arg
                for i, arg in enumerate(args)
            )
            tensors, signature = describe((args, kwargs))
        variant = self.variant(args, kwargs, signature)
        if variant and not variant.accepts(tensors):
            _warn_once(f"jit runs eagerly while {SHARED_MEMORY}")
            variant = None
        with private.deterministic():
            if variant is None:
                return self.fn(*args, **kwargs)
            if self.donate:
                _clone_shared_donations(tensors, variant)
            try:
                return variant.rebuild(variant.run(tensors))
            except Exception as error:
                raise_explained(error, variant, lambda: self.fn(*args, **kwargs))

    def variant(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        signature: Hashable = None,
        extent: Extent | float = "everything",
    ) -> Variant | None:
        """Find or compile the variant for these arguments, without running it.

        Args:
            args: The positional arguments of a call.
            kwargs: Its keyword arguments.
            signature: What `describe` gives for the call, if that is known already.
            extent: How much to compile, or the number of calls from which to decide that.

        Returns:
            The variant, or `None` if such calls run eagerly.
        """
        signature = signature or describe((args, kwargs))[1]
        key = (signature, ranks.size(), extent)
        if (variant := self._find(key)) is not _NOT_TRACED:
            return variant
        with settings.compiler_lock:
            # Another thread may have compiled it while this one waited for the lock.
            if (variant := self._find(key)) is not _NOT_TRACED:
                return variant
            if len({signature, *(known[0] for known in self._variants)}) > MAX_VARIANTS:
                _warn_once(
                    f"jit has met {MAX_VARIANTS} sets of shapes and Python arguments, and runs "
                    "further ones eagerly: pad to a few shapes, and pass changing numbers as "
                    "tensors"
                )
                return None
            outdated = self._variants.get(key, [])
            if len(outdated) > MAX_RETRACES and (latest := outdated[-1]):
                _warn_once(
                    f"jit runs eagerly, which is slower, because {latest.changed_value()} keeps "
                    "changing between calls: pass it as a tensor, or make it a tensor that you "
                    "change in place"
                )
                variant = None
            else:
                variant = self._try_compiling(key, (args, kwargs), extent)
            self._variants.setdefault(key, []).append(variant)
            return variant

    def _find(self, key: tuple[Hashable, ...]) -> Any:
        """Return the variant that is valid now, `None` to run eagerly, or else `_NOT_TRACED`."""
        for variant in self._variants.get(key, ()):
            if variant is None or not variant.changed_value():
                return variant
        return _NOT_TRACED

    def _try_compiling(self, key: Hashable, call: Call, extent: Extent | float) -> Variant | None:
        if (mode := jit_mode()) == "off":
            return None
        try:
            with timed_compilation():
                return self._compile(key, call, "nothing" if mode == "trace" else extent)
        except compat.CompileError as error:
            if not compat.was_reported(error.__cause__):
                _warn_once(f"jit cannot compile, and runs eagerly, which is slower: {error}")
            can_replay = isinstance(error, compat.BuildError) and extent != "nothing"
        return self._try_compiling(key, call, "nothing") if can_replay else None

    def _compile(self, key: Hashable, call: Call, extent: Extent | float) -> Variant:
        argument_of_tensor = [
            i for i, arg in enumerate(call[0]) for _ in tree.split_tensors(arg)[0]
        ]
        donated = [position for position, i in enumerate(argument_of_tensor) if i in self.donate]
        guarded = self.cache_key is None  # A key stands for the closed-over Python values.
        build = functools.partial(
            build_variant, self.fn, call, donated, extent=extent, guarded=guarded
        )
        if self.cache_key is None or jit_mode() == "trace":
            return build()
        tensors = tree.split_tensors(call)[0]
        fnlab_source = compiler.source_hash(Path(__file__).parent.parent)
        entry = compiler.cache_key(tensors, self.cache_key, fnlab_source, key, donated)
        return load_or_build(entry, build)


def jit_mode() -> str:
    """Return the value of the environment variable `FNLAB_JIT`."""
    if (mode := os.environ.get("FNLAB_JIT", "auto")) not in MODES:
        raise ValueError(f"FNLAB_JIT must be auto, on, trace or off, got {mode!r}")
    return mode


def _is_inside_transform() -> bool:
    """Whether something around the caller must see each operator, so that `fn` runs as it is."""
    return bool(
        private.is_tracing()
        or private.transforms()
        or is_differentiating()
        or tracing.has_dual_tensors()
        or private.is_intercepted()
        or knobs.are_read()
    )


def _clone_shared_donations(tensors: list[Tensor], variant: Variant) -> None:
    """Replace each donated tensor that shares its memory with another input by a copy."""
    addresses = [aliasing.storage_address(x) for x in (*tensors, *variant.closed_over)]
    if len(set(addresses)) < len(addresses):
        counts = collections.Counter(addresses)
        for i in variant.donated:
            if counts[addresses[i]] > 1:
                tensors[i] = tensors[i].clone()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
