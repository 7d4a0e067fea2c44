"""Compiling a graph with Inductor for any device, and loading what it made."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fnlab.compile.private import patches
from fnlab.core.private import blank_like, deterministic, without_gc_or_stack_traces

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]

MATCH_EAGER = {
    # These two are needed for correctness, whatever they cost in speed.
    "emulate_precision_casts": True,  # Fused 16-bit operators and casts would skip their rounding.
    "fallback_random": True,  # Inductor's own generator would draw other numbers.
    # Kernels that were chosen by timing them would round differently from process to process.
    "deterministic": True,
    # A stage checks its own inputs.
    "size_asserts": False,
    "alignment_asserts": False,
}
TYPICAL_LENGTH = 2**20  # Inductor tunes a kernel for any length as if it were this one.


def fake_inputs(like: Sequence[Tensor], any_length: bool = False) -> list[Any]:
    """Return fake tensors with the same metadata, which take no memory.

    With `any_length`, those that are not scalars become vectors, whose symbolic length comes first.
    """
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    symbols = ShapeEnv()
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbols, static_shapes=True):
        if not any_length:
            return [blank_like(x) for x in like]
        symbol = symbols.create_symbol(TYPICAL_LENGTH, ConstantSource("n"), DimDynamic.DYNAMIC)
        length = symbols.create_symintnode(symbol, hint=TYPICAL_LENGTH)
        return [length, *(blank_like(x).new_empty([length] if x.ndim else []) for x in like)]


def build_artifact(graph: GraphModule, inputs: Sequence[Tensor], path: Path) -> Kernel | None:
    """Compile a graph for fake inputs, into one file that holds Inductor's Python and its kernels.

    Returns:
        `None` if the file was written. Where torch cannot save the result, as for a graph with
        nothing to compute, the kernel itself.
    """
    from torch._inductor import standalone_compile

    with without_gc_or_stack_traces(), deterministic(), patches.applied(patches.FOR_ANY_DEVICE):
        compiled: Any = standalone_compile(
            graph,
            inputs,
            dynamic_shapes="from_example_inputs",
            options={"config_patches": MATCH_EAGER},
        )
        if not compiled.is_saveable():
            return lambda tensors: compiled(*tensors)
        compiled.save(path=str(path))
    return None


def load_artifact(path: Path) -> Kernel:
    """Load what `build_artifact` wrote."""
    from torch._inductor import CompiledArtifact

    with without_gc_or_stack_traces():
        compiled = CompiledArtifact.load(path=str(path))
    return lambda tensors: compiled(*tensors)
