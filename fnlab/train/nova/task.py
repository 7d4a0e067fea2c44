"""What Nova needs to know about a task, and the job that trains it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from fnlab import optim
from fnlab.core.tree import Tree
from fnlab.loop.jobs import Job, Result
from fnlab.loop.run import Run
from fnlab.methods import deep_supervision
from fnlab.models.nova import Nova
from fnlab.train.jobs import job
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.reasoner import Reasoner
from fnlab.train.optimizers import optimizer


class Task(Protocol):
    """Something for Nova to learn: its examples, the network that reads them, and its scores.

    A task is built from the options alone, as `MyTask(options)`, and is trained by passing
    `NovaSystem(MyTask)` to `fnlab.train_model`. Subclass it to inherit `finish` and the last two
    attributes. [Nova's page](nova.md#a-task-of-your-own) has an example.

    Attributes:
        options: The options that it was given, with `num_steps` and `batch_size` filled in.
        reasoner: The network with its loss.
        described: JSON for the run's config. Resuming is refused if any of it has changed.
        accuracy_score: The name of a score that rises as the model improves, if there is one. A
            model that solves more is also surer of its mistakes, so its `val_loss` may rise too.
    """

    options: NovaOptions
    reasoner: Reasoner
    described: Mapping[str, Any] = frozendict()
    accuracy_score: str | None = None

    def batch(self, step: int) -> dict[str, Tensor]:
        """The training batch of a step, which must depend on nothing but the step and the seed."""
        ...

    def validate(self, params: Tree) -> Mapping[str, Any]:
        """Quick scores on held-out examples, which include `val_loss`."""
        ...

    def finish(self, params: Tree) -> Mapping[str, Any]:
        """The scores for the run's summary, given the last weights. It may also draw pictures."""
        return self.validate(params)


def task_job(task: Task) -> Job:
    """The job that trains a task with deep supervision."""
    options, reasoner = task.options, task.reasoner
    rule = optimizer(options, Nova.is_hidden)
    if options.ema_decay is not None:
        rule = optim.chain(rule, optim.track_ema(options.ema_decay))
    init, step = deep_supervision.make_step(
        reasoner.recurrence,
        reasoner.score,
        rule,
        schedule=options.update,
        example=task.batch(0),
        **options.given("max_segments", "exploration", "accum", "precision"),
    )

    def evaluate(params: Tree, opt_state: Tree) -> Mapping[str, Any]:
        return task.validate(answering_weights(options, {"params": params, "opt_state": opt_state}))

    def finish(result: Result) -> Mapping[str, Any]:
        return task.finish(answering_weights(options, vars(result)))

    made = job(
        "nova",
        options,
        init,
        step,
        reasoner.initial_params,
        task.batch,
        task.described,
        evaluate=evaluate,
        finish=finish,
        predict=reasoner.predict,
    )
    return replace(made, accuracy_score=task.accuracy_score)


def with_epochs(options: NovaOptions, examples: int) -> NovaOptions:
    """The options with `--epochs` turned into `--num_steps`."""
    if options.epochs is None:
        return options
    steps = max(1, round(options.epochs * examples / (options.batch_size or 1)))
    return replace(options, num_steps=steps, epochs=None)


def answering_weights(options: NovaOptions, state: Mapping[str, Any]) -> Tree:
    """The moving average in a training state if the run keeps one, and else its parameters."""
    return state["params"] if options.ema_decay is None else optim.ema_params(state["opt_state"])


def load_weights(options: NovaOptions, run: Run) -> Tree:
    """A run's best weights for text. Otherwise its last, as a lower loss need not solve more."""
    return answering_weights(options, run.load_healthy(best=options.task == "text"))
