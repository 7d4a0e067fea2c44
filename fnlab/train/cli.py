"""The command-line skeleton. It imports torch only once the options are known to be good."""

import annotationlib
import dataclasses
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tyro

import fnlab
from fnlab.core.extras import is_out_of_memory
from fnlab.distributed.launch import launch_name
from fnlab.loop import grid
from fnlab.train.options import TrainOptions

Defaults = Callable[[Any], Mapping[str, Any]]

UNSWEPT = ("output_dir", "resume", "sweep", "chunk", "shard", "num_threads")


def main[T: TrainOptions](
    name: str,
    train: Callable[[T], fnlab.Job],
    defaults: Defaults,
    *commands: Callable[[Any], object],
    argv: Sequence[str] | None = None,
) -> None:
    """Run the job that `train` makes, or the command that the first argument names.

    Each function takes one dataclass of options. `defaults` says what the options that were not
    typed should be, given those that were, such as the preset.
    """
    args = list(sys.argv[1:] if argv is None else argv)
    named = {command.__name__: command for command in commands}
    if args and args[0] in named:
        return single(f"{name} {args[0]}", named[args[0]], args[1:])
    with _plain_errors():
        _train(name, train, defaults, args)


def single(name: str, command: Callable[[Any], object], argv: Sequence[str] | None) -> None:
    """Run a function that takes one dataclass of options."""
    kind, args = _options_of(command), list(sys.argv[1:] if argv is None else argv)
    with _plain_errors():
        command(kind(**vars(_parse(kind, f"fnlab {name}", args))))


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        if sys.flags.dev_mode or not (
            isinstance(error, ValueError | OSError) or is_out_of_memory(error)
        ):
            raise
        if is_out_of_memory(error):
            sys.exit("error: out of memory: try a smaller batch or model, or a larger --accum")
        if isinstance(error, FileExistsError):
            sys.exit(f"error: {error.filename} exists: choose another name")
        if isinstance(error, OSError) and error.strerror and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")


def preset(presets: Mapping[str, Mapping[str, Any]], name: str) -> dict[str, Any]:
    if name not in presets:
        raise ValueError(f"there is no preset {name}: there are {', '.join(presets)}")
    return dict(presets[name])


def stored_options[T: TrainOptions](kind: type[T], config: Mapping[str, Any]) -> T:
    """The options that a run's config records."""
    names = {field.name for field in dataclasses.fields(kind)} & config.keys()
    values: Any = {n: tuple(x) if isinstance(x := config[n], list) else x for n in names}
    return kind(**values)


def _options_of(command: Callable[[Any], object]) -> Any:
    return vars(sys.modules[command.__module__])[
        inspect.get_annotations(command, format=annotationlib.Format.STRING)["options"]
    ]


def _parse(kind: Any, program: str, args: list[str], **default: Any) -> Any:
    """The options, unchecked: their defaults may yet change, and a check gives one plain line."""
    unchecked = type(kind.__name__, (kind,), {"__post_init__": lambda self: None})
    unchecked.__doc__ = kind.__doc__
    start = {"default": unchecked(**default)} if default else {}
    return tyro.cli(unchecked, prog=program, args=args, use_underscores=True, **start)


def _train[T: TrainOptions](
    name: str, train: Callable[[T], Any], defaults: Defaults, args: list[str]
) -> None:
    kind = _options_of(train)
    typed = _parse(kind, f"fnlab {name}", args)
    resumes = typed.resume == () and typed.output_dir and fnlab.Run(typed.output_dir).exists()
    stored = fnlab.Run(typed.output_dir).config() if resumes else {}
    if not (typed.sweep or "sweep" in stored):
        return fnlab.train.run_experiment(train, training_options(name, kind, defaults, args))
    if typed.resume:
        raise ValueError("a sweep resumes from its folder: give --resume no checkpoint")
    if stored and (stored.get("system") != name or "sweep" not in stored):
        raise ValueError(f"{typed.output_dir} does not hold a sweep of {name}")
    args = [word for word in (*stored.get("arguments", []), *args) if word != "--resume"]
    typed, folder = _parse(kind, f"fnlab {name}", args), typed.output_dir or _new_folder(name)
    for option, value in typed.given("data", "val_data").items():
        args += [f"--{option}", os.path.abspath(value)] * Path(value).exists()  # noqa: PTH100
    values, members = grid.parse(typed.sweep), {}
    precision = _sweep_precision(folder, stored, typed) if resumes else []
    for member, own in grid.members(values).items():
        resume = ["--resume"] * (fnlab.Run(folder / member).exists() and bool(resumes))
        words = [*args, *_as_arguments(typed, own), "--output_dir", str(folder / member), *resume]
        words += [] if resume or "precision" in own else precision
        members[member] = training_options(name, kind, defaults, words)
    fnlab.sweep(
        lambda **own: train(members[grid.name(own)]),
        values,
        output_dir=folder,
        resume=bool(resumes),
        chunk=typed.chunk,
        config={"system": name, "arguments": args},
    )
    fnlab.train.say(f"Results are in {folder}.")


def _sweep_precision(folder: Path, stored: Mapping[str, Any], typed: TrainOptions) -> list[str]:
    """The arguments that give a resumed sweep's new members the precision of its earlier ones."""
    runs = (fnlab.Run(folder / member) for member in grid.members(stored["sweep"]))
    configs = (run.config() for run in runs if run.exists())
    used = {fnlab.train.precisions.stored_precision(config, typed.device) for config in configs}
    return ["--precision", *used] if typed.precision == "auto" and len(used) == 1 else []


def _as_arguments(typed: TrainOptions, values: Mapping[str, str]) -> Iterator[str]:
    """A member's values as a user would type them."""
    for option, value in values.items():
        if option in UNSWEPT or option not in vars(typed):
            raise ValueError(f"--sweep cannot vary {option}: --help lists the options")
        if not isinstance(getattr(typed, option), bool):
            yield from [f"--{option}", *([value] if option.endswith("data") else value.split())]
        elif value.lower() in ("1", "true", "0", "false"):
            yield f"--{option}" if value.lower() in ("1", "true") else f"--no_{option}"
        else:
            raise ValueError(f"--sweep {option} takes true or false, got {value}")


def _new_folder(name: str) -> Path:
    numbered = (Path(f"runs/{name}-{i}") for i in itertools.count(1))
    launch = launch_name()
    return Path(f"runs/{name}-{launch}") if launch else next(p for p in numbered if not p.exists())


def training_options[T: TrainOptions](
    name: str, kind: type[T], defaults: Defaults, args: list[str]
) -> T:
    """The checked options of a command line, with its folder and its precision settled."""
    program = f"fnlab {name}"
    typed = _parse(kind, program, args)
    folder, values = typed.output_dir, dict(defaults(typed))
    stored: dict[str, Any] = {}
    if typed.resume is not None:
        origin = typed.origin
        if origin is None:
            raise ValueError("--resume needs --output_dir, or the path of a checkpoint")
        if typed.resume and not typed.resume[0].is_file():
            raise ValueError(f"{typed.resume[0]} is not a file, and --resume takes a checkpoint")
        # With nothing else typed, an absent run is a mistyped folder, not a start cut short.
        bare = vars(typed) == vars(_parse(kind, program, [])) | typed.given("output_dir", "resume")
        if fnlab.Run(origin).exists() or bare:
            stored = fnlab.train.stored_config(origin, name)
            values = vars(stored_options(kind, stored))
            folder = folder or origin
    options = kind(**vars(_parse(kind, program, args, **values)))
    if folder and typed.resume is None and not launch_name():
        fnlab.Run(folder).require_new()
    precision: Any = options.precision
    if precision == "auto" and stored:
        precision = fnlab.train.precisions.stored_precision(stored, options.device)
    elif precision == "auto":
        precision = fnlab.train.precisions.default_precision(options)
    return dataclasses.replace(options, output_dir=folder or _new_folder(name), precision=precision)
