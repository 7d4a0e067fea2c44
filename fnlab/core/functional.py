"""An `nn.Module` as a pure function of its parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fnlab.core import attributes, keyed, private, tree
from fnlab.core.aliases import Aliases, refuse_shared_memory
from fnlab.core.attributes import InferenceCaches, Snapshot, Write
from fnlab.core.binding import Binding, ForwardCalls, Tensors, is_any_bound, locked
from fnlab.core.errors import ImpureError
from fnlab.core.grad import is_differentiating
from fnlab.core.modes import Attributes, Modes
from fnlab.core.private import modules
from fnlab.core.statistics import RunningStatistics

Params = dict[str, Tensor]

_instances: WeakSet[Apply] = WeakSet()


def functional(module: nn.Module) -> tuple[Params, Apply]:
    """Split a module into its trainable parameters and a function that runs it on them.

    Args:
        module: Any module. A tied weight appears once in the result. Parameters with
            `requires_grad=False` are left out, and `apply` holds them.

    Returns:
        `(params, apply)`. `params` holds a copy of each trainable parameter under its name in
        `module.named_parameters()`, and `apply(params, *args, **kwargs)` calls the module.

    Raises:
        ValueError: If the module has lazy parameters, whose shapes are not known yet, or a
            trainable parameter shares its memory with another parameter or a buffer.

    Example:
        >>> params, apply = functional(nn.Linear(3, 2))
        >>> apply(params, torch.ones(3)).shape
        torch.Size([2])
    """
    with locked(module):
        apply = Apply(module)
        return {name: p.detach().clone() for name, p in apply.trainable.items()}, apply


class Apply:
    """Calls a module on given parameters, and leaves its own parameters and buffers as they were.

    Get one from `functional`.

    Attributes:
        module: The module that is called.
        state: The buffers, such as BatchNorm's statistics, from `functional` or `write_back`.
        trainable: The module's own parameters that `params` stands for.
    """

    def __init__(self, module: nn.Module) -> None:
        for name, x in (*module.named_parameters(), *module.named_buffers()):
            if nn.parameter.is_lazy(x):
                raise ValueError(f"{name} has no shape yet: call the module on one batch first")
        self.module, self._modes, self._binding = module, Modes(module), Binding(module)
        # A sparse buffer, such as a graph's adjacency matrix, stays in the module as a constant.
        buffers = {name: x for name, x in module.named_buffers() if x.layout is torch.strided}
        self.state = {name: buffer.detach().clone() for name, buffer in buffers.items()}
        persistent = modules.persistent_buffers(module)
        self._persistent = {name for name, x in module.named_buffers() if id(x) in persistent}
        flags, requires_grad = self._modes.flags(True), dict[int, bool]()
        if self._modes.overridden:  # Its train() may freeze parameters, or keep layers in eval().
            with keyed.keyed(None) as mode:
                requires_grad = self._binding(
                    self._copy_of(self.state), {}, partial(self._try_train_method, flags, mode)
                )
        self.trainable: dict[str, Tensor] = {}
        self._frozen: Params = {}
        for name, p in module.named_parameters():
            if requires_grad.get(id(p), p.requires_grad):
                self.trainable[name] = p
            else:
                self._frozen[name] = p.detach()
        refuse_shared_memory(self.trainable, self._frozen | buffers)
        self._shapes = {name: p.shape for name, p in self.trainable.items()}
        norms = {
            prefix: layer
            for prefix, layer in module.named_modules()
            if getattr(layer, "track_running_stats", False) and flags[layer]["training"]
        }
        self._statistics = RunningStatistics(norms, self.trainable)
        self._aliases = Aliases(module, self.trainable | buffers)
        self._caches = InferenceCaches()
        self._snapshot: Snapshot | None = None  # That of the last call, if it wrote nothing.
        _instances.add(self)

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
        """Run the module on `params`.

        Args:
            params: Tensors with the names and shapes that `functional` returned.
            *args: The module's positional arguments.
            key: The random key for dropout and noise. With no key, dropout is off.
            state: Buffers to use in place of `apply.state`.
            train: Whether to run in training mode. By default it is true if there is a key, and
                otherwise the mode that the module was in. Submodules of a training module that
                were put in `eval()` by hand stay in that mode.
            method: Another method of the module to call, such as `"encode"`.
            **kwargs: The module's keyword arguments.

        Returns:
            The module's output, or `(output, new_state)` if `state` is given.

        Raises:
            ValueError: If `params` does not match the module, or the module does something that
                a pure function cannot, such as writing to a parameter.

        Example:
            >>> params, apply = functional(nn.BatchNorm1d(3))
            >>> output, state = apply(params, torch.ones(4, 3), state=apply.state)
            >>> state["running_mean"]
            tensor([0.1000, 0.1000, 0.1000])
        """
        self._check(params)
        outer = keyed.innermost()
        if key is None and outer and outer.dropout == "shared":
            key = outer.next_key()
        if train is None:
            train = key is not None or self._modes.was_training
        self._register_hooks(params)
        given = {**self._frozen, **params, **self._buffers(params, state, train)}
        versions = {name: modules.version(given[name]) for name in self.state}
        forward = partial(_call_method, self.module, method, args, kwargs)
        inference = not (train or is_differentiating())

        with locked(self.module):
            self._caches.drop_stale(params)
            constants = [*(state or {}).values(), *(params.values() if inference else ())]
            with self._recording_writes(constants) as writes:
                output, tensors, read = self._run(forward, dict(given), key, train)
            self._refuse_new_parameters(params, tensors, writes)
            if inference and writes:
                self._caches.add(writes, params, {id(p): n for n, p in self.trainable.items()})
            for name, version in versions.items():
                if tensors[name] is not given[name] or modules.version(given[name]) != version:
                    tensors[name] = self._updated_buffer(
                        name, given[name], tensors[name], writes, name in read, state is not None
                    )
        if state is None:
            return output
        return output, {n: tensors[n].detach() if n in self.state else x for n, x in state.items()}

    def write_back(
        self, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None
    ) -> nn.Module:
        """Copy trained parameters and buffers into the module. Tied weights stay tied.

        The tensors of `apply.state` take the new values too, so a compiled function sees them.

        Args:
            params: The trained parameters.
            state: The buffers that belong to them, usually `opt_state["model"]`.

        Returns:
            The module.

        Raises:
            ValueError: If the module has running statistics that do not belong to `params`, and
                no `state` is given.

        Example:
            >>> params, apply = functional(nn.Linear(1, 1, bias=False))
            >>> apply.write_back({"weight": torch.ones(1, 1)}).weight.item()
            1.0
        """
        self._check(params)
        if state is None:
            self._statistics.require_match(params)
        buffers = {name: x for name, x in (state or {}).items() if isinstance(x, Tensor)}
        if state is not None:
            tree.check_like(buffers, self.state, "state")
            self._statistics.updated_in_training = None
        with locked(self.module), torch.no_grad():
            self._caches.drop_stale(params)
            own = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            for name, value in {**params, **buffers}.items():
                own[name].copy_(value)
            for name, value in buffers.items():
                self.state[name].copy_(value)
        return self.module

    def _run(
        self, forward: Callable[[], Any], tensors: Tensors, key: Tensor | None, train: bool
    ) -> tuple[Any, Tensors, set[str]]:
        """Call `forward()` while the module holds `tensors`.

        Returns:
            The output, the module's tensors after the call, and the names of the non-persistent
            buffers that it read. Those are needed, and noted, only while it is differentiated.
        """
        flags = self._modes.flags(train)
        # The keyed scope slows every operator, and plain inference does not need it.
        needs_scope = train or key is not None or self._modes.overridden or self._aliases
        transformed = private.is_tracing() or private.transforms() or is_differentiating()
        if not (needs_scope or transformed or keyed.innermost()):
            return self._binding(tensors, flags, forward), tensors, set()
        watched = self.state.keys() - self._persistent if is_differentiating() else ()
        with (
            keyed.keyed(key, dropout="off" if key is None else "on") as mode,
            self._aliases.redirected(tensors, mode),
            mode.watching_reads({name: tensors[name] for name in watched}) as read,
        ):
            checked = partial(self._checked_forward, forward, tensors, flags, train, mode)
            output = mode.current(self._binding(tensors, flags, checked))
            tensors = mode.current(tensors)
        if (calls := ForwardCalls.current.get()) and torch.is_grad_enabled():
            calls.latest[self._binding] = dict(tensors), flags
            calls.had_dropout |= key is not None
        return output, tensors, read

    @contextmanager
    def _recording_writes(self, constants: Sequence[Any]) -> Iterator[list[Write]]:
        """After the block, the list holds what the module assigned to plain attributes in it."""
        observer, snapshot, writes = attributes.observer.get(), self._snapshot, list[Write]()
        if observer or not (snapshot and snapshot.is_current()):
            snapshot = Snapshot(self.module)
        if observer:
            observer.before_call(self.module, tree.split_tensors(constants)[0])
        try:
            yield writes
        finally:
            writes += snapshot.writes()
            # Inside another call, the snapshot may refer to tensors that must not outlive it.
            self._snapshot = None if writes or observer or is_any_bound() else snapshot
            if observer:
                observer.after_call(writes)

    def _check(self, params: Mapping[str, Tensor]) -> None:
        if not isinstance(params, Mapping):
            raise ValueError(f"apply takes the params first, got a {type(params).__name__}")
        for name in self._shapes.keys() | params.keys():
            expected, got = self._shapes.get(name), params[name].shape if name in params else None
            if expected != got:
                a, b = ("nothing" if shape is None else list(shape) for shape in (expected, got))
                raise ValueError(f"params differs at {name}: expected {a}, got {b}")

    def _try_train_method(self, flags: Attributes, mode: keyed.Keyed) -> dict[int, bool]:
        """By a parameter's id, the `requires_grad` that the module's own `train()` gives it."""
        with self._modes.switched(True, flags, mode) as requires_grad:
            return requires_grad

    def _copy_of(self, state: Mapping[str, Tensor]) -> Tensors:
        if missing := self.state.keys() - state.keys():
            raise ValueError(f"state has no {min(missing)}: it must be like apply.state")
        return {name: state[name].clone() for name in self.state}

    def _buffers(
        self, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None, train: bool
    ) -> Tensors:
        """Copies of the buffers for one call, which the module may write to."""
        buffers = self._copy_of(self.state if state is None else state)
        statistics = self._statistics
        if not statistics.layers:
            return buffers
        if is_differentiating() and any(p.requires_grad for p in params.values()):
            statistics.updated_in_training = train or bool(statistics.updated_in_training)
        if state is not None:
            return buffers
        names = [name for name in buffers if name.rpartition(".")[0] in statistics.layers]
        if train:  # Nothing will read the updated statistics, and vmap could not update them.
            return buffers | dict.fromkeys(names)
        if (zero := statistics.require_match(params)) is not None:
            # Using the check's result keeps the check in a compiled graph.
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

    def _checked_forward(
        self,
        forward: Callable[[], Any],
        tensors: Tensors,
        flags: Attributes,
        train: bool,
        mode: keyed.Keyed,
    ) -> Any:
        """Run the module's own `train()` and then `forward()`, which may not write to a weight."""
        with self._modes.switched(train, flags, mode) if self._modes.overridden else nullcontext():
            weights = mode.current({n: tensors[n] for n in (*self._frozen, *self.trainable)})
            versions = {name: modules.version(x) for name, x in weights.items()}
            output = forward()
            for name, x in weights.items():
                if id(x) in mode.replaced or modules.version(x) != versions[name]:
                    raise _parameter_write_error(name)
            return output

    def _refuse_new_parameters(
        self, params: Mapping[str, Tensor], after: Tensors, writes: Sequence[Write]
    ) -> None:
        """A parameter that the forward pass creates is not in `params`, so it would never train."""
        if not is_differentiating():
            return
        for name, given in params.items():
            if after[name] is not given and isinstance(after[name], nn.Parameter):
                raise _parameter_write_error(name)
        own = {id(p) for p in self.trainable.values()} if writes else set()
        for write in writes:
            created = write.new.parameters() if isinstance(write.new, nn.Module) else [write.new]
            if any(
                isinstance(p, nn.Parameter) and p.requires_grad and id(p) not in own
                for p in created
            ):
                attributes.undo(writes)
                raise ImpureError(
                    f"the module creates {write.name} as it runs, so those parameters would not "
                    "be trained: call the module on one batch before fnlab.functional"
                )

    def _updated_buffer(
        self,
        name: str,
        old: Any,
        new: Any,
        writes: Sequence[Write],
        was_read: bool,
        is_returned: bool,
    ) -> Any:
        """The value to return for a buffer that the call changed. An update may not be lost."""
        if name not in self._persistent:
            owner = self._binding.owner_of(name)
            # The attributes that describe the buffer, such as the length of a cached table.
            described = [x for x in writes if x.owner is owner and not attributes.tensors_in(x.new)]
            reshaped = (
                old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype)
            )
            if reshaped or (described and new is not old and not is_returned):
                # It is a cache. The next call starts from the old one, and so must its attributes.
                attributes.undo(described)
                return old
            if not (was_read or described):  # It is scratch space, which the next call overwrites.
                return new
        if not is_returned and is_differentiating():
            raise ImpureError(
                f"the module updates its buffer {name} as it trains, and that would be lost: "
                "give make_step model_state=apply.state, and pass state= to apply"
            )
        return new


def refuse_own_parameters(used: set[int], params: tree.Tree) -> None:
    """Refuse a loss that read a module's own parameters, whose gradient `params` would not get.

    Any other module, such as a teacher, may be called directly.

    Args:
        used: The ids of the `nn.Parameter`s that the loss would pass a gradient to.
        params: What the loss was given.
    """
    calls = ForwardCalls.current.get()
    if not used or calls is None:
        return
    called = {binding.module for binding in calls.latest}
    names = params.keys() if isinstance(params, Mapping) else None
    for apply in _instances.copy():
        is_trained = apply.module in called if called else apply.trainable.keys() == names
        for name, own in apply.trainable.items():
            if is_trained and id(own) in used:
                raise ImpureError(
                    f"the loss reads the module's own {name}, which training does not change, so "
                    f'its gradient would be lost: use params["{name}"], or call the module '
                    "through apply. If you mean its initial value, detach it or use torch.no_grad()"
                )


def _call_method(module: nn.Module, method: str, args: Any, kwargs: Any) -> Any:
    return getattr(module, method)(*args, **kwargs)


def _parameter_write_error(name: str) -> ImpureError:
    return ImpureError(
        f"the module writes to its parameter {name} as it runs, and only the optimizer may change "
        "one: compute the changed weight as a new tensor, as torch.nn.utils.parametrize does, or "
        "make it a buffer"
    )
