"""IRIS, a text-to-image flow-matching model, as a system."""

from pathlib import Path
from typing import Any

from fnlab.train.iris.options import EvaluateImages, IrisOptions, SampleImages
from fnlab.train.system import System
lazy from fnlab.loop.jobs import Job
lazy from fnlab.train.iris.in_memory import write_images
lazy from fnlab.train.iris.trained import IrisModel
lazy from fnlab.train.iris.training import iris_job


class IrisSystem(System[IrisOptions]):
    """Train a text-to-image flow-matching model, and draw what a prompt asks for."""

    name = "iris"
    options = IrisOptions
    commands = frozendict(evaluate=EvaluateImages, sample=SampleImages)

    def job(self, options: IrisOptions) -> Job:
        return iris_job(options)

    def load(self, path: Path, device: str) -> IrisModel:
        return IrisModel(path, device)

    def write_data(self, data: Any, folder: Path) -> Path:
        return write_images(data, folder)


SYSTEM = IrisSystem()
