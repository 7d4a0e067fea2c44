"""Compile a whole function: forward, backward and update together."""

import dataclasses
import functools
import os
import pickle
import time
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnlab.core import compiler, knobs, private, ranks, scope, tree
from fnlab.core.cache import cached
from fnlab.core.cuda_graphs import Graphed
from fnlab.core.grad import is_differentiating
from fnlab.core.program import Program, assemble

MAX_VARIANTS = 12
# Compared by identity, and yet they cannot change between calls.
_FIXED = (torch.dtype, type, types.FunctionType, types.NoneType)

Rebuild = Callable[[Sequence[Tensor]], Any]


def jit(
    fn: Callable[..., Any], *, donate: Sequence[int] = (), cache_key: str | None = None
) -> Jitted:
    """`fn`, compiled on its first call with each set of shapes, dtypes and Python arguments.

    As in JAX, `fn` must be pure: its Python code runs once, to be traced.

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

    compile_seconds = 0.0  # What all of them have spent on tracing and compiling.

    def __init__(self, fn: Callable[..., Any], donate: tuple[int, ...], key: str | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.donate, self.cache_key = fn, donate, key
        self._variants: dict[Hashable, _Variant | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        transformed = private.is_tracing() or private.transforms() or is_differentiating()
        if transformed or scope.active() or knobs.are_read():
            return self.fn(*args, **kwargs)
        tensors, signature = describe((args, kwargs))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            _say_once("jit runs eagerly while an argument requires grad; use fnlab.grad inside it")
            return self.fn(*args, **kwargs)
        variant = self.variant(args, kwargs, signature)
        with private.deterministic():
            return self.fn(*args, **kwargs) if variant is None else variant(tensors)

    def variant(self, args: Any, kwargs: Any, signature: Hashable = None) -> _Variant | None:
        """The compiled function for such arguments, or `None` if they are run eagerly."""
        signature = (signature or describe((args, kwargs))[1], ranks.size())
        variant = self._variants.get(signature)
        if variant is None and signature not in self._variants:
            variant = self._prepare(signature, args, kwargs)
        return variant

    def _prepare(self, signature: Hashable, args: Any, kwargs: Any) -> _Variant | None:
        mode = os.environ.get("FNLAB_JIT", "on")
        if mode not in ("on", "trace", "off"):
            raise ValueError(f"FNLAB_JIT must be on, trace or off, got {mode!r}")
        if len(self._variants) >= MAX_VARIANTS:
            _say_once(
                f"jit has met {MAX_VARIANTS} sets of shapes and Python arguments, and runs further "
                "ones eagerly: pad to a few shapes, and pass changing numbers as tensors"
            )
            return None
        variant, start = None, time.perf_counter()
        if mode != "off":
            try:
                variant = self._compile(signature, args, kwargs, mode == "on")
            except compiler.CompileError as error:
                _say_once(f"jit cannot compile, and runs eagerly, which is slower: {error}")
        Jitted.compile_seconds += time.perf_counter() - start
        self._variants[signature] = variant
        return variant

    def _compile(self, signature: Hashable, args: Any, kwargs: Any, native: bool) -> _Variant:
        tensors, with_inputs = tree.split_tensors((args, kwargs))
        owners = [i for i, arg in enumerate(args) for _ in tree.split_tensors(arg)[0]]
        donated = [position for position, i in enumerate(owners) if i in self.donate]

        @functools.cache
        def build() -> tuple[Program, Rebuild]:
            rebuilds = []

            def flat(*inputs: Tensor) -> list[Tensor]:
                args, kwargs = with_inputs(inputs)
                result = self.fn(*args, **kwargs)
                for leaf in tree.leaves(result):
                    if not isinstance(leaf, Tensor):
                        _constant(leaf, result)
                outputs, rebuild = tree.split_tensors(result)
                rebuilds.append(rebuild)
                return overwrite([inputs[i] for i in donated], outputs)

            with torch.no_grad():
                traced = private.trace(flat, tensors)
                backend = compiler.compile_stage if native else compiler.interpret
                return assemble(traced, backend), rebuilds[0]

        if self.cache_key is not None and native:
            source = compiler.source_hash(Path(__file__).parent.parent)
            key = compiler.cache_key(tensors, self.cache_key, source, signature, donated)
            return _Variant(*_through_cache(key, build), donated, tensors)
        return _Variant(*build(), donated, tensors)


class _Variant:
    def __init__(
        self, program: Program, rebuild: Rebuild, donated: list[int], like: list[Tensor]
    ) -> None:
        constants = [*program.literals.values(), *program.captured.values()]
        on_cuda = like and all(x.is_cuda for x in (*like, *constants))
        self.graphs = on_cuda and not program.waits and ranks.stay_on_the_gpu()
        self.program, self.rebuild, self.donated = program, rebuild, donated
        self.run = self.runner()
        self.captured = {x.untyped_storage().data_ptr() for x in program.captured.values()}

    def runner(self) -> Callable[[list[Tensor]], list[Tensor]]:
        """The program, with a CUDA graph of its own."""
        return Graphed(self.program) if self.graphs else self.program

    def __call__(self, tensors: list[Tensor]) -> Any:
        if self.donated:
            # Memory that another input shares cannot be overwritten.
            storages = [x.untyped_storage().data_ptr() for x in tensors]
            shared = len({*storages, *self.captured}) < len(storages) + len(self.captured)
            for i in self.donated:
                if not tensors[i].is_contiguous() or (
                    shared and (storages.count(storages[i]) > 1 or storages[i] in self.captured)
                ):
                    tensors[i] = tensors[i].clone(memory_format=torch.contiguous_format)
        return self.rebuild(self.run(tensors))


def describe(values: Any) -> tuple[list[Tensor], Hashable]:
    """The tensors, and all else that a trace depends on."""
    leaves = tree.leaves(values)
    described = [
        (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else _constant(x, values)
        for x in leaves
    ]
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    return tensors, (tree.ordered_structure(values), *described)


def overwrite(donated: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Write each output over the first free donated tensor of its shape and dtype."""
    free: dict[Hashable, list[Tensor]] = {}
    for x in reversed(donated):
        free.setdefault((x.shape, x.dtype, x.device), []).append(x)
    targets = [
        fit.pop() if (fit := free.get((x.shape, x.dtype, x.device))) else None for x in outputs
    ]
    # An output may be a view of what is about to be overwritten.
    values = [
        x.clone() if donated and x is not to else x for x, to in zip(outputs, targets, strict=True)
    ]
    return [
        x if to is None or x is to else to.copy_(x) for x, to in zip(values, targets, strict=True)
    ]


def _through_cache(
    key: str, build: Callable[[], tuple[Program, Rebuild]]
) -> tuple[Program, Rebuild]:
    def store(entry: Path) -> None:
        if not build()[0].captured:  # No key can vouch for a closed-over tensor's values.
            (entry / "program.pickle").write_bytes(pickle.dumps(build()))

    try:
        return pickle.loads((cached("traces", key, store) / "program.pickle").read_bytes())
    except FileNotFoundError:  # It was not stored, or one of its kernels has been deleted.
        return build()


def _constant(leaf: Any, within: Any) -> tuple[type, Any]:
    """What tells a Python value from all that could give another result, as 1.0 from 1."""
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)
    if dataclasses.is_dataclass(leaf) and type(leaf).__hash__ not in (None, object.__hash__):
        return type(leaf), (leaf, repr(leaf))
    if isinstance(leaf, _FIXED) or type(leaf).__hash__ not in (None, object.__hash__):
        return type(leaf), leaf
    path = next(name for name, x in tree.named_leaves(within).items() if x is leaf)
    raise ValueError(
        f"jit cannot pass the {type(leaf).__name__} at {path}: use tensors, numbers, strings and "
        "frozen dataclasses, in plain dicts, lists and tuples"
    )


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
