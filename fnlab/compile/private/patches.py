"""Patches to Inductor, which are in force only while fnlab compiles, and only in its thread.

All are for speed, and none is needed for a right result. bench/test_patches.py measures each, and
one that gains under 5% should be deleted: its function, its entry in the lists at the end of this
file, and its benchmark. They depend on one release's internals, so a newer torch is not patched.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from fnlab.core import settings
from fnlab.core.private import aten, compat, determinism

type Patch = Callable[[], AbstractContextManager[Any]]


@contextmanager
def applied(patches: Sequence[Patch]) -> Iterator[None]:
    """Apply these patches to Inductor inside this context, for the calling thread."""
    with settings.compiler_lock, ExitStack() as stack:
        for patch in patches if compat.is_tested() else ():
            try:
                stack.enter_context(patch())
            except compat.MISSING_API_ERRORS as error:
                compat.report(error)
        yield


def _in_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """Call `replacement(original, ...)` in this thread, and `original(...)` in any other."""
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """A context in which this thread calls `replacement(original, ...)` for `owner.name(...)`."""
    return mock.patch.object(owner, name, _in_this_thread(replacement, getattr(owner, name)))


def _replacing_lowering(op: Any, replacement: Callable[..., Any]) -> Any:
    import torch._inductor.kernel.mm  # noqa: F401 (It registers the products' lowerings.)
    from torch._inductor.lowering import lowerings

    return mock.patch.dict(lowerings, {op: _in_this_thread(replacement, lowerings[op])})


def one_row_products() -> AbstractContextManager[Any]:
    """Compute a matrix product that has one row, as in decoding, with a loop and not with BLAS.

    Such a product is limited by memory bandwidth, and the loop fuses with its neighbours.
    """
    from torch._inductor.lowering import mul, permute, sum_, unsqueeze

    def mm(original: Any, a: Any, b: Any, **kwargs: Any) -> Any:
        if kwargs or a.get_size()[0] != 1 or a.get_dtype() != torch.float32:
            return original(a, b, **kwargs)
        return sum_(mul(unsqueeze(a, 1), permute(b, [1, 0])), [2])

    return _replacing_lowering(aten.mm.default, mm)


def puts_in_place() -> AbstractContextManager[Any]:
    """Use Inductor's in-place `index_put` where the order of the writes cannot matter.

    Its deterministic form copies the whole tensor twice. The order cannot matter for a single
    index, nor for the rows of a sparse update, where repeated indices have equal values.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def put(
        original: Any,
        x: Any,
        indices: Any,
        values: Any,
        accumulate: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        source: Any = V.graph.current_node.args[:3][-1]
        # `rewrites` turns a step's sparse update into this pattern.
        is_sparse_update = (
            getattr(source, "target", None) is aten.where.self
            and not source.args[0].meta["val"].ndim
        )
        has_one_index = all(index is None or index.get_numel() == 1 for index in indices)
        with determinism.exactly(accumulate or not (is_sparse_update or has_one_index)):
            return original(x, indices, values, accumulate, *args, **kwargs)

    return replacing(lowering, "index_put_impl_", put)


def stored_broadcasts() -> AbstractContextManager[Any]:
    """Store a tensor that is costly to compute and is then broadcast.

    Inductor would compute it again for every element that reads it. Examples are the sines of
    rotary embeddings, a random mask, and a scheduled learning rate.
    """
    from torch._inductor.ir import Pointwise, StorageBox

    def should_store(original: Any, box: Any, users: int, **kwargs: Any) -> bool:
        ops = box.data.inner_fn_opcount() if isinstance(box.data, Pointwise) else None
        if ops and users > 1 and not {"sin", "cos"}.isdisjoint(ops.used_ops):
            return True
        if ops and ops.num_ops > 4 and users >= (2 if "index_expr" in ops.used_ops else 8):
            return True
        return original(box, users, **kwargs)

    return replacing(StorageBox, "should_realize_on_reuse", should_store)


@contextmanager
def native_pool_gradients() -> Iterator[None]:
    """Call torch's own backward pass of max pooling. Inductor's compares every pair of indices."""
    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import fallback_max_pool2d_with_indices_backward as native

    op = aten.max_pool2d_with_indices_backward.default
    undecomposed = _in_this_thread(lambda *_: NotImplemented, decompositions[op])
    with (
        mock.patch.dict(decompositions, {op: undecomposed}),
        _replacing_lowering(op, lambda original, *args: native(*args)),
    ):
        yield


FOR_ANY_DEVICE: list[Patch] = [puts_in_place, stored_broadcasts]
FOR_CPU: list[Patch] = [*FOR_ANY_DEVICE, one_row_products, native_pool_gradients]
