"""A recurrent network with its loss and its halting rule."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fnlab.compile.costs import is_worth_compiling
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.methods.deep_supervision import Answer, Recurrence, Score, Solver, classification
from fnlab.models.nova import NovaConfig
from fnlab.train.nova.options import NovaOptions
from fnlab.train.trace_keys import trace_key

NETWORK_OPTIONS = ("width", "layers", "mixer", "rule", "h_cycles", "l_cycles", "halting")
ACCELERATOR_SLOTS = 512
TYPICAL_SEGMENTS = 32  # What an example is expected to run, if it may run that many.
EAGER_SLOWDOWN = 4  # Narrow layers run eagerly at about a quarter of the rate of large matmuls.


def network_config(options: NovaOptions) -> NovaConfig:
    """The size and the recurrence that the options ask for."""
    return NovaConfig(**options.given(*NETWORK_OPTIONS))


class Reasoner:
    """A recurrent network with its loss and its halting rule. Override `score` for another loss.

    Args:
        model: A module with `start(batch)`, which makes the first carry, and with
            `forward(carry, batch)`, which runs a segment, as `fnlab.models.PairNova` has.
        options: They give the halting rule, and the most segments that an answer takes.

    Attributes:
        per_token: Whether each token halts by itself. A subclass may set it.
        cpu_slots: How many examples `solve` runs at a time on a CPU.
        surest: As for `Solver`.
        initial_params: The model's parameters.
        recurrence: The model as `fnlab.methods.deep_supervision` takes it.
    """

    per_token = False
    cpu_slots = 8
    surest = False

    def __init__(self, model: Any, options: NovaOptions) -> None:
        self.model, self.stablemax = model, options.stablemax
        self.max_segments = options.eval_segments or options.max_segments or 1
        self.restart_every = options.restart_every
        self.initial_params, self.apply = functional(model)
        self.recurrence = Recurrence(self.apply, model.start, self.per_token, options.confidence)
        self.planned_examples = 0  # How many a training run will answer in all of its validations.
        self._constants = options.given(*NETWORK_OPTIONS, "task", "confidence", "restart_every")
        self._solvers: dict[tuple[int, bool], Solver] = {}

    def score(self, logits: Tensor, batch: dict[str, Tensor]) -> Score:
        """The cross-entropy of a segment's logits against `batch["targets"]`."""
        return classification(logits, batch["targets"], stablemax=self.stablemax)

    def solve(
        self,
        params: Tree,
        data: Mapping[str, Any],
        max_segments: int | None = None,
        halting: bool = True,
        total: int = 0,
    ) -> Answer:
        """Run examples until they halt.

        Args:
            params: The model's parameters.
            data: Arrays of examples, as in a batch.
            max_segments: The most segments that an example runs. By default, as the options say.
            halting: If false, every example runs that many segments.
            total: The number of examples in the larger job that these are a part of. It decides
                whether compiling is worth its time.

        Returns:
            Each example's output and depth.
        """
        device, limit = device_of(params), max_segments or self.max_segments
        examples = max(len(tree.leaves(data)[0]), total, self.planned_examples)
        work = self.segment_flops(data) * examples * min(limit, TYPICAL_SEGMENTS)
        compiles = is_worth_compiling(EAGER_SLOWDOWN * work, device)
        slots = self.cpu_slots if device.type == "cpu" else ACCELERATOR_SLOTS
        return self.solver(slots, compiles)(params, dict(data), limit, halting)

    def solver(self, slots: int, compile: bool = False) -> Solver:
        """The `Solver` with these two settings, which is made once."""
        if (slots, compile) not in self._solvers:
            self._solvers[slots, compile] = Solver(
                self.recurrence,
                slots=slots,
                compile=compile,
                cache_key=trace_key("nova", self._constants),
                surest=self.surest,
                restart_every=self.restart_every,
            )
        return self._solvers[slots, compile]

    def segment_flops(self, data: Mapping[str, Any]) -> float:
        """About how much work a segment of one example is. With 0, `solve` never compiles."""
        return 0

    def predict(self, params: Tree, batch: dict[str, Tensor]) -> Tensor:
        """The answers to a batch, whose latency the profiler measures."""
        return self.solve(params, batch).output
