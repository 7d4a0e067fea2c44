"""From the options that a user gave to all the options of a run.

An option that was not given comes from the run that is resumed. For a new run it comes from the
run that `--init_from` names, then from the preset, and then from the dataclass.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.distributed.launch import launch_name
from fnlab.train.options import TrainOptions, resumed_folder
from fnlab.train.system import System
from fnlab.train.values import converted
lazy from fnlab.loop.run import Run
lazy from fnlab.train.configs import read_config, stored_options
lazy from fnlab.train.precisions import default_precision, stored_precision


def resolve_options[O: TrainOptions](system: System[O], given: Mapping[str, Any]) -> O:
    """The checked options of a single run, with its folder and its precision settled."""
    given = converted(system.options, given)
    for name, replaced in system.options.REPLACES.items():
        if given.get(name) is not None and given.get(replaced) is not None:
            raise ValueError(f"--{name} takes the place of --{replaced}: give only one of them")
    origin = _resumed_run(given)
    stored = read_config(origin, system.name) if origin else None
    if stored:
        if given.get("init_from"):
            _require_same_start(origin, stored.get("init_from"), Path(given["init_from"]))
        defaults = vars(stored_options(system.options, stored))
    else:
        inherited = _inherited(system, given) if given.get("init_from") else {}
        # `None` leaves the choice of a shape to fnlab, and the earlier run has made it.
        shapes = inherited.keys() & system.options.SHAPE_OPTIONS
        given = {name: x for name, x in given.items() if not (x is None and name in shapes)}
        defaults = system.options.defaults(inherited | given) | inherited
    options = system.options(**defaults | given)
    if options.output_dir and options.resume is None and not launch_name():
        Run(options.output_dir).require_new()
    precision: Any = options.precision
    if precision == "auto" and stored:
        precision = stored_precision(stored, options.device)
    elif precision == "auto":
        precision = default_precision(options)
    folder = options.output_dir or origin or new_folder(system.name)
    return dataclasses.replace(options, output_dir=folder, precision=precision)


def new_folder(name: str) -> Path:
    """A folder under `runs/` that is free. Under `torchrun`, every rank gets the same one."""
    if launch := launch_name():
        return Path(f"runs/{name}-{launch}")
    numbered = (Path(f"runs/{name}-{i}") for i in itertools.count(1))
    return next(path for path in numbered if not path.exists())


def _resumed_run(given: Mapping[str, Any]) -> Path | None:
    """The folder of the run to resume, or `None` if training starts from the beginning."""
    resume = given.get("resume")
    if resume is None:
        return None
    origin = resumed_folder(resume, given.get("output_dir"))
    if origin is None:
        raise ValueError("--resume needs --output_dir, or the path of a checkpoint")
    if resume and not resume[0].is_file():
        raise ValueError(
            f"{resume[0]} is not a file, and --resume takes a checkpoint. To resume a run from its "
            "folder, give that as --output_dir, and --resume alone"
        )
    # A whole command with --resume also starts a run, so that a scheduler can repeat it. With no
    # other option, a folder that holds no run was mistyped, and reading its config will say so.
    is_bare = given.keys() <= {"output_dir", "resume"}
    return origin if is_bare or Run(origin).exists() else None


def _require_same_start(origin: Path | None, recorded: str | None, given: Path) -> None:
    """A resumed run has its own weights. `--init_from` may only repeat where it started."""
    if not recorded:
        cause = "did not start from another run"
    elif given.exists() and Path(recorded).exists() and not given.samefile(recorded):
        cause = f"started from {recorded}, not from {given}"
    else:
        return
    raise ValueError(
        f"{origin} {cause}: leave out --init_from to resume it, or leave out --resume and choose "
        "a new --output_dir"
    )


def _inherited(system: System, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a run takes over from the one that `--init_from` names."""
    kind, base = system.options, given["init_from"]
    inherited = converted(kind, kind.inherited(read_config(Path(base), system.name), given))
    for name in ("config", *kind.SHAPE_OPTIONS):
        if given.get(name) in (None, inherited.get(name)):
            continue
        # An export of release 0.1.0 holds its tokenizer, but not the options that chose it.
        value = f"is {inherited[name]}, not {given[name]}" if name in inherited else "is fixed"
        raise ValueError(
            f"--init_from keeps the model of {base}, whose --{name} {value}: leave out --{name}"
        )
    return inherited
