"""A trained Nova, on pairs, on Sudoku or on text."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.data import sudoku
from fnlab.data.pairs import Example, Layout, Pairs, read_examples
from fnlab.loop.run import Run
from fnlab.train.configs import require_same_data, stored_options
from fnlab.train.in_memory import as_path
from fnlab.train.nova.in_memory import write_pairs, write_puzzles, write_questions
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.pair_reasoner import PairReasoner
from fnlab.train.nova.pairs import PairData, scored_examples
from fnlab.train.nova.sudoku import SudokuData, SudokuReasoner, scored_files
from fnlab.train.nova.task import load_weights
from fnlab.train.nova.text import text_reasoner
from fnlab.train.text.trained import TextFunctions, TextModel
from fnlab.train.trained import TrainedModel

PUZZLES_PER_BATCH = 2**14


class NovaModel(TrainedModel):
    """The weights of a Nova run. Each kind of task has a subclass."""

    @cached_property
    def options(self) -> NovaOptions:
        return stored_options(NovaOptions, self.config)

    def load_params(self) -> Tree:
        return load_weights(self.options, Run(self.path))


class CustomModel(NovaModel):
    """The weights of a run on a task of your own."""

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        raise ValueError("only your task can score its run: call its validate(model.params)")


class NovaTextModel(NovaModel, TextModel):
    """A Nova that was trained on text, with the weights of its run's best checkpoint."""

    def functions(self, max_segments: int | None = None) -> TextFunctions:
        require_at_least(1, max_segments=max_segments)
        options = replace(self.options, eval_segments=max_segments or self.options.eval_segments)
        reasoner = text_reasoner(options, self.tokenizer)
        return TextFunctions(reasoner.losses, reasoner.decode, self.params)


class PairModel(NovaModel):
    """A Nova that was trained on pairs, with the weights of its run's last checkpoint.

    Example:
        ```python
        model = fnlab.load_model("runs/mazes")
        answers = model.solve("more_mazes.csv")
        ```
    """

    @cached_property
    def layout(self) -> Layout:
        """The symbols, the shape and the spelling of the training pairs."""
        return Layout.from_config(self.config["layout"])

    @cached_property
    def reasoner(self) -> PairReasoner:
        """The network with its halting rule."""
        return PairReasoner(self.options, self.layout)

    def solve(self, data: Any, max_segments: int | None = None) -> list[Any]:
        """Answer questions with the network alone.

        Args:
            data: A file or a folder, or a list, an array or a `DataFrame` of questions. Any answers
                in a file are ignored. Of an ARC task, the test inputs are answered.
            max_segments: The most segments that a question runs. By default, as at the run's end.

        Returns:
            An answer for each question, spelled as the training answers were.
        """
        require_at_least(1, max_segments=max_segments)
        with as_path(data, write_questions) as path:
            examples = read_examples(path or "", self.layout.characters)
            questions = [x._replace(answer=None) for x in examples if x.is_test or not x.task]
            pairs = self.layout.encode(questions, self.reasoner.model.any_size)
            if self.layout.shape[0] > 1 and _are_rows(questions, pairs):
                raise ValueError(
                    f"{path}: each question is a single row, where the model learned grids; give "
                    "each grid as one quoted cell of a CSV file, or as one string in JSON Lines"
                )
        ids = self.reasoner.answer(self.params, pairs, max_segments)[0]
        return [self.layout.decode(answer) for answer in ids]

    def evaluate(self, data: Any = None, max_segments: int | None = None) -> dict[str, Any]:
        """Score the network's answers against the true ones.

        Args:
            data: Pairs, as for training. By default, the run's validation split.
            max_segments: The most segments that a question runs. By default, as at the run's end.

        Returns:
            `solved` (the fraction of answers that are wholly right), `cell_accuracy`, both of these
            by segments, `val_loss`, `mean_segments` and the number of `pairs`.
        """
        require_at_least(1, max_segments=max_segments)
        if data is None:
            own = PairData(self.options, self.config)
            require_same_data(self.config, own.described)
            pairs = own.val
        else:
            with as_path(data, write_pairs) as path:
                examples = scored_examples(path or "", self.layout)
                pairs = self.layout.encode(examples, self.reasoner.model.any_size)
        scores = self.reasoner.final_scores(self.params, pairs, max_segments=max_segments)
        return scores | {"pairs": len(pairs)}


class SudokuModel(NovaModel):
    """A Nova that was trained on Sudoku, with the weights of its run's last checkpoint.

    Example:
        ```python
        model = fnlab.load_model("runs/nova-1")
        answers = model.solve("puzzles.txt")
        ```
    """

    @cached_property
    def reasoner(self) -> SudokuReasoner:
        """The network with its halting rule."""
        return SudokuReasoner(self.options)

    def solve(self, data: Any, max_segments: int | None = None) -> list[str]:
        """Answer puzzles with the network alone.

        Args:
            data: A file of puzzles, a list of puzzles, or one puzzle. A puzzle is a string of 81
                cells with `0` or `.` for a blank, or an array of digits, `[81]` or `[9, 9]`.
            max_segments: The most segments that a puzzle runs. By default, as at the run's end.

        Returns:
            A string of 81 digits for each puzzle. The network may be wrong:
            `fnlab.data.sudoku.breaks_rules` checks answers.
        """
        with as_path(_as_list(data), write_puzzles) as path:
            puzzles = sudoku.read_puzzles(path or "")
        batches = self.answer_in_batches(puzzles, max_segments)
        return [line for answers, _ in batches for line in sudoku.to_lines(answers).split()]

    def answer_in_batches(
        self, puzzles: sudoku.Puzzles, max_segments: int | None = None
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Each batch's answers, `[batch, 81]`, and the lines of those that break the rules."""
        require_at_least(1, max_segments=max_segments)

        def answer(part: sudoku.Puzzles) -> tuple[np.ndarray, list[int]]:
            logits = self.reasoner.answer(
                self.params, part.grids, max_segments, total=len(puzzles)
            ).output
            answers = logits.argmax(-1).cpu().numpy() + 1
            return answers, part.lines[sudoku.breaks_rules(part.grids, answers)].tolist()

        starts = range(0, len(puzzles), PUZZLES_PER_BATCH)
        return (answer(puzzles[start : start + PUZZLES_PER_BATCH]) for start in starts)

    def evaluate(self, data: Any = None, max_segments: int | None = None) -> dict[str, Any]:
        """Score the network's answers against the true solutions.

        Args:
            data: Puzzles, as for `solve`. By default, the run's validation split.
            max_segments: The most segments that a puzzle runs. By default, as at the run's end.

        Returns:
            `solved` (the fraction of grids that are wholly right), `cell_accuracy`, `val_loss`,
            `mean_segments`, `solved_at_36_clues` and the number of `puzzles`.
        """
        require_at_least(1, max_segments=max_segments)
        if data is None:
            task = SudokuData(self.options, self.config)
            require_same_data(self.config, task.described)
            puzzles = task.val
        else:
            with as_path(_as_list(data), write_puzzles) as path:
                puzzles = sudoku.load_puzzles(scored_files(path) if path else None)
        scores = self.reasoner.final_scores(self.params, puzzles, max_segments=max_segments)
        return scores | {"puzzles": len(puzzles)}


def _are_rows(questions: list[Example], pairs: Pairs) -> bool:
    """Whether these look like the lines of a drawing, which were read as a question each."""
    are_strings = all(isinstance(x.question, str) for x in questions)
    return len(pairs) > 1 and are_strings and not pairs.inputs[:, 1:].any()


def _as_list(data: Any) -> Any:
    """A string that is one puzzle would otherwise be taken for a path."""
    is_puzzle = isinstance(data, str) and len(data) > 40 and set(data.strip()) <= set("0123456789.")
    return [data] if is_puzzle else data
