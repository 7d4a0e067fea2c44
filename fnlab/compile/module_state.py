"""Keep `jit` right for modules that hold state in plain Python attributes.

Python code runs only while a function is traced, which has three consequences:

- What a module assigns during the trace holds fake tensors, so it is undone afterwards.
- That is harmless for a cache or a stored output, but would freeze a counter or a recurrent state.
  `require_stateless` tells them apart, and refuses the second kind.
- The trace holds the values that the attributes had, so `guards` checks them on each call.
"""

import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fnlab.core import attributes, private, scan, tree
from fnlab.core.attributes import ABSENT, Snapshot, Write
from fnlab.core.errors import ImpureError
from fnlab.core.private import compat, modules

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

type Attribute = tuple[nn.Module, str, Any]  # A submodule, an attribute's name and its value.


class ModuleCalls:
    """What the modules that one trace calls, through `apply` or directly, read and assign."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.constants: list[Tensor] = []
        self.modules: set[nn.Module] = set()
        self._seen: dict[tuple[nn.Module, str], Any] = {}
        self._generators: list[tuple[str, Any, bytes]] = []
        self._depth = 0  # Only the outermost call is recorded. It covers its submodules.
        self._snapshot: Snapshot | None = None
        self._thread = threading.get_ident()

    def before_call(self, module: nn.Module, constants: Sequence[Tensor]) -> None:
        self.constants += constants
        self._depth += 1
        self._note_attributes(module, ignored=("training",))  # `apply` sets the mode itself.

    def after_call(self, writes: Sequence[Write]) -> None:
        self._depth -= 1
        self.writes += writes

    def before_forward(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self._thread:
            if self._depth == 0:
                self._note_attributes(module, ignored=())
                self._snapshot = Snapshot(module)
            self._depth += 1

    def after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self._depth -= 1
            if self._depth == 0 and self._snapshot:
                self.writes += self._snapshot.writes()

    def _note_attributes(self, module: nn.Module, ignored: Sequence[str]) -> None:
        for owner in module.modules():
            self.modules.add(owner)
            for name, value in vars(owner).items():
                if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                    label = f"{type(owner).__name__}.{name}"
                    self._generators.append((label, value, pickle.dumps(value)))
                elif name not in ignored and (
                    value is None or isinstance(value, (*_SCALARS, Tensor))
                ):
                    self._seen.setdefault((owner, name), value)

    def attributes_read(self) -> list[Attribute]:
        """The plain attributes that the trace saw, less those that it set only for a while."""
        return [
            (owner, name, value)
            for (owner, name), value in self._seen.items()
            if vars(owner).get(name, ABSENT) is value
        ]

    def refuse_draws(self) -> None:
        """Raise an `ImpureError` if a module drew from a Python or numpy generator of its own."""
        for name, generator, before in self._generators:
            if pickle.dumps(generator) != before:
                raise ImpureError(
                    f"jit cannot follow the random generator {name}: compiled calls would all "
                    "repeat its first draw. Draw with torch or fnlab.random"
                )


@contextmanager
def recording() -> Iterator[ModuleCalls]:
    """Record the calls of modules inside the block, and afterwards undo what they assigned."""
    calls = ModuleCalls()
    try:
        with (
            attributes.observer.set(calls),
            register_module_forward_pre_hook(calls.before_forward),
            register_module_forward_hook(calls.after_forward, always_call=True),
        ):
            yield calls
    finally:
        attributes.undo(calls.writes)


def require_stateless(
    fn: Callable[..., list[Tensor]], tensors: Sequence[Tensor], calls: ModuleCalls
) -> None:
    """Raise an `ImpureError` if a second call of `fn` would compute something else than the first.

    If modules assigned to attributes in `calls`, `fn` is traced twice in a row on separate inputs.
    Both calls must compute the same expressions of their inputs, and leave equal attributes.
    """
    calls.refuse_draws()
    names = list(dict.fromkeys(x.name for x in calls.writes if not x.is_torchs_own))
    if not names:
        return
    try:
        with scan.unrolled():
            culprits = _TwoCalls(fn, tensors).differences(names)
    except ImpureError, compat.CompileError:
        raise
    except Exception as error:  # The first call works, so its writes broke the second.
        raise _stateful(names) from error
    if culprits:
        raise _stateful(culprits)


def _stateful(names: Sequence[str]) -> ImpureError:
    return ImpureError(
        f"a module keeps state between calls in {', '.join(names[:3])}, and jit runs Python code "
        "only once, so that state would freeze. Keep it in a buffer and give make_step "
        "model_state=apply.state, or run eagerly with FNLAB_JIT=off"
    )


class _TwoCalls:
    """One graph of two calls of a function, in which the second finds what the first assigned."""

    def __init__(self, fn: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> None:
        self.count = len(tensors)
        self.constant_inputs: set[int] = set()
        # For each call: by attribute, its values after the call; and under "", the call's results.
        self.values: list[dict[str, list[Any]]] = []

        def twice(*inputs: Tensor) -> list[Tensor]:
            first, second = inputs[: self.count], inputs[self.count :]
            with recording() as calls:
                self.values.append({"": fn(*first)} | _current_values(calls.writes))
                memory = {torch.func.debug_unwrap(x).untyped_storage() for x in calls.constants}
                self.constant_inputs |= {
                    i for i, x in enumerate(first) if x.untyped_storage() in memory
                }
                boundary = torch.empty(())  # Its node marks where the second call begins.
                self.values.append({"": fn(*second)} | _current_values(calls.writes))
            return [boundary, *tree.split_tensors(self.values)[0]]

        self.module = private.trace(twice, [*tensors, *tensors]).module
        outputs: Any = self.module.graph.output_node().args[0]
        self.boundary, *nodes = outputs
        self.values = tree.split_tensors(self.values)[1](nodes)
        self._numbers: dict[str, int] = {}

    def differences(self, names: list[str]) -> list[str]:
        """The attributes that the calls leave different, or `names` if only their results are."""
        first, second = (self._expressions(call) for call in (0, 1))
        differing = [name for name in second if first.get(name) != second[name]]
        return names if differing == [""] else [name for name in differing if name]

    def _expressions(self, call: int) -> dict[str, list[Any]]:
        """One call's values, with each tensor as a number that stands for its expression."""
        numbers: dict[fx.Node, int] = {}
        varying: set[fx.Node] = set()  # The nodes that depend on an input or on random numbers.
        node_call = 0
        for position, node in enumerate(self.module.graph.nodes):
            node_call = 1 if node is self.boundary else node_call
            if node.op == "placeholder":
                expression = self._describe_input(position, call)
                varies = expression[0] != "constant"
            elif node.op == "get_attr":
                literal = getattr(self.module, str(node.target))
                expression, varies = (
                    (literal.tolist() if isinstance(literal, Tensor) else 0,),
                    False,
                )
            else:
                draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                operands = [] if modules.reads_only_shapes(node.target) else node.all_input_nodes
                varies = draws or not varying.isdisjoint(operands)
                # A cache may be computed afresh in one call and cut from a longer one in the next,
                # so where a constant meets a varying tensor, only the constant's shape counts.
                known: dict[fx.Node, Any] = {
                    x: [numbers[x]] for x in operands if x in varying or not varies
                }
                known |= {x: _shape(x) for x in node.all_input_nodes if x not in known}
                arguments = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                expression = (node.target, arguments, draws and node_call == call)
            if varies:
                varying.add(node)
            numbers[node] = self._numbers.setdefault(repr(expression), len(self._numbers))
        return {
            name: [numbers[x] if isinstance(x, fx.Node) else x for x in values]
            for name, values in self.values[call].items()
        }

    def _describe_input(self, position: int, call: int) -> tuple[Any, ...]:
        if position >= 2 * self.count:  # A closed-over tensor.
            return "constant", position
        input_call, index = divmod(position, self.count)
        if index in self.constant_inputs:
            return "constant", index
        return "this call" if input_call == call else "other call", index


def _shape(node: fx.Node) -> str:
    value = node.meta.get("val")
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else ""


def _current_values(writes: Sequence[Write]) -> dict[str, list[Any]]:
    """What the written places hold now, by attribute: tensors, and descriptions of the rest."""
    values: dict[str, list[Any]] = {}
    places = {(id(x.container), x.key): x for x in writes if not x.is_torchs_own}
    for write in places.values():
        values.setdefault(write.name, []).extend(map(_comparable, tree.leaves(write.current())))
    return values


def _comparable(value: Any) -> Tensor | str:
    if isinstance(value, Tensor):
        return torch.func.debug_unwrap(value).detach().clone()
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    return repr(value) if isinstance(value, _SCALARS) else type(value).__name__
