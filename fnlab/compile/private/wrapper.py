"""Editing the Python module that Inductor writes, which allocates buffers and calls the kernels."""

import ast
import math
from typing import NamedTuple

import torch

MAX_KEPT_ELEMENTS = 2**15  # Allocating a larger buffer costs little beside filling it.


class CppKernel(NamedTuple):
    """A C++ function named `kernel`, with the C++ types of its arguments."""

    argument_types: list[str]
    source: str


def split(code: str) -> tuple[str, dict[str, CppKernel]]:
    """Return the module without its C++ kernels, and those kernels by their names in it."""
    module, kernels, statements = ast.parse(code), {}, list[ast.stmt]()
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), args)):
                kernels[name] = CppKernel(*map(ast.literal_eval, args))
            case ast.Import() | ast.ImportFrom():
                statement.is_lazy = True
                statements.append(statement)
            case _ if "async_compile" not in _names(statement):
                statements.append(statement)
    module.body = statements
    _call_torch_directly(module)
    _allocate_scratch_once(module)
    return ast.unparse(ast.fix_missing_locations(module)), kernels


def _call_torch_directly(module: ast.Module) -> None:
    """Turn `extern_kernels.mm` into `torch.mm`, so that running the module imports no compiler."""
    from torch._inductor.select_algorithm import extern_kernels

    for node in ast.walk(module):
        match node:
            case ast.Attribute(ast.Name("extern_kernels") as owner, name):
                if getattr(extern_kernels, name) is getattr(torch, name, None):
                    owner.id = "torch"


def _allocate_scratch_once(module: ast.Module) -> None:
    """Make a global of each small buffer that does not leave its function.

    A small model's step would spend a fifth of its time allocating them. Programs run one at a
    time, so no two calls use a buffer at once.
    """
    for function in [x for x in ast.walk(module) if isinstance(x, ast.FunctionDef)]:
        escaping = _escaping_names(function)
        for statement in function.body:
            match statement:
                case ast.Assign(
                    [ast.Name(name)], ast.Call(ast.Name("empty_strided_cpu"), [shape, strides, _])
                ) if name not in escaping and not _names(shape) | _names(strides):
                    if math.prod(ast.literal_eval(shape)) <= MAX_KEPT_ELEMENTS:
                        kept = f"scratch{len(module.body)}"
                        module.body.append(ast.Assign([ast.Name(kept)], statement.value))
                        statement.value = ast.Name(kept)


def _escaping_names(function: ast.FunctionDef) -> set[str]:
    """Return the variables whose memory may be returned, or reach a custom operator."""
    escaping: set[str] = set()
    assignments: list[tuple[set[str], set[str]]] = []  # A result may be a view of any argument.
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            assignments.append((set().union(*map(_names, node.targets)), _names(node.value)))
        elif isinstance(node, ast.Return) or (isinstance(node, ast.Call) and _is_custom(node)):
            escaping |= _names(node)
    count = 0
    while count < len(escaping):
        count = len(escaping)
        for targets, sources in reversed(assignments):
            escaping |= set() if escaping.isdisjoint(targets) else sources
    return escaping


def _is_custom(call: ast.Call) -> bool:
    name = ast.unparse(call.func)
    return name.startswith("torch.ops.") and not name.startswith("torch.ops.aten.")


def _names(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
