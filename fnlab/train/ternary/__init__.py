"""ARB, a language model that trains with ternary weights alone, as a system."""

from pathlib import Path
from typing import Any

from fnlab.train.system import System
from fnlab.train.ternary.options import (
    EvaluateTernary,
    ExportTernary,
    SampleTernary,
    TernaryOptions,
)
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.ternary.trained import TernaryModel
lazy from fnlab.train.ternary.training import ternary_job
lazy from fnlab.train.text.in_memory import write_text


class TernarySystem(System[TernaryOptions]):
    """Train a byte language model with ternary weights and no float state."""

    name = "ternary"
    options = TernaryOptions
    commands = frozendict(evaluate=EvaluateTernary, sample=SampleTernary, export=ExportTernary)
    training_verbs = frozendict(finetune="base")

    def job(self, options: TernaryOptions) -> Job:
        return ternary_job(options)

    def load(self, path: Path, device: str) -> TernaryModel:
        return TernaryModel(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_text(data, folder)


SYSTEM = TernarySystem()
