"""Nova's job, on text or on Sudoku."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fnlab import optim
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.tree import Tree
from fnlab.data.sudoku import puzzle_batches
from fnlab.loop.console import say
from fnlab.loop.jobs import Job, Result
from fnlab.methods import deep_supervision
from fnlab.train.jobs import job
from fnlab.train.nova.options import NovaOptions, chosen_task
from fnlab.train.nova.reasoners import (
    answering_weights,
    load_weights,
    sudoku_reasoner,
    text_reasoner,
)
from fnlab.train.nova.sudoku import SudokuReasoner, SudokuTask
from fnlab.train.nova.text import TextReasoner
from fnlab.train.optimizers import optimizer
from fnlab.train.text.task import TextTask

QUICK_VALIDATION_PUZZLES = 256


def nova_job(options: NovaOptions) -> Job:
    """Read the text or the puzzles, and build Nova and its job."""
    options = replace(options, task=chosen_task(vars(options)))
    return _sudoku_job(options) if options.task == "sudoku" else _text_job(options)


def _text_job(options: NovaOptions) -> Job:
    task = TextTask(options, options.context)
    say(task)
    options = task.with_length(options, batch_size=12, num_steps=1200, max_epochs=4)
    options = _with_epochs(options, len(task.train) // options.context)
    reasoner, windows = text_reasoner(options, task.tokenizer), task.batches(options)

    def finish(result: Result) -> dict[str, Any]:
        assert options.output_dir
        best = tree.to(load_weights(options, options.output_dir), find_device(options.device))
        task.show_sample(reasoner.decode, best)
        scores = task.final_scores(reasoner.losses, best)
        return scores | reasoner.depth_scores(best, task.validation_sample())

    return _job(
        options,
        reasoner,
        lambda step: reasoner.batch(windows(step)),
        task.described | {"model": options.given("context")},
        validate=lambda weights: task.quick_scores(reasoner.losses, weights),
        finish=finish,
    )


def _sudoku_job(options: NovaOptions) -> Job:
    task = SudokuTask(options)
    say(task)
    steps = options.num_steps or (10_000 if options.data else 2000)
    options = replace(options, batch_size=options.batch_for(16, len(task.train)), num_steps=steps)
    options, reasoner = _with_epochs(options, len(task.train)), sudoku_reasoner(options)
    sample = task.val[:QUICK_VALIDATION_PUZZLES]
    validations = math.ceil((options.num_steps or steps) / options.eval_every)
    reasoner.planned_puzzles = validations * len(sample) + 2 * len(task.val)

    def finish(result: Result) -> dict[str, Any]:
        weights = answering_weights(options, vars(result))
        return reasoner.final_scores(weights, task.val, options.output_dir)

    sudoku_job = _job(
        options,
        reasoner,
        puzzle_batches(
            task.train, **options.given("batch_size", "seed", "most_clues", "given_share")
        ),
        task.described,
        validate=lambda weights: reasoner.scores(weights, sample, options.max_segments),
        finish=finish,
    )
    # A model that solves more is also surer of its mistakes, so its `val_loss` may rise.
    return replace(sudoku_job, accuracy_score="solved")


def _with_epochs(options: NovaOptions, examples: int) -> NovaOptions:
    """The options with `--epochs` turned into `--num_steps`."""
    if options.epochs is None:
        return options
    steps = max(1, round(options.epochs * examples / (options.batch_size or 1)))
    return replace(options, num_steps=steps, epochs=None)


def _job(
    options: NovaOptions,
    reasoner: TextReasoner | SudokuReasoner,
    data: Callable[[int], Tree],
    described: Mapping[str, Any],
    *,
    validate: Callable[[Tree], Mapping[str, Any]],
    finish: Callable[[Result], Mapping[str, Any]],
) -> Job:
    rule = optimizer(options, reasoner.model.is_hidden)
    if options.ema_decay is not None:
        rule = optim.chain(rule, optim.track_ema(options.ema_decay))
    init, step = deep_supervision.make_step(
        reasoner.recurrence,
        reasoner.score,
        rule,
        schedule=options.update,
        example=data(0),
        **options.given("max_segments", "exploration", "accum", "precision"),
    )

    def evaluate(params: Tree, opt_state: Tree) -> Mapping[str, Any]:
        return validate(answering_weights(options, {"params": params, "opt_state": opt_state}))

    return job(
        "nova",
        options,
        init,
        step,
        reasoner.initial_params,
        data,
        described,
        evaluate=evaluate,
        finish=finish,
        predict=reasoner.predict,
    )
