"""The commands that use a trained Nova. This module loads without torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fnlab.train.system import Command
from fnlab.train.text.options import EvaluateText, SampleText
lazy from fnlab.data.sudoku import read_puzzles, to_lines
lazy from fnlab.loop.console import warn
lazy from fnlab.train.trained import TrainedModel


@dataclass(frozen=True, kw_only=True)
class EvaluateNova(EvaluateText):
    """Score a run: text in nats per byte, and answers by the fraction that are wholly right."""

    data: Path | None = None
    """Pairs, puzzles or text to score, all of them. By default, the run's validation split."""
    max_segments: int | None = None
    """The most segments that an example runs. By default, the run's --eval_segments."""

    def execute(self, model: Any) -> None:
        if self.text_field:
            _require_task(model, "text")
        super().execute(model)


@dataclass(frozen=True, kw_only=True)
class SampleNova(SampleText):
    """Continue a prompt with a run's best weights."""

    def execute(self, model: Any) -> None:
        _require_task(model, "text")
        super().execute(model)


@dataclass(frozen=True, kw_only=True)
class Solve(Command):
    """Answer questions with the network alone. For Sudoku, also say which break the rules."""

    data: Path
    """The questions or puzzles. Any answers in the file are ignored."""
    out: Path | None = None
    """A new file for the answers, one on each line. By default they go to standard output."""
    max_segments: int | None = None
    """The most segments that a question runs. By default, the run's --eval_segments."""

    def execute(self, model: Any) -> None:
        _require_task(model, "pairs", "sudoku")
        if model.config["task"] == "sudoku":
            self._solve_puzzles(model)
            return
        answers = model.solve(self.data, self.max_segments)
        is_plain = model.layout.answer.form == "text"
        with self.output(self.out) as out:
            for answer in answers:
                print(answer if is_plain else json.dumps(answer, ensure_ascii=False), file=out)

    def _solve_puzzles(self, model: Any) -> None:
        puzzles, wrong_lines = read_puzzles(self.data), []
        batches = model.answer_in_batches(puzzles, self.max_segments)
        with self.output(self.out) as out:
            for answers, lines in batches:
                out.write(to_lines(answers))
                wrong_lines += lines
        warn(f"{len(puzzles) - len(wrong_lines):,} of {len(puzzles):,} answers keep the rules.")
        if wrong_lines:
            lines = " ".join(map(str, wrong_lines))
            warn(f"These lines of {self.data} got an answer that breaks them: {lines}")


def _require_task(model: TrainedModel, *tasks: str) -> None:
    if (trained_on := model.config["task"]) not in tasks:
        wanted = " or ".join(tasks)
        raise ValueError(f"{model.path} was trained on {trained_on}, and this is for {wanted}")
