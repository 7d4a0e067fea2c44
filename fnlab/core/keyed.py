"""The scope in which users' code runs, where torch's randomness follows a key.

The random operators are those that torch tags `nondeterministic_seeded`. Each has a keyed form in
`draws` or `layers`, or is refused by name. They are caught in a function mode, because `vmap`
refuses a random operator before a dispatch mode would see it.

The scope also handles what a trace or a transform would miss, such as assignments to `.data`.
"""

import copy
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.overrides import redispatch_function

from fnlab.core import private, random, scope, tree
from fnlab.core.draws import DRAWS
from fnlab.core.errors import ImpureError
from fnlab.core.layers import LAYERS
from fnlab.core.private import modules
from fnlab.core.tree import Tree

# The stream positions at which each part of a step starts to draw. `apply` starts at 0. They are
# far apart, so that one key serves all parts without any draw being repeated.
LOSS, BACKWARD, OPTIMIZER = -(2**40), -(2**41), -(2**42)

# "shared" is like "on", and an `apply` that is given no key then takes one from the scope.
# "refused" raises an error, for a backward pass that could not repeat the forward pass's masks.
Dropout = Literal["on", "shared", "off", "refused"]
Rule = Callable[..., Any]


@dataclass
class Stream:
    """A sequence of keys. Each draw increments `position` and uses `fold_in(key(), position)`.

    In a loop whose body is traced once, `offset` counts the draws of the earlier iterations, and is
    added to the position.
    """

    key: Callable[[], Tensor]
    position: int = 0
    offset: Tensor | int = 0


class Keyed(scope.Scope):
    """The function mode behind `keyed`. Enter it through that function.

    Attributes:
        stream: The source of keys. Without one, noise comes from torch's global generator.
        dropout: Whether dropout is applied. See `Dropout`.
        replaced: By id, each tensor that could not be changed in place, and its new value.
        unused: The ids of the tensors in `watching_reads` that no function has been given yet.
        read: The ids of those whose first use was to read them, and not to overwrite them.
        parameters_used: If it is a set, it collects the id of each trainable `nn.Parameter` that
            a gradient could reach.
    """

    def __init__(self, replaced: dict[int, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.stream: Stream | None = None
        self.dropout: Dropout = "on"
        self.replaced = replaced
        self.unused: set[int] = set()
        self.read: set[int] = set()
        self.parameters_used: set[int] | None = None

    def __copy__(self) -> Self:
        duplicate = type(self)(dict(self.replaced))
        duplicate.stream, duplicate.dropout = copy.copy(self.stream), self.dropout
        return duplicate

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = kwargs or {}, _rule(fn)
        if self.unused:
            self._note_first_uses(fn, args, kwargs)
        if rule is _assign_data:
            old, new = self.current(args)
            return self.replace(old, _with_history_of(old, new))
        if self.replaced:
            args, kwargs = self.current((args, kwargs))
        if kwargs.get("out") is not None and (rule or private.transforms()):  # vmap takes no out=.
            out, rest = kwargs["out"], {name: x for name, x in kwargs.items() if name != "out"}
            return tree.map(self.write, out, self.__torch_function__(fn, types, args, rest))
        result = rule(self, fn, types, args, kwargs) if rule else fn(*args, **kwargs)
        if self.parameters_used is not None:
            self.parameters_used.update(_differentiated_parameters(fn, args, kwargs, result))
        return result

    @contextmanager
    def watching_reads(self, tensors: Mapping[str, Tensor]) -> Iterator[set[str]]:
        """After the block, the set names those of `tensors` whose initial values were read."""
        ids, names = {id(x) for x in tensors.values()}, set[str]()
        self.unused |= ids
        try:
            yield names
        finally:
            names |= {name for name, x in tensors.items() if id(x) in self.read}
            self.unused -= ids
            self.read -= ids

    def _note_first_uses(self, fn: Any, args: Any, kwargs: Any) -> None:
        if fn not in _METADATA:
            overwritten, operands = (args[:1], args[1:]) if fn in _OVERWRITES else ((), args)
            self.read |= self.unused.intersection(map(id, tree.leaves((operands, kwargs))))
            self.unused -= self.read.union(map(id, overwritten))

    def drops(self) -> bool:
        """Whether dropout is on."""
        if self.dropout == "refused":
            raise ImpureError(
                "the backward pass of an autograd.Function runs dropout again, and cannot get the "
                "masks of the forward pass: use torch.utils.checkpoint or fnlab.remat to recompute"
            )
        return self.dropout != "off"

    def next_key(self) -> Tensor:
        """Take the next key from the stream."""
        assert self.stream is not None
        self.stream.position += 1
        key, position = self.stream.key(), self.stream.position
        # As a number in the graph, the position would make each layer's code differ.
        index = (
            torch.tensor(position, device=key.device) if private.tracing_for_jit.get() else position
        )
        return random.fold_in(key, index + self.stream.offset)

    def replace(self, old: Tensor, new: Tensor) -> None:
        """From now on, every function that is given `old` gets `new`."""
        self.replaced[id(old)] = old, new

    def current(self, values: Tree) -> Tree:
        """`values`, with each replaced tensor swapped for its latest replacement."""
        while self.replaced and any(id(x) in self.replaced for x in tree.leaves(values)):
            values = tree.map(lambda x: self.replaced.get(id(x), (x, x))[1], values)
        return values

    def write(self, target: Tensor, values: Tensor) -> Tensor:
        """`target.copy_(values)`, also where `vmap` batches the values and not the target."""
        if values is target:
            return target
        if target.shape != values.shape:  # An empty tensor that was given as out=.
            target.resize_(values.shape)
        try:
            return target.copy_(values)
        except RuntimeError:
            if "Vmap" not in private.transforms() or modules.base(target) is not None:
                raise
        self.replace(target, values.to(target.dtype))
        return self.current(target)


def innermost() -> Keyed | None:
    """The innermost keyed scope around the caller, if there is one."""
    return next((x for x in reversed(scope.active()) if isinstance(x, Keyed)), None)


def current_stream() -> Stream | None:
    """The stream that the caller's draws follow, if there is one."""
    mode = innermost()
    return mode.stream if mode else None


@contextmanager
def keyed(key: Tensor | None, position: int = 0, dropout: Dropout = "on") -> Iterator[Keyed]:
    """Inside the block, torch's random operators draw from `key`.

    Args:
        key: With `None`, draws go on as they do outside the block.
        position: Where in the key's stream to start, such as `LOSS`.
        dropout: Whether dropout is applied. See `Dropout`.
    """
    outer = innermost()
    outer_stream = outer.stream if outer else None
    stream = outer_stream if key is None else Stream(lambda: key, position)
    with _entered(outer, stream, dropout) as mode:
        yield mode


@contextmanager
def replayable() -> Iterator[Keyed]:
    """Inside the block, draws follow a key, so that a recomputation can repeat them.

    If there is no key yet, one is drawn from the global generator when it is first needed.
    """
    outer = innermost()
    fresh = functools.cache(lambda: random.fold_in(random.key(0), torch.randint(2**62, ())))
    stream = (outer and outer.stream) or Stream(fresh)
    with _entered(outer, stream, outer.dropout if outer else "on") as mode:
        yield mode


@contextmanager
def _entered(outer: Keyed | None, stream: Stream | None, dropout: Dropout) -> Iterator[Keyed]:
    # Each mode slows every operator, so reuse one that is already on top of the stack.
    on_top = outer is not None and private.function_modes()[-1] is outer
    mode = outer if outer and on_top else Keyed(outer.replaced if outer else {})
    outer = outer or mode
    before = outer.stream, outer.dropout
    outer.stream, outer.dropout = None, "on"  # Whatever the inner mode passes on must reach torch.
    mode.stream, mode.dropout = stream, dropout
    try:
        with nullcontext() if on_top else mode:
            yield mode
    finally:
        outer.stream, outer.dropout = before


def _name(fn: Any) -> str:
    """An operator's name, whether it is called as `torch.rand` or as `aten.rand.default`."""
    return getattr(fn, "__name__", "").partition(".")[0]


def _differentiated_parameters(fn: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
    """The ids of the trainable `nn.Parameter`s to which this call would pass a gradient."""
    found = [
        x
        for arg in (args[:1] if fn in _CONVERSIONS else (*args, *kwargs.values()))
        for x in (arg if type(arg) in (list, tuple) else (arg,))
        if type(x) is torch.nn.Parameter
    ]
    if not found or not torch.is_grad_enabled() or fn in _DETACHES or modules.reads_only_shapes(fn):
        return []
    if not tree.split_tensors(result, floats_only=True)[0]:
        return []
    return [id(x) for x in found if x.requires_grad]


@functools.lru_cache(maxsize=4096)
def _rule(fn: Any) -> Rule | None:
    """What the scope does with one of torch's functions, if anything."""
    if fn in _OTHER_RULES:
        return _OTHER_RULES[fn]
    if isinstance(fn, types.FunctionType):
        return _run_inside_scope if _may_draw(fn, set()) else None
    if getattr(fn, "namespace", "aten") != "aten" or not modules.is_seeded(_name(fn)):
        return None
    return _layer if _name(fn) in LAYERS else _draw


def _may_draw(fn: types.FunctionType, seen: set[types.FunctionType]) -> bool:
    """Whether one of torch's Python functions, or one that it calls, names a random operator."""
    seen.add(fn)
    names = [name for name in fn.__code__.co_names if not name.startswith("__")]
    called = [x for name in names if isinstance(x := fn.__globals__.get(name), types.FunctionType)]
    return any(map(modules.is_seeded, names)) or any(
        _may_draw(x, seen) for x in called if x not in seen and x.__module__ == fn.__module__
    )


def _run_inside_scope(mode: Keyed, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run one of torch's Python functions with the scope still active for what it calls."""
    with mode:
        return redispatch_function(fn, types, args, kwargs)


def _draw(mode: Keyed, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
    name, generator = _name(fn), kwargs.get("generator")
    if isinstance(args[-1] if args else None, torch.Generator):
        generator = args[-1]
    if generator is not None and generator is not torch.default_generator:
        if private.is_tracing():
            raise ValueError(f"jit cannot follow {name} with a torch.Generator: leave that out")
        return fn(*args, **kwargs)
    if mode.stream is None:
        return fn(*args, **kwargs)
    if name not in DRAWS:
        raise ImpureError(f"torch's {name} cannot draw from a key: draw with fnlab.random")
    given = [x for x in args if x is not generator or x is None]
    named = {key: x for key, x in kwargs.items() if key not in ("generator", "out")}
    values = DRAWS[name](mode.next_key(), *given, **named)
    return mode.write(args[0], values) if name.endswith("_") else values


def _layer(mode: Keyed, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if mode.stream is None and mode.dropout == "on":  # There is no key to follow.
        return fn(*args, **kwargs)
    values = LAYERS[_name(fn)](mode, *args, **kwargs)
    return mode.write(args[0], values) if _name(fn).endswith("_") else values


def _assign_data(*_: Any) -> None:
    """Stands for the rule for `x.data = value`, which `__torch_function__` applies itself."""


def _with_history_of(old: Tensor, new: Tensor) -> Tensor:
    """The values of `new` with the gradient of `old`, as a straight-through estimator needs."""
    # Inside `vmap`, a tensor does not tell whether an outer transform differentiates it.
    transforms = private.transforms()
    has_history = old.requires_grad or ("Grad" in transforms and transforms[-1] == "Vmap")
    are_floats = old.is_floating_point() and new.is_floating_point()
    if not (has_history and are_floats and old.shape == new.shape):
        return new.detach()
    with torch.enable_grad():
        return new.detach() + (old - old.detach()).nan_to_num().to(new)


def _read_data(mode: Keyed, fn: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    return args[0].detach()


def _require_grad(mode: Keyed, fn: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """`x.requires_grad_(flag)`, which `torch.func` forbids although it allows the assignment."""
    transforms = private.transforms()
    if not transforms:
        return fn(*args, **kwargs)
    arguments = list(args) + list(kwargs.values())
    x, *given = arguments
    flag = given[0] if given else True
    # Without a gradient transform there is nothing to switch.
    if transforms[-1] == "Grad" and x.requires_grad != flag:
        x.requires_grad = flag
    return x


def _validate(mode: Keyed, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
    # As under torch.compile, a traced distribution does not check its arguments.
    return True if private.is_tracing() else fn(*args, **kwargs)


_TENSOR: Any = Tensor
_METADATA = {_TENSOR.shape.__get__, _TENSOR.dtype.__get__, _TENSOR.device.__get__, Tensor.size}
_DETACHES = {Tensor.detach, torch.detach, _TENSOR.data.__get__, _TENSOR.grad.__get__}
# These read the values of their first argument only.
_CONVERSIONS = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
_OVERWRITES = {Tensor.copy_, Tensor.fill_, Tensor.zero_}
_OTHER_RULES: dict[Any, Rule] = {
    torch.autograd.grad: _run_inside_scope,  # Hooks and custom backward passes may draw too.
    _TENSOR.data.__set__: _assign_data,
    _TENSOR.data.__get__: _read_data,
    Tensor.requires_grad_: _require_grad,
    modules.ALL_TRUE: _validate,
    modules.FLATTEN_RNN_WEIGHTS: lambda *_: None,  # It would move the caller's parameters.
}
