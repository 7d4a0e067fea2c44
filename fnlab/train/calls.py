"""The commands as calls: `train_model` and `load_model`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fnlab.loop.callbacks import Callback
from fnlab.loop.jobs import DivergedError
from fnlab.loop.run import Run
from fnlab.train.configs import read_config
from fnlab.train.in_memory import cached_file, is_in_memory, without_path_in_errors
from fnlab.train.lookup import find_system, system_names
from fnlab.train.options import PATH_OPTIONS
from fnlab.train.running import train
from fnlab.train.system import System
from fnlab.train.values import checked_path, converted


def train_model(
    system: str | System,
    data: Any = None,
    *,
    val_data: Any = None,
    resume: bool | str | os.PathLike[str] = False,
    sweep: Mapping[str, Iterable[object]] | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Any:
    """Train a system as its command does, and return the trained model.

    Args:
        system: `"agent"`, `"forecast"`, `"iris"`, `"nova"`, `"ternary"`, the name of a system that
            another package announces, or a `System`.
        data: A path, or the data itself: a `DataFrame` of series; text as a string or a list of
            documents; a list of chats; a list of puzzles; or a list of `(image, caption)` pairs. A
            string counts as a path unless it has a line break or over 1,000 characters. Data in
            memory is copied to fnlab's cache, where resuming and `evaluate()` find it. By default,
            built-in data.
        val_data: Data to validate on, in the same forms. By default a part of `data` is held out.
        resume: `True` continues the run in `output_dir`, and a path continues from that checkpoint.
        sweep: Values to try for some options, such as `{"lr": [1e-3, 3e-3]}`. Every combination is
            trained, and the best model is returned. If the members cannot all be compared, as over
            `data`, it is the best of the first group in the printed table.
        callbacks: As for `fit`, such as `[fnlab.EarlyStopping()]`. Give them again when you resume.
        **options: Any other option of the command, such as `output_dir`, `num_steps` or
            `init_from`. `fnlab NAME --help` lists them.

    Returns:
        The trained model, as `load_model` gives it. Its `path` is the run's folder.

    Raises:
        ValueError: If an option or the data is wrong. The message names the cause.
        Interrupted: On Ctrl-C, after saving a checkpoint that `resume=True` continues from.

    Example:
        ```python
        model = fnlab.train_model("forecast", data=frame, horizon=12, output_dir="runs/sales")
        forecast = model.predict(frame)
        ```
    """
    system = find_system(system)
    with ExitStack() as stack:
        for name, value in {"data": data, "val_data": val_data}.items():
            if is_in_memory(value):
                options[name] = cached_file(value, system.write_data)
                stack.enter_context(without_path_in_errors(options[name]))
            elif value is not None:
                options[name] = value
        if resume:
            options["resume"] = () if resume is True else resume
        if sweep:
            if not isinstance(sweep, Mapping):
                raise ValueError(f"sweep takes a dict such as {{'lr': [0.1, 0.3]}}, got {sweep!r}")
            options["sweep"] = [_axis(name, values) for name, values in sweep.items()]
        # Training seeds torch and may set its threads. The caller gets both back as they were.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        given = system.interpret(converted(system.options, options))
        folder = _best_run(train(system, given, callbacks))
        return system.load(folder, str(options.get("device", Run(folder).config()["device"])))


def load_model(
    path: str | os.PathLike[str],
    device: str | torch.device = "auto",
    system: str | System | None = None,
) -> Any:
    """Open the trained model of a run or of an export.

    Args:
        path: A run's folder, or an export.
        device: Where the model runs. `"auto"` is the accelerator if there is one.
        system: Needed only for a system of your own that no installed package announces.

    Returns:
        A `TrainedModel`, with the system's commands as methods: `evaluate`, and `sample`, `solve`
        or `predict`.

    Raises:
        ValueError: If `path` holds no run of a known system.
        DivergedError: If the run has no healthy checkpoint.

    Example:
        ```python
        model = fnlab.load_model("runs/agent-1")
        texts = model.sample("ROMEO:", num=3)
        ```
    """
    path = Path(checked_path("load_model", path))
    system = None if system is None else find_system(system)
    name = read_config(path, system.name if system else None).get("system")
    if name is None:
        raise ValueError(
            f"{path} was written by fnlab.fit and not by a system, so only you know its model: "
            "read its weights with fnlab.Run(path).load()"
        )
    if system is None and name not in system_names():
        raise ValueError(f"{path} is a run of {name}, which is not installed: pass it as system=")
    return find_system(system or name).load(path, str(device))


def _axis(name: str, values: Iterable[object]) -> str:
    """One option's values, spelled as after `--sweep`, since they name the members' folders."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"the sweep's {name} must be a list of values, got {values!r}")
    if hasattr(values, "tolist"):  # An array or a tensor.
        values = values.tolist()
    words = []
    for value in values:
        if name in PATH_OPTIONS and is_in_memory(value):
            raise ValueError(f"a sweep takes its values of {name} as paths, and not in memory")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        word = " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        if "," in word or not word.strip():
            raise ValueError(
                f"a value in a sweep cannot be empty or have a comma, and {name} has {value!r}"
            )
        words.append(word)
    return f"{name}={','.join(words)}"


def _best_run(folder: Path) -> Path:
    """The folder itself, or that of a sweep's best member."""
    if "sweep" not in Run(folder).config():
        return folder
    best = folder / Run(folder).summary()["members"][0]["name"]
    if not Run(best).has_checkpoint():
        raise DivergedError(f"no member of the sweep in {folder} trained: try a lower lr")
    return best
