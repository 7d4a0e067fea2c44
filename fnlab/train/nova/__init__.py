"""Nova, a recurrent reasoner with deep supervision and halting, as a system."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fnlab.train.nova.commands import EvaluateNova, SampleNova, Solve
from fnlab.train.nova.options import NovaOptions as NovaOptions, chosen_task
from fnlab.train.system import System
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.configs import read_config
lazy from fnlab.train.nova.in_memory import write_data
lazy from fnlab.train.nova.pairs import PairTask
lazy from fnlab.train.nova.reasoner import Reasoner as Reasoner
lazy from fnlab.train.nova.sudoku import SudokuTask
lazy from fnlab.train.nova.task import Task as Task, task_job
lazy from fnlab.train.nova.text import NextTokenTask
lazy from fnlab.train.nova.trained import (
    CustomModel,
    NovaModel,
    NovaTextModel,
    PairModel,
    SudokuModel,
)


class NovaSystem(System[NovaOptions]):
    """Train a reasoner with deep supervision and halting, on pairs, Sudoku or text.

    Args:
        task: A `Task` of your own, to train in place of the built-in ones.
    """

    name = "nova"
    options = NovaOptions
    commands = frozendict(evaluate=EvaluateNova, sample=SampleNova, solve=Solve)

    def __init__(self, task: Callable[[NovaOptions], Task] | None = None) -> None:
        self.task = task

    def interpret(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**given, "task": "custom"} if self.task else given

    def job(self, options: NovaOptions) -> Job:
        options = replace(options, task=chosen_task(vars(options)))
        built_in = {"pairs": PairTask, "sudoku": SudokuTask, "text": NextTokenTask}
        if not (task := self.task or built_in.get(options.task or "")):
            raise ValueError("a custom task is trained by fnlab.train_model(NovaSystem(YourTask))")
        return task_job(task(options))

    def load(self, path: Path, device: str) -> NovaModel:
        kinds = {"pairs": PairModel, "sudoku": SudokuModel, "text": NovaTextModel}
        return kinds.get(read_config(path)["task"], CustomModel)(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_data(data, folder)


SYSTEM = NovaSystem()
