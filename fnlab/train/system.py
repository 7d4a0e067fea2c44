"""The `System` protocol, and a system's commands. This module loads without torch."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TextIO

import tyro

from fnlab.core.files import to_json
from fnlab.train.options import Options, TrainOptions
lazy from fnlab.loop.jobs import Job
lazy from fnlab.loop.outputs import claim
lazy from fnlab.train.trained import TrainedModel


@dataclass(frozen=True, kw_only=True)
class Command(Options):
    """A command that uses a trained model: `fnlab NAME VERB DIR [OPTIONS]`.

    In a subclass, each field is an option, the string under a field is its help, and `execute`
    does the work. `Evaluate` is the shortest example.
    """

    run: tyro.conf.Positional[Path]
    """The run's folder, or an export."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""

    def execute(self, model: Any) -> None:
        """Do the command's work with the model that `System.load` gave for `run`."""
        raise NotImplementedError

    def arguments(self, *without: str) -> dict[str, Any]:
        """The options that have a value, except `run`, `device` and those named in `without`."""
        return self.given(*(name for name in vars(self) if name not in ("run", "device", *without)))

    @contextmanager
    def output(self, path: Path | None) -> Iterator[TextIO]:
        """A new text file to write the result to, or with `None` standard output."""
        if path is None:
            yield sys.stdout
            return
        with path.open("x", encoding="utf-8") as file:
            yield file
        self.record_output(path)

    def record_output(self, path: Path) -> None:
        """Mark a result that lies inside the run's folder, so that it is never read as data."""
        if path.resolve().is_relative_to(self.run.resolve()):
            claim(path, path.read_bytes())


@dataclass(frozen=True, kw_only=True)
class Evaluate(Command):
    """Score a trained model, and print the scores as JSON."""

    data: Path | None = None
    """Data to score, all of it. By default, the run's own validation split."""

    def execute(self, model: Any) -> None:
        """Print the result of `model.evaluate`, which gets this command's options."""
        print(to_json(model.evaluate(**self.arguments()), indent=2), end="")


@dataclass(frozen=True, kw_only=True)
class Export(Command):
    """Write a trained model's weights, without the optimizer's state."""

    out: Path | None = None
    """A new .safetensors file. By default, export.safetensors in the run's folder."""

    def execute(self, model: Any) -> None:
        """Call `model.export`, which gets this command's options."""
        print(f"Wrote {model.export(**self.arguments())}.")


class System[O: TrainOptions](Protocol):
    """A model with its data, training recipe and scores.

    One such object gives a system its command line, `fnlab.train_model`, `fnlab.load_model`,
    resuming, `--init_from`, sweeps and the profiler. Subclass it to inherit the defaults of
    `commands`, `training_verbs`, `interpret` and `write_data`. The manual's page "Adding a system"
    has a whole example.

    Attributes:
        name: The word after `fnlab` on the command line. Each run records it.
        options: The dataclass of the training options.
        commands: The commands that use a trained model, by verb. Every system also has `export`.
        training_verbs: Other spellings of the training command. `{"finetune": "base"}` makes
            `NAME finetune PATH` mean `NAME --base PATH`.
    """

    name: str
    options: type[O]
    commands: Mapping[str, type[Command]] = frozendict(evaluate=Evaluate)
    training_verbs: Mapping[str, str] = frozendict()

    def interpret(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrite the training options that a user gave, before any default is filled in.

        Args:
            given: The options by name.

        Returns:
            The options to train with. By default they are unchanged.
        """
        return given

    def job(self, options: O) -> Job:
        """Read the data and build the model and its step, usually ending in `fnlab.train.job`.

        Args:
            options: Checked options, whose `output_dir` and `precision` are settled. torch's
                generator has just been seeded with `options.seed`.

        Returns:
            The job, with newly initialised parameters. `--init_from` replaces them afterwards.
        """
        ...

    def load(self, path: Path, device: str) -> TrainedModel:
        """Open a run or an export of this system.

        Args:
            path: The run's folder, or the exported file.
            device: A device's name, or `"auto"`.

        Returns:
            The trained model.
        """
        ...

    def write_data(self, data: Any, folder: Path) -> Path:
        """Save data that was given in memory in a form that `--data` reads.

        Args:
            data: What the caller of `train_model` gave as `data` or `val_data`.
            folder: An empty folder to write into.

        Returns:
            The file or folder that was written, directly inside `folder`.
        """
        raise ValueError(f"{self.name} takes its data as a path, got a {type(data).__name__}")
