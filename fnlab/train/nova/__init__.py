"""Nova, a recurrent reasoner with deep supervision and halting, as a system."""

from pathlib import Path
from typing import Any

from fnlab.train.nova.options import EvaluateNova, NovaOptions, SampleNova, Solve
from fnlab.train.system import System
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.configs import read_config
lazy from fnlab.train.nova.in_memory import write_text_or_puzzles
lazy from fnlab.train.nova.trained import NovaTextModel, SudokuModel
lazy from fnlab.train.nova.training import nova_job


class NovaSystem(System[NovaOptions]):
    """Train a reasoner with deep supervision and halting, on text or Sudoku."""

    name = "nova"
    options = NovaOptions
    commands = frozendict(evaluate=EvaluateNova, sample=SampleNova, solve=Solve)

    def job(self, options: NovaOptions) -> Job:
        return nova_job(options)

    def load(self, path: Path, device: str) -> NovaTextModel | SudokuModel:
        is_text = read_config(path)["task"] == "text"
        return NovaTextModel(path, device) if is_text else SudokuModel(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_text_or_puzzles(data, folder)


SYSTEM = NovaSystem()
