"""The command-line skeleton. It imports torch only once the options are known to be good."""

import dataclasses
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

import fnlab
from fnlab.train.options import TrainOptions

T = TypeVar("T", bound=TrainOptions)


def main(
    name: str,
    train: Callable[[T], object],
    defaults: Callable[[T], Mapping[str, Any]],
    *commands: Callable[[Any], object],
    argv: Sequence[str] | None = None,
) -> None:
    """Run `train`, or the command that the first argument names.

    Each function takes one dataclass of options. `defaults` says what the options that were not
    typed should be, given those that were, such as the preset.
    """
    args = list(sys.argv[1:] if argv is None else argv)
    named = {command.__name__: command for command in commands}
    try:
        if args and args[0] in named:
            command = named[args[0]]
            command(_parse(_options_of(command), f"fnlab {name} {args[0]}", args[1:]))
        else:
            train(_training_options(name, _options_of(train), defaults, args))
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
        if sys.flags.dev_mode or (isinstance(error, RuntimeError) and not memory):
            raise
        if memory and not isinstance(error, ValueError):
            sys.exit("error: out of memory: try a smaller batch or model, or a larger --accum")
        sys.exit(f"error: {error}")


def preset(presets: Mapping[str, Mapping[str, Any]], name: str) -> dict[str, Any]:
    if name not in presets:
        raise ValueError(f"there is no preset {name}: --config takes {', '.join(presets)}")
    return dict(presets[name])


def stored_options(kind: type[T], config: Mapping[str, Any]) -> T:
    """The options that a run's config records."""
    names = {field.name for field in dataclasses.fields(kind)} & config.keys()
    values: Any = {n: tuple(x) if isinstance(x := config[n], list) else x for n in names}
    return kind(**values)


def _options_of(command: Callable[[Any], object]) -> Any:
    return inspect.get_annotations(command)["options"]


def _parse(kind: Any, program: str, args: list[str], **default: Any) -> Any:
    # Building the dataclass is left until after tyro, so that its checks give one plain line.
    unchecked = type(kind.__name__, (kind,), {"__post_init__": lambda self: None})
    unchecked.__doc__ = kind.__doc__
    start = {"default": unchecked(**default)} if default else {}
    return kind(**vars(tyro.cli(unchecked, prog=program, args=args, use_underscores=True, **start)))


def _training_options(
    name: str, kind: type[T], defaults: Callable[[T], Mapping[str, Any]], args: list[str]
) -> T:
    program = f"fnlab {name}"
    typed = _parse(kind, program, args)
    folder, values = typed.output_dir, dict(defaults(typed))
    if typed.resume is not None:
        origin = typed.origin
        if origin is None:
            raise ValueError("--resume needs --output_dir, or the path of a checkpoint")
        if typed.resume and not typed.resume[0].is_file():
            raise ValueError(f"{typed.resume[0]} is not a checkpoint file")
        # With nothing else typed, an absent run is a mistyped folder, not a start cut short.
        bare = typed == kind(output_dir=folder, resume=typed.resume)  # type: ignore[call-arg]
        if fnlab.Run(origin).exists() or bare:
            values = vars(stored_options(kind, fnlab.train.stored_config(origin, name)))
            folder = folder or origin
    options = _parse(kind, program, args, **values)
    if folder is None:
        folder = next(p for i in itertools.count(1) if not (p := Path(f"runs/{name}-{i}")).exists())
    elif typed.resume is None:
        fnlab.Run(folder).require_new()
    return dataclasses.replace(options, output_dir=folder)
