"""A traced function in the form that runs: compiled stages, with Python loops around some.

Instructions pass tensors to each other through a dict of variables, named after the traced nodes.
`partition` builds a program from a graph.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fnlab.compile import matmuls
from fnlab.compile.aliasing import storage_address
from fnlab.compile.costs import Extent
from fnlab.compile.private.inductor import Kernel
from fnlab.core import printing

type Variables = dict[str, Tensor]
type Block = list[Stage | Loop | Print]


@dataclass
class Stage:
    """Straight-line code that is compiled into one kernel.

    Attributes:
        kernel: Computes the outputs from the inputs.
        inputs: The variables that the kernel reads.
        input_strides: The strides that each input was traced with, or `None` if contiguous.
        outputs: The variables that the kernel's results are assigned to.
        storages: For each output, a number that it shares with the outputs that share its memory
            in the trace, or `None` if its memory is an input's.
        shape: If the kernel takes a length and vectors, the shape of the tensors to flatten.
        use_onednn: Whether the stage's float32 matrix products go to oneDNN.
        last_uses: The variables that no later instruction reads, and that can be freed.
        outputs_to_clone: The outputs that share memory which they did not share in the trace. They
            are found on the first run.
    """

    kernel: Kernel = field(init=False)
    inputs: list[str]
    input_strides: list[tuple[int, ...] | None]
    outputs: list[str]
    storages: list[int | None]
    shape: torch.Size | None
    use_onednn: bool
    last_uses: list[str] = field(default_factory=list)
    outputs_to_clone: list[int] | None = None

    def run(self, variables: Variables) -> None:
        tensors = [
            variables[name].contiguous() if strides is None else _restride(variables[name], strides)
            for name, strides in zip(self.inputs, self.input_strides, strict=True)
        ]
        if self.shape is not None:
            flat: list[Any] = [
                self.shape.numel(),
                *(x.view(-1) if x.ndim > 1 else x for x in tensors),
            ]
            results: Sequence[Tensor] = [
                x.view(self.shape) if x.ndim else x for x in self.kernel(flat)
            ]
        else:
            with matmuls.use_onednn() if self.use_onednn else nullcontext():
                results = self.kernel(tensors)
        variables.update(zip(self.outputs, results, strict=True))
        if self.outputs_to_clone is None:
            # Inductor simplifies `x + 0` to `x`, and computes equal values only once.
            owners: dict[int, int | None] = dict.fromkeys(map(storage_address, tensors))
            self.outputs_to_clone = [
                i
                for i, (x, storage) in enumerate(zip(results, self.storages, strict=True))
                if storage is not None and owners.setdefault(storage_address(x), storage) != storage
            ]
        for i in self.outputs_to_clone:
            variables[self.outputs[i]] = results[i].clone()


def _restride(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


@dataclass
class Loop:
    """A `scan` whose body was traced once.

    Attributes:
        body: The instructions of one iteration.
        operands: The initial carry, followed by the tensors that are scanned over.
        body_inputs: The body's names for the carry, followed by those for one slice of each.
        body_outputs: The body's new carry, followed by its outputs.
        outputs: The final carry, followed by the outputs of all iterations, stacked or summed.
        inputs: `operands`, and every other variable that the body reads from outside.
        summed: For each output of the body, whether it is summed and not stacked.
        axis: The axis that is scanned over. Each enclosing `vmap` puts one axis before it.
        length: The number of iterations.
        last_uses: The variables that no later instruction reads, and that can be freed.
    """

    body: Block
    operands: list[str]
    body_inputs: list[str]
    body_outputs: list[str]
    outputs: list[str]
    inputs: list[str]
    summed: list[bool]
    axis: int
    length: int
    last_uses: list[str] = field(default_factory=list)

    def run(self, variables: Variables) -> None:
        carry_size = len(self.body_outputs) - len(self.summed)
        carry_names, output_names = self.body_outputs[:carry_size], self.body_outputs[carry_size:]
        operands = [variables[name] for name in self.operands]
        carry, scanned = operands[:carry_size], operands[carry_size:]
        # For each output: every iteration's value, or only the running total if it is summed.
        collected: list[list[Tensor]] = [[] for _ in self.summed]
        for i in range(self.length):
            slices = (x.select(self.axis, i) for x in scanned)
            local = variables | dict(zip(self.body_inputs, (*carry, *slices), strict=True))
            _run_block(self.body, local)
            carry = [local[name] for name in carry_names]
            for values, name, is_summed in zip(collected, output_names, self.summed, strict=True):
                if not is_summed or i == 0:
                    values.append(local[name])
                elif i == 1:  # The first value may alias an input, so it is not overwritten.
                    values[0] = values[0] + local[name]
                else:
                    values[0].add_(local[name])
        # Later stages assume that their inputs do not overlap, but a body may return an input.
        outside = {storage_address(variables[name]) for name in self.inputs}
        carry = [x.clone() if storage_address(x) in outside else x for x in carry]
        outputs = (
            values[0] if is_summed else torch.stack(values, self.axis)
            for values, is_summed in zip(collected, self.summed, strict=True)
        )
        variables.update(zip(self.outputs, (*carry, *outputs), strict=True))


@dataclass
class Print:
    """A call of `fnlab.debug.print`, with the arguments of `printing.show`."""

    inputs: list[str]
    text: str
    vmapped_axes: int
    outputs: list[str] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)

    def run(self, variables: Variables) -> None:
        printing.show([variables[name] for name in self.inputs], self.text, self.vmapped_axes)


@dataclass
class Program:
    """Computes a traced function's results from its tensors, followed by those it closes over.

    Attributes:
        block: The instructions, in order.
        inputs: The variables that the arguments are assigned to.
        outputs: The variables that are returned.
        constants: The tensors that the function makes with `torch.tensor(...)`.
        extent: How much of the program is compiled.
        synchronizes: Whether a solver, a branch or a print waits for the GPU. No CUDA graph may.
        has_collectives: Whether the program communicates with other ranks.
    """

    block: Block
    inputs: list[str]
    outputs: list[str]
    constants: Variables
    extent: Extent
    synchronizes: bool
    has_collectives: bool

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        variables = dict(zip(self.inputs, tensors, strict=True)) | self.constants
        _run_block(self.block, variables)
        return [variables[name] for name in self.outputs]


def _run_block(block: Block, variables: Variables) -> None:
    for instruction in block:
        instruction.run(variables)
        for name in instruction.last_uses:
            del variables[name]
