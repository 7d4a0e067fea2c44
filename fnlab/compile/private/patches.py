"""The few of Inductor's choices that fnlab overrides. bench/test_patches.py measures each.

They are written against one release's internals, so a newer torch is left as it is.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from fnlab.core import settings
from fnlab.core.private import aten, compat, determinism

type Patch = Callable[[], AbstractContextManager[Any]]


@contextmanager
def applied(patches: Sequence[Patch]) -> Iterator[None]:
    """Inside, Inductor has these patches in the calling thread."""
    with settings.compiler_lock, ExitStack() as stack:
        for patch in patches if compat.is_tested() else ():
            try:
                stack.enter_context(patch())
            except compat.GONE as error:
                compat.report(error)
        yield


def _in_this_thread(replacement: Callable[..., Any], stock: Callable[..., Any]) -> Any:
    """`replacement(stock, ...)` here, and `stock(...)` for another thread's `torch.compile`."""
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return call


def _replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    return mock.patch.object(owner, name, _in_this_thread(replacement, getattr(owner, name)))


def _lowering(op: Any, replacement: Callable[..., Any]) -> Any:
    import torch._inductor.kernel.mm  # noqa: F401 (It registers the products' lowerings.)
    from torch._inductor.lowering import lowerings

    return mock.patch.dict(lowerings, {op: _in_this_thread(replacement, lowerings[op])})


def one_row_products() -> Any:
    """A product of one row, as in decoding, waits for memory, and a plain loop reads fastest."""
    from torch._inductor.lowering import mul, permute, sum_, unsqueeze

    def mm(stock: Any, a: Any, b: Any, **kwargs: Any) -> Any:
        if kwargs or a.get_size()[0] != 1 or a.get_dtype() != torch.float32:
            return stock(a, b, **kwargs)
        return sum_(mul(unsqueeze(a, 1), permute(b, [1, 0])), [2])

    return _lowering(aten.mm.default, mm)


def fused_biases() -> Any:
    """A bias is added by the loop that reads the product, where addmm would first copy it out."""
    from torch._inductor.lowering import lowerings

    def addmm(stock: Any, bias: Any, a: Any, b: Any, **kwargs: Any) -> Any:
        if kwargs or a.get_dtype() != torch.float32:
            return stock(bias, a, b, **kwargs)
        return lowerings[aten.add.Tensor](lowerings[aten.mm.default](a, b), bias)

    return _lowering(aten.addmm.default, addmm)


def puts_in_place() -> Any:
    """Inductor's deterministic `index_put` copies the whole tensor twice. Its own loop is safe for
    one row, or for the rows that a step selects, whose repeats hold equal values."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def put(
        stock: Any, x: Any, indices: Any, values: Any, accumulate: bool, *args: Any, **kwargs: Any
    ) -> Any:
        source: Any = V.graph.current_node.args[:3][-1]
        rows = (
            getattr(source, "target", None) is aten.where.self
            and not source.args[0].meta["val"].ndim
        )
        single = all(index is None or index.get_numel() == 1 for index in indices)
        with determinism.exactly(accumulate or not (rows or single)):
            return stock(x, indices, values, accumulate, *args, **kwargs)

    return _replacing(lowering, "index_put_impl_", put)


def stored_broadcasts() -> Any:
    """Store a computed tensor that is broadcast. Inductor would compute it again for every element
    that reads it, be it a table of sines, a random mask or a learning rate."""
    from torch._inductor.ir import Pointwise, StorageBox

    def should_store(stock: Any, box: Any, users: int, **kwargs: Any) -> bool:
        ops = box.data.inner_fn_opcount() if isinstance(box.data, Pointwise) else None
        if ops and users > 1 and not {"sin", "cos"}.isdisjoint(ops.used_ops):
            return True
        if ops and ops.num_ops > 4 and users >= (2 if "index_expr" in ops.used_ops else 8):
            return True
        return stock(box, users, **kwargs)

    return _replacing(StorageBox, "should_realize_on_reuse", should_store)


@contextmanager
def parallel_build() -> Iterator[None]:
    """Compile the wrapper's source while the kernels' is compiled."""
    from torch._inductor.cpp_builder import CppBuilder

    wrappers = []

    def build(stock: Any, builder: Any) -> None:
        target = builder.get_target_file_path()
        if target.endswith(".wrapper.o"):
            return wrappers.append(pool.submit(stock, builder))
        for wrapper in () if target.endswith(".o") else wrappers:
            wrapper.result()
        stock(builder)

    with ThreadPoolExecutor(1) as pool, _replacing(CppBuilder, "build", build):
        yield


FOR_ANY_DEVICE: list[Patch] = [puts_in_place, stored_broadcasts]
FOR_LIBRARIES: list[Patch] = [
    *FOR_ANY_DEVICE,
    one_row_products,
    fused_biases,
    parallel_build,
]
