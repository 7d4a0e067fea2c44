"""The options of each member of a system's sweep."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fnlab.loop import grid as grids
from fnlab.loop.run import Run
from fnlab.train.configs import Config
from fnlab.train.options import PATH_OPTIONS, TrainOptions, with_absolute_paths
from fnlab.train.precisions import stored_precision
from fnlab.train.resolving import new_folder, resolve_options
from fnlab.train.system import System
from fnlab.train.values import converted, from_words, typed_words

NOT_SWEPT = ("output_dir", "resume", "sweep", "chunk", "shard", "num_threads")


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """A sweep whose options have all been checked."""

    folder: Path
    resumes: bool
    grid: dict[str, list[str]]
    shared: dict[str, Any]
    """The options that were given for all members. The sweep's config records them."""
    members: dict[str, TrainOptions]
    """Each member's options, under the name of its folder."""


def plan_sweep(system: System, given: Mapping[str, Any], stored: Config) -> SweepPlan:
    """Resolve every member's options. `stored` is the config of a sweep to resume, or empty."""
    if given.get("resume"):
        raise ValueError("a sweep resumes from its folder: give --resume no checkpoint")
    folder = given.get("output_dir") or new_folder(system.name)
    if stored and (stored.get("system") != system.name or "sweep" not in stored):
        raise ValueError(f"{folder} does not hold a sweep of {system.name}")
    earlier = _stored_options(system, stored)
    for name, replaced in system.options.REPLACES.items():  # The one that is given now counts.
        if name in given or earlier.get(name) is not None:
            earlier.pop(replaced, None)
        if replaced in given:
            earlier.pop(name, None)
    shared = with_absolute_paths({**earlier, **given})
    shared = {name: x for name, x in shared.items() if name not in ("output_dir", "resume")}
    grid = grids.parse(shared["sweep"])
    for name in grid:
        known = system.options.ALIASES.get(name, name) in system.options.__dataclass_fields__
        if name in NOT_SWEPT or not known:
            raise ValueError(f"--sweep cannot vary {name}: --help lists the options")
    configs = _configs_of_earlier_members(folder, stored)
    precision = _precision_of_new_members(configs, shared)
    defaults = system.options.defaults_beside(configs[0]) if configs else {}
    members = {}
    for name, words in grids.members(grid).items():
        own = from_words(system.options, {option: x.split(" ") for option, x in words.items()})
        start = {option: x for option, x in defaults.items() if option not in shared} | precision
        if stored and Run(folder / name).exists():
            start = {"resume": ()}
            own |= _recorded_paths(own, Run(folder / name).config())
        members[name] = resolve_options(
            system, shared | start | own | {"output_dir": folder / name}
        )
    return SweepPlan(folder=folder, resumes=bool(stored), grid=grid, shared=shared, members=members)


def _recorded_paths(own: Config, config: Config) -> dict[str, Any]:
    """A member's swept paths as its config has them, so that it resumes from any working folder."""
    paths = {name: config.get(name) for name in PATH_OPTIONS if name in own}
    return {name: path for name, path in paths.items() if path and Path(path).exists()}


def _stored_options(system: System, stored: Config) -> dict[str, Any]:
    """The options that a sweep was started with. Release 0.1.0 stored them as typed words."""
    if "arguments" in stored:
        return from_words(system.options, typed_words(system.options, stored["arguments"]))
    return converted(system.options, stored.get("options", {}))


def _configs_of_earlier_members(folder: Path, stored: Config) -> list[Config]:
    runs = (Run(folder / member) for member in grids.members(stored["sweep"])) if stored else ()
    return [run.config() for run in runs if run.exists()]


def _precision_of_new_members(configs: list[Config], shared: Config) -> dict[str, Any]:
    """Members that join a resumed sweep take the precision of the earlier ones."""
    if shared.get("precision", "auto") != "auto":
        return {}
    device = shared.get("device", "auto")
    used = {stored_precision(config, device) for config in configs}
    return {"precision": used.pop()} if len(used) == 1 else {}
