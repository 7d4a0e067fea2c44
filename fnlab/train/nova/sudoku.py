"""Nova on Sudoku: puzzles to train on, and answers from the network alone."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.data import sudoku
from fnlab.data.shards import split_shards
from fnlab.data.sudoku import Puzzles
from fnlab.data.sudoku.reader import puzzle_files
from fnlab.loop.console import say
from fnlab.methods.deep_supervision import Answer, Score
from fnlab.models.nova import SudokuNova
from fnlab.train.configs import Config, describe_split, resumed_config, splits_by_content
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.pictures import plot_accuracy, plot_filling
from fnlab.train.nova.reasoner import Reasoner, network_config
from fnlab.train.nova.task import Task, with_epochs
from fnlab.train.options import TrainOptions

EASY_CLUES = 36
SHOWN_PUZZLES = 2
QUICK_VALIDATION_PUZZLES = 256


def scored_files(path: Path | str) -> list[Path]:
    """The files that a data set holds out, or else all of its files."""
    files, held_out = split_shards(Path(path), puzzle_files(path))
    return held_out or files


class SudokuData:
    """Puzzles, split for training and validation. `stored` is the config of a run to score."""

    def __init__(self, options: TrainOptions, stored: Config | None = None) -> None:
        by_content = splits_by_content(stored or resumed_config(options))
        files, held_out = None, None
        if options.data:
            files, held_out = split_shards(Path(options.data), puzzle_files(options.data))
        held_out = scored_files(options.val_data) if options.val_data else held_out
        puzzles = sudoku.load_puzzles(files)
        val = sudoku.load_puzzles(held_out) if held_out else None
        self.train, self.val = sudoku.split(puzzles, val, by_content=by_content)
        self.described = {"data_digest": puzzles.digest, "val_digest": self.val.digest}
        self.described |= describe_split(by_content)

    def __str__(self) -> str:
        """What was read, for the start of a run."""
        clues = np.count_nonzero(self.train.grids, axis=1)
        shown = sudoku.to_lines(self.train.grids[:SHOWN_PUZZLES]).replace("0", ".").rstrip()
        return (
            f"Sudoku puzzles with {clues.min()} to {clues.max()} clues: {len(self.train):,} to "
            f"train on, and {len(self.val):,} to validate on. The first are:\n{shown}"
        )


class SudokuTask(Task):
    """Sudoku from the user's files, or generated."""

    reasoner: SudokuReasoner
    accuracy_score = "solved"

    def __init__(self, options: NovaOptions) -> None:
        data = SudokuData(options)
        say(data)
        steps = options.num_steps or (10_000 if options.data else 1500)
        options = replace(
            options, batch_size=options.batch_for(16, len(data.train)), num_steps=steps
        )
        self.options = options = with_epochs(options, len(data.train))
        self.reasoner, self.described = SudokuReasoner(options), data.described
        self.val, self.sample = data.val, data.val[:QUICK_VALIDATION_PUZZLES]
        validations = math.ceil((options.num_steps or steps) / options.eval_every)
        self.reasoner.planned_examples = validations * len(self.sample) + 2 * len(self.val)
        settings = options.given("batch_size", "seed", "most_clues", "given_share")
        self._batch = sudoku.puzzle_batches(data.train, **settings)

    def batch(self, step: int) -> dict[str, Tensor]:
        return self._batch(step)

    def validate(self, params: Tree) -> Mapping[str, Any]:
        return self.reasoner.scores(params, self.sample, self.options.max_segments)

    def finish(self, params: Tree) -> Mapping[str, Any]:
        return self.reasoner.final_scores(params, self.val, self.options.output_dir)


class SudokuReasoner(Reasoner):
    """A new `SudokuNova`."""

    def __init__(self, options: NovaOptions) -> None:
        super().__init__(SudokuNova(network_config(options)).eval(), options)

    def score(self, logits: Tensor, batch: dict[str, Tensor]) -> Score:
        return super().score(logits, {"targets": batch["targets"] - 1})

    def segment_flops(self, data: Mapping[str, Any]) -> float:
        return self.model.segment_flops(self.model.positions)

    def answer(
        self,
        params: Tree,
        grids: np.ndarray,
        max_segments: int | None = None,
        halting: bool = True,
        total: int = 0,
    ) -> Answer:
        """The logits `[puzzles, 81, 9]` and the depth of each of the grids `[puzzles, 81]`."""
        return self.solve(params, {"inputs": grids}, max_segments, halting, total)

    def scores(
        self, params: Tree, puzzles: Puzzles, max_segments: int | None = None
    ) -> dict[str, float]:
        """The loss per blank, the accuracy on blanks and on whole grids, and the mean depth."""
        return self._scores(self.answer(params, puzzles.grids, max_segments), puzzles)[0]

    def final_scores(
        self,
        params: Tree,
        puzzles: Puzzles,
        pictures: Path | None = None,
        max_segments: int | None = None,
    ) -> dict[str, Any]:
        """`scores`, and the fraction solved with 36 clues. `pictures` is a folder for two plots."""
        easier = sudoku.reveal(puzzles.grids, puzzles.all_solutions(), EASY_CLUES)
        given, easy = (
            self.answer(params, grids, max_segments, total=2 * len(puzzles))
            for grids in (puzzles.grids, easier)
        )
        (scores, solved), (_, easy_solved) = (self._scores(x, puzzles) for x in (given, easy))
        if pictures:
            depth, easy_depth = given.depth.cpu().numpy(), easy.depth.cpu().numpy()
            curves = {"as given": (depth, solved), f"{EASY_CLUES} clues": (easy_depth, easy_solved)}
            plot_accuracy(pictures / "accuracy.png", curves, self.max_segments)
            # A solved puzzle that took about 8 segments shows the most.
            shown = int(np.argmin(abs(depth - 8) + 1e6 * ~solved))
            puzzle = puzzles[shown : shown + 1]
            steps = self.solver(1).progress(params, {"inputs": puzzle.grids}, self.max_segments)
            beliefs = [answer.output[0].softmax(-1).cpu().numpy() for answer in steps]
            plot_filling(pictures / "filling.png", puzzle, beliefs)
        return scores | {f"solved_at_{EASY_CLUES}_clues": float(easy_solved.mean())}

    def _scores(self, answer: Answer, puzzles: Puzzles) -> tuple[dict[str, float], np.ndarray]:
        targets = torch.from_numpy(puzzles.all_solutions()).long()
        losses, correct, _ = self.score(answer.output.cpu(), {"targets": targets})
        blank, solved = torch.from_numpy(puzzles.grids == 0), correct.all(1).numpy()
        return {
            "val_loss": losses[blank].mean().item(),
            "solved": float(solved.mean()),
            "cell_accuracy": correct[blank].float().mean().item(),
            "mean_segments": answer.depth.float().mean().item(),
        }, solved
