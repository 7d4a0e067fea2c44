"""An `nn.Module` as a pure function of its parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import private, tree
from fnlab.core.grad import is_differentiating
from fnlab.core.keyed import Keyed

Params = dict[str, Tensor]

_borrowed = ContextVar[tuple[nn.Module, ...]]("borrowed", default=())


def functional(module: nn.Module) -> tuple[Params, Apply]:
    """A copy of the trainable parameters by name, and the function that runs the module on them.

    A tied weight appears once. Parameters with `requires_grad=False` stay inside `apply`.

    >>> params, apply = functional(nn.Linear(3, 2))
    >>> apply(params, torch.ones(3)).shape
    torch.Size([2])
    """
    named = module.named_parameters()
    return {name: p.detach().clone() for name, p in named if p.requires_grad}, Apply(module)


class Apply:
    """Calls a module on given parameters, and leaves the module as it was.

    Attributes:
        state: The buffers, such as BatchNorm's statistics, from `functional` or `write_back`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.state = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        named = dict(module.named_parameters())
        self._frozen = {name: p.detach() for name, p in named.items() if not p.requires_grad}
        self._shapes = {name: p.shape for name, p in named.items() if p.requires_grad}
        self._modes = {part: part.training for part in module.modules()}
        self._call = Binding(module)
        self._stale_statistics = False

    def __call__(
        self,
        params: Mapping[str, Tensor],
        /,
        *args: Any,
        key: Tensor | None = None,
        state: Mapping[str, Tensor] | None = None,
        train: bool | None = None,
        method: str = "__call__",
        **kwargs: Any,
    ) -> Any:
        """The module's output, or `(output, new_state)` if `state` is given.

        Args:
            key: Drives dropout and noise. With no key, dropout is off.
            state: Buffers to use in place of `apply.state`.
            train: By default true if there is a key, and else the module's own mode. Parts of a
                training module that were put in `eval()` stay so.
            method: Another method of the module to call, such as `"encode"`.
        """
        self._check(params)
        was_training = self._modes[self.module]
        train = (key is not None or was_training) if train is None else train
        modes = {part: train and (own or not was_training) for part, own in self._modes.items()}
        buffers: dict[str, Any] = {
            name: x.clone() for name, x in (self.state if state is None else state).items()
        }
        if train:
            for name, part in self.module.named_modules():
                if modes[part] and getattr(part, "track_running_stats", False):
                    self._stale_statistics |= is_differentiating()
                    if state is None:  # Nobody will read these, and vmap could not update them.
                        buffers |= dict.fromkeys(dict(part.named_buffers(name, recurse=False)))
        elif state is None:
            self._require_statistics()
        tensors = {**self._frozen, **params, **buffers}
        scoped = train or key is not None or private.is_tracing() or private.transforms()
        with _in_modes(modes), Keyed(key) if scoped else nullcontext():
            output = self._call(tensors, getattr(self.module, method), *args, **kwargs)
        return output if state is None else (output, {n: tensors[n].detach() for n in state})

    def write_back(
        self, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None
    ) -> nn.Module:
        """Copy parameters and buffers into the module, and return it. Ties are kept."""
        self._check(params)
        if state is None:
            self._require_statistics()
        else:
            tree.check_like(dict(state), self.state, "state")
            self.state, self._stale_statistics = tree.map(torch.clone, dict(state)), False
        own = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        with torch.no_grad():
            for name, value in {**params, **(state or {})}.items():
                own[name].copy_(value)
        return self.module

    def _check(self, params: Mapping[str, Tensor]) -> None:
        if not isinstance(params, Mapping):
            raise ValueError(f"apply takes the params first, got a {type(params).__name__}")
        for name in (*self._shapes, *params):
            expected, got = self._shapes.get(name), params[name].shape if name in params else None
            if expected != got:
                a, b = ("nothing" if shape is None else list(shape) for shape in (expected, got))
                raise ValueError(f"params differs at {name}: expected {a}, got {b}")

    def _require_statistics(self) -> None:
        if self._stale_statistics:
            raise ValueError(
                "this model has been trained, and its own running statistics are the initial ones: "
                'give make_step model_state=apply.state, and pass state=opt_state["model"] here'
            )


class Binding:
    """`functional_call` by unique names, which is right for tied weights and reused modules."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._holder = module, _Holder(module)
        names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        # Each place that holds a tensor, once. Swapping a place twice would not swap it back.
        self._places = {
            place: names[id(x)]
            for prefix, part in self._holder.named_modules()
            for members in (part.named_parameters, part.named_buffers)
            for place, x in members(prefix, recurse=False, remove_duplicate=False)
        }

    def __call__(
        self, tensors: dict[str, Any], fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `fn` while the module holds `tensors`, which then take what the module assigned."""
        placed = {place: tensors[name] for place, name in self._places.items() if name in tensors}
        token = _borrowed.set((*_borrowed.get(), self.module))
        try:
            inputs = (fn, args, kwargs)
            output = torch.func.functional_call(self._holder, placed, inputs, tie_weights=False)
        finally:
            _borrowed.reset(token)
        names = self._places
        tensors |= {
            names[place]: x for place, x in placed.items() if x is not tensors[names[place]]
        }
        return output


class _Holder(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return fn(*args, **kwargs)


@contextmanager
def _in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    changed = [part for part, mode in modes.items() if part.training != mode]
    for part in changed:
        part.training = not part.training
    try:
        yield
    finally:
        for part in changed:
            part.training = not part.training


def repeatable(module: nn.Module | None) -> Callable[..., Any]:
    """`run(params, fn)`, which later calls `fn` with every borrowed module as it stands now, and
    `module` holding `params`. What the call does to buffers is dropped."""
    borrowed = dict.fromkeys((*_borrowed.get(), *([module] if module is not None else [])))
    held = [
        (
            Binding(part),
            dict(part.named_parameters()),
            tree.map(torch.clone, dict(part.named_buffers())),
        )
        for part in borrowed
    ]
    modes = {inner: inner.training for part in borrowed for inner in part.modules()}

    def run(params: Params, fn: Callable[[], Any]) -> Any:
        for bind, own, buffers in reversed(held):
            tensors = (params if bind.module is module else own) | tree.map(torch.clone, buffers)
            fn = partial(bind, tensors, fn)
        with _in_modes(modes):
            return fn()

    return run
