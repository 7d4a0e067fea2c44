"""The scores of one run: the latest, the best, and what they say about its health."""

import math
from functools import cached_property

import torch

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.loop import health
from fnlab.loop.jobs import Job, State
from fnlab.loop.metrics import History, as_logged
from fnlab.loop.monitor import Monitor
from fnlab.loop.run import Row
from fnlab.optim.evaluation import eval_params


def are_finite(params: Tree) -> bool:
    """Whether no parameter is NaN or infinite."""
    return all(x.isfinite().all() for x in tree.leaves(params))


class Validation:
    """Calls a job's `evaluate`. Only rank 0 does that.

    Attributes:
        scores: What `evaluate` returned at the latest validation.
        scored_step: The step of that validation, if it was in this process, and no callback has
            changed the state since.
        best: `best_step` and the best score, such as `best_val_loss`, once there is one.
        best_params: The parameters of that step, on the CPU, if the job asks for them.
        faults: The health check's verdicts, by step.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.monitor = job, Monitor.of(job.monitor, job.mode)
        self.scores: Row = {}
        self.scored_step: int | None = None
        self.best: Row = {}
        self.best_params: Tree = None
        self.faults: dict[int, str | None] = {}

    def evaluate(self, state: State) -> Row:
        """Return the scores of a state, without recording them."""
        if self.job.evaluate is None:
            return {}
        # `evaluate` may keep the best weights so far, and the next step overwrites the state.
        params = tree.map_tensors(torch.clone, eval_params(*state))
        with ranks.spread(False):  # The other ranks are waiting.
            returned = self.job.evaluate(params, state[1])
        scores = {name: as_logged(name, x) for name, x in returned.items() if name != "step"}
        if self.monitor != Monitor():  # By default, a run may do without a best checkpoint.
            self.monitor.read(scores)
        return scores

    def extra_scores(self, state: State) -> Row:
        """Run an extra validation, which leaves torch's generator as it was."""
        with torch.random.fork_rng(devices=[]):
            return self.evaluate(state)

    def validate(self, step: int, state: State) -> bool:
        """Record the scores of a state, and return whether it is the best so far."""
        self.scores, self.scored_step = self.evaluate(state), step
        name = self.monitor.name
        score = self.monitor.read({name: None} | self.scores)
        # A score such as an error rate is finite even if the weights are NaN.
        if self.monitor.improves(score, self.best.get(f"best_{name}")) and are_finite(state[0]):
            self.set_best(step, score, eval_params(*state))
            return True
        return False

    def set_best(self, step: int, score: float, params: Tree) -> None:
        """Record the best state so far."""
        self.best = {"best_step": step, f"best_{self.monitor.name}": score}
        if self.job.return_best:
            self.best_params = tree.map_tensors(lambda x: x.to("cpu", copy=True), params)

    def forget(self, step: int) -> None:
        """Note that the state of this step is no longer the one that was scored."""
        self.scored_step = None
        self.faults.pop(step, None)

    def fault(self, step: int, state: State, history: History) -> str | None:
        """Say why the present state is not fit to use, if the job asks for that check."""
        if not self.job.check_health:
            return None
        if step not in self.faults:
            fault = health.find_fault(
                history.state,
                latest_val_loss=self.scores.get("val_loss"),
                is_current=self.scored_step == step,
                best_val_loss=self.best.get("best_val_loss", math.inf),
                validate=lambda: self.extra_scores(state).get("val_loss"),
                validate_start=lambda: self._initial_scores.get("val_loss"),
            )
            self.faults[step] = None if fault and self._has_gained_accuracy(step, state) else fault
        return self.faults[step]

    def _has_gained_accuracy(self, step: int, state: State) -> bool:
        """Whether the job's `accuracy_score` is above that of the initial state."""
        if (name := self.job.accuracy_score) is None or not are_finite(state[0]):
            return False
        now = self.scores if self.scored_step == step else self.extra_scores(state)
        return bool(now[name] > self._initial_scores[name])

    @cached_property
    def _initial_scores(self) -> Row:
        return self.extra_scores(self.job.initial_state())
