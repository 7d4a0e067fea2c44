"""An `nn.Module` as a pure function of its parameters."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import keyed, private, tree
from fnlab.core.borrowing import Binding, Calls, Tensors, locked
from fnlab.core.errors import ImpureError
from fnlab.core.grad import is_differentiating
from fnlab.core.modes import Attributes, Modes
from fnlab.core.private import modules
from fnlab.core.statistics import Statistics

Params = dict[str, Tensor]


def functional(module: nn.Module) -> tuple[Params, Apply]:
    """A copy of the trainable parameters by name, and the function that runs the module on them.

    A tied weight appears once. Parameters with `requires_grad=False` stay inside `apply`.

    >>> params, apply = functional(nn.Linear(3, 2))
    >>> apply(params, torch.ones(3)).shape
    torch.Size([2])
    """
    with locked(module):
        apply = Apply(module)
        return {name: p.detach().clone() for name, p in apply.trainable.items()}, apply


class Apply:
    """Calls a module on given parameters, and leaves the module as it was.

    Attributes:
        state: The buffers, such as BatchNorm's statistics, from `functional` or `write_back`.
        trainable: The module's own parameters that `params` stands for.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self._modes, self._binding = module, Modes(module), Binding(module)
        self.state = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        saved = modules.saved_buffers(module)
        self._saved = [name for name, buffer in module.named_buffers() if id(buffer) in saved]
        flags, requires_grad = self._modes.flags(True), dict[int, bool]()
        if self._modes.overridden:  # Its train() may freeze parameters, or keep parts in eval().
            with keyed.keyed(None) as mode:
                requires_grad = self._binding(
                    self._copy_of(self.state), {}, partial(self._probe, flags, mode)
                )
        self.trainable: dict[str, Tensor] = {}
        self._frozen: Params = {}
        for name, p in module.named_parameters():
            if requires_grad.get(id(p), p.requires_grad):
                self.trainable[name] = p
            else:
                self._frozen[name] = p.detach()
        self._shapes = {name: p.shape for name, p in self.trainable.items()}
        tracking = {
            prefix: part
            for prefix, part in module.named_modules()
            if getattr(part, "track_running_stats", False) and flags[part]["training"]
        }
        self._statistics = Statistics(tracking, self.trainable)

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
        outer = keyed.innermost()
        if key is None and outer and outer.dropout == "shared":
            key = outer.next_key()
        if train is None:
            train = key is not None or self._modes.was_training
        self._register_hooks(params)
        tensors = {**self._frozen, **params, **self._buffers(params, state, train)}
        attributes = self._modes.flags(train)

        def forward() -> Any:
            return getattr(self.module, method)(*args, **kwargs)

        # The scope slows every operator, and plain inference has no use for it.
        plain = not (train or key is not None or outer or self._modes.overridden)
        if plain and not (private.is_tracing() or private.transforms() or is_differentiating()):
            output = self._binding(tensors, attributes, forward)
        else:
            with keyed.keyed(key, dropout="off" if key is None else "on") as mode:
                watched = partial(self._watched, forward, tensors, attributes, train, mode)
                before = {n: (tensors[n], modules.version(tensors[n])) for n in self._saved}
                output = mode.current(self._binding(tensors, attributes, watched))
                tensors = mode.current(tensors)
            if state is None and is_differentiating():
                self._refuse_lost_updates(before, tensors)
            if (calls := Calls.current.get()) and torch.is_grad_enabled():
                calls.latest[self._binding] = tensors, attributes
                calls.had_dropout |= key is not None
        if state is None:
            return output
        return output, {n: tensors[n].detach() if n in self.state else x for n, x in state.items()}

    def write_back(
        self, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None
    ) -> nn.Module:
        """Copy parameters and buffers into the module, and return it. Ties are kept.

        The tensors of `apply.state` take the new values, so a compiled function sees them too.
        """
        self._check(params)
        if state is None:
            self._statistics.require_fit(params)
        buffers = {name: x for name, x in (state or {}).items() if isinstance(x, Tensor)}
        if state is not None:
            tree.check_like(buffers, self.state, "state")
            self._statistics.trained = None
        with locked(self.module), torch.no_grad():
            own = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            for name, value in {**params, **buffers}.items():
                own[name].copy_(value)
            for name, value in buffers.items():
                self.state[name].copy_(value)
        return self.module

    def _check(self, params: Mapping[str, Tensor]) -> None:
        if not isinstance(params, Mapping):
            raise ValueError(f"apply takes the params first, got a {type(params).__name__}")
        for name in self._shapes.keys() | params.keys():
            expected, got = self._shapes.get(name), params[name].shape if name in params else None
            if expected != got:
                a, b = ("nothing" if shape is None else list(shape) for shape in (expected, got))
                raise ValueError(f"params differs at {name}: expected {a}, got {b}")

    def _probe(self, flags: Attributes, mode: keyed.Keyed) -> dict[int, bool]:
        with self._modes.switched(True, flags, mode) as requires_grad:
            return requires_grad

    def _copy_of(self, state: Mapping[str, Tensor]) -> Tensors:
        if missing := self.state.keys() - state.keys():
            raise ValueError(f"state has no {min(missing)}: it must be like apply.state")
        return {name: state[name].clone() for name in self.state}

    def _buffers(
        self, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None, train: bool
    ) -> Tensors:
        """The buffers for one call, which the module may write to."""
        buffers, statistics = (
            self._copy_of(self.state if state is None else state),
            self._statistics,
        )
        if not statistics.layers:
            return buffers
        if is_differentiating() and any(p.requires_grad for p in params.values()):
            statistics.trained = train or bool(statistics.trained)
        if state is not None:
            return buffers
        names = [name for name in buffers if name.rpartition(".")[0] in statistics.layers]
        if train:  # Nobody will read these, and vmap could not update them.
            return buffers | dict.fromkeys(names)
        if (zero := statistics.require_fit(params)) is not None:
            buffers |= {name: buffers[name] + zero.to(buffers[name].dtype) for name in names[:2]}
        return buffers

    def _register_hooks(self, params: Mapping[str, Tensor]) -> None:
        """A hook sees its parameter's whole gradient once, however often the module is called."""
        for name, own in self.trainable.items():
            if modules.has_accumulation_hooks(own) and is_differentiating():
                raise ImpureError(
                    f"{name} has a post-accumulate-grad hook, and fnlab never sets .grad: "
                    "use register_hook, or a rule in the optimizer"
                )
            for hook in modules.gradient_hooks(own):
                if params[name].requires_grad and hook not in modules.gradient_hooks(params[name]):
                    params[name].register_hook(hook)

    def _watched(
        self,
        forward: Callable[[], Any],
        tensors: Tensors,
        attributes: Attributes,
        train: bool,
        mode: keyed.Keyed,
    ) -> Any:
        """`forward()` after the module's own `train()`, refused if it writes to a parameter."""
        switches = self._modes.overridden
        with self._modes.switched(train, attributes, mode) if switches else nullcontext():
            weights = mode.current({n: tensors[n] for n in (*self._frozen, *self.trainable)})
            versions = {name: modules.version(x) for name, x in weights.items()}
            output = forward()
            for name, x in weights.items():
                if id(x) in mode.replaced or modules.version(x) != versions[name]:
                    raise ImpureError(
                        f"the module writes to its parameter {name} as it runs, and only the "
                        "optimizer may change one: compute the changed weight as a new tensor, as "
                        "torch.nn.utils.parametrize does, or make it a buffer"
                    )
            return output

    def _refuse_lost_updates(self, before: dict[str, tuple[Any, int]], after: Tensors) -> None:
        for name, (buffer, version) in before.items():
            if after[name] is not buffer or modules.version(buffer) != version:
                raise ImpureError(
                    f"the module updates its buffer {name} as it trains, and that would be lost: "
                    "give make_step model_state=apply.state, and pass state= to apply"
                )
