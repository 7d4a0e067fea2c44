"""Calls the callbacks of one run, and keeps what they need in order to resume."""

import collections
import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.loop.callbacks import Callback, Event
from fnlab.loop.jobs import Job, State
from fnlab.loop.run import Row
from fnlab.loop.sources import seed_generator
from fnlab.optim.averaging import from_eval_params
from fnlab.optim.evaluation import eval_params

# Some leaves of a training state, by names such as `params/weight` and `opt_state/step`.
Leaves = dict[str, Tensor]

CALLBACKS = "callbacks"  # The key of `Hooks.saved` in a checkpoint.
# A checkpoint may show other values than training goes on with: the best one has the state that
# was scored, and the last one has what `on_end` returned. This key then holds the other values.
RESUME_WITH = "resume_with"


def named(state: State) -> Leaves:
    """List the leaves of a training state by name."""
    return tree.named_leaves({"params": state[0], "opt_state": state[1]})


def with_leaves(state: State, leaves: Mapping[str, Tensor]) -> State:
    """Return a state in which these leaves are replaced. No tensor is overwritten."""
    parts = {"params": state[0], "opt_state": state[1]}
    parts = tree.map_named(lambda name, x: leaves.get(name, x).to(x.device), parts)
    return parts["params"], parts["opt_state"]


class Hooks:
    """The callbacks of one run. Rank 0 calls them, and tells the other ranks what they decided.

    Attributes:
        memories: Each callback's `event.memory`, under the name of its class. So a resumed run may
            be given more callbacks, or fewer.
        changed: The names of the leaves that a callback has changed. A resumed run takes these
            from its checkpoint, even if they are hyperparameters.
        stops: For each request to stop, what is needed to put the same question again.
    """

    def __init__(self, job: Job, name: str) -> None:
        self.job, self.name = job, name
        self.callbacks: dict[str, Callback] = {}
        counts = collections.Counter[str]()
        for callback in job.callbacks:
            counts[kind := type(callback).__name__] += 1
            self.callbacks[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = callback
        self.memories: dict[str, dict[str, Any]] = {}
        self.changed: set[str] = set()
        self.stops: list[Row] = []

    @property
    def stop_reason(self) -> str | None:
        """Why the run was stopped, if it was."""
        return "; ".join(stop["reason"] for stop in self.stops) or None

    def listening(self, hook: str) -> list[str]:
        """Name the callbacks that define this method."""
        default = getattr(Callback, hook)
        return [
            key
            for key, callback in self.callbacks.items()
            if getattr(getattr(callback, hook), "__func__", None) is not default
        ]

    def start(self, step: int, seconds: float, state: State) -> None:
        """Call `on_start`. If the run had been stopped, ask those callbacks again.

        They see just what they saw then. So the run stays stopped, unless their settings have been
        changed, or they go by something else, such as the clock.
        """
        for key in self.listening("on_start"):
            event, changes = self._call(key, "on_start", step, {}, self._memory(key), state)
            if changes or event.stop_reason is not None:
                raise ValueError(f"{key}.on_start cannot change or stop the run, but on_log can")

        def stops_again(stop: Row) -> bool:
            row, memory = stop["row"] | {"seconds": seconds}, copy.deepcopy(stop["memory"])
            event, _ = self._call(stop["key"], stop["hook"], step, row, memory, state)
            return event.stop_reason is not None

        self.stops = [x for x in self.stops if x["key"] in self.callbacks and stops_again(x)]

    def call(self, hooks: Collection[str], step: int, row: Row, state: State) -> Leaves:
        """Call these methods of each callback, and return the leaves that they have changed.

        Each callback sees the changes of those before it. All ranks must call this together.
        """
        calls = [(key, hook) for hook in hooks for key in self.listening(hook)]
        if not calls:
            return {}
        changes: Leaves = {}
        for key, hook in calls if ranks.index() == 0 else ():
            may_stop, memory = hook != "on_end", self._memory(key)
            before = tree.map(copy.deepcopy, memory) if may_stop else None
            current = with_leaves(state, changes) if changes else state
            event, more = self._call(key, hook, step, row, memory, current)
            changes |= more
            if may_stop and event.stop_reason is not None:
                reason = event.stop_reason or f"{key} asked for it"
                seen = row | {"seconds": None}  # A checkpoint must not depend on the clock.
                stop = {"key": key, "hook": hook, "row": seen, "memory": before, "reason": reason}
                self.stops.append(stop)
        if ranks.size() > 1:
            changes, self.stops = ranks.broadcast_object(tree.to((changes, self.stops), "cpu"))
        self.changed |= changes.keys()
        return changes

    def saved(self) -> Row:
        """Return the entries for a checkpoint. A run whose callbacks keep nothing has none."""
        memories = {key: memory for key, memory in sorted(self.memories.items()) if memory}
        state = {"memories": memories, "changed": sorted(self.changed), "stops": self.stops}
        return {CALLBACKS: state} if any(state.values()) else {}

    def restore(self, saved: Tree, device: torch.device) -> None:
        """Continue from a checkpoint."""
        if state := tree.to(saved.get(CALLBACKS), device):
            self.memories, self.stops = state["memories"], state["stops"]
            self.changed = set(state["changed"])

    def _memory(self, key: str) -> dict[str, Any]:
        return self.memories.setdefault(key, {})

    def _call(
        self, key: str, hook: str, step: int, row: Row, memory: dict[str, Any], state: State
    ) -> tuple[Event, Leaves]:
        state = eval_params(*state), state[1]  # Callbacks see the weights that `evaluate` sees.
        event = Event(self.job, self.name, step, row, memory, state)
        with self._alone_and_seeded(step):
            returned = getattr(self.callbacks[key], hook)(event)
        if returned is None:
            returned = event.state()
        elif not (isinstance(returned, tuple) and len(returned) == 2):
            raise ValueError(
                f"{key}.{hook} must return (params, opt_state) or None, got a "
                f"{type(returned).__name__}. To end the run, call event.stop()"
            )
        if returned[0] is state[0] and returned[1] is state[1]:
            return event, {}
        tree.check_like(named(returned), named(state), f"the state from {key}.{hook}")
        returned = tree.to(tree.map(Tensor.detach, returned), device_of(state))
        old, new = named(from_eval_params(*state)), named(from_eval_params(*returned))
        # The callback may keep what it returned, so the loop takes copies.
        return event, {n: x.clone() for n, x in new.items() if not torch.equal(x, old[n])}

    @contextmanager
    def _alone_and_seeded(self, step: int) -> Iterator[None]:
        """The other ranks are waiting, and a resumed run must draw the same random numbers."""
        with ranks.spread(False), torch.random.fork_rng(devices=[]):
            seed_generator(self.job.seed, ~step)  # No batch has this seed.
            yield
