"""Reading the config of a run or of an export."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.checkpoint.exports import is_export, load_export
from fnlab.loop import grid
from fnlab.loop.run import SUMMARY, Run
from fnlab.train.options import TrainOptions

type Config = Mapping[str, Any]


def read_config(path: Path, system: str | None = None) -> dict[str, Any]:
    """The config of a single run or of an export. With `system`, that of another is refused."""
    config = load_export(path)["config"] if is_export(path) else Run(path).config()
    if "sweep" in config:
        ranked = Run(path).summary()["members"] if (path / SUMMARY).exists() else []
        first = ranked[0]["name"] if ranked else next(iter(grid.members(config["sweep"])))
        raise ValueError(f"{path} is a sweep: name one of its members, such as {path / first}")
    if "model_type" in config and "architectures" in config:
        raise ValueError(f"{path} is a transformers model and not a run: give it to --init_from")
    if system and config.get("system") != system:
        raise ValueError(f"{path} is a run of {config.get('system', 'fit')}, not of {system}")
    return config


def stored_options[O: TrainOptions](kind: type[O], config: Config) -> O:
    """The options that a run's config records."""
    names = {field.name for field in dataclasses.fields(kind)} & config.keys()
    values: dict[str, Any] = {
        name: tuple(config[name]) if isinstance(config[name], list) else config[name]
        for name in names
    }
    return kind(**values)


def resumed_config(options: TrainOptions) -> dict[str, Any] | None:
    """The config of the run that the options resume, or `None` for a new run."""
    return Run(options.origin).config() if options.origin and Run(options.origin).exists() else None


def base_config(options: TrainOptions) -> dict[str, Any] | None:
    """The config of the run that `--init_from` names, or `None` if this run is being resumed."""
    if options.init_from and not resumed_config(options):
        return read_config(Path(options.init_from))
    return None


def splits_by_content(config: Config | None) -> bool:
    """Whether the run with this config, or with `None` a new run, splits its data by content.

    Runs of release 0.1.0 record no kind of split, and keep the split by position that they had.
    """
    return config is None or config.get("split_by") == "content"


def describe_split(by_content: bool) -> dict[str, str]:
    """The entry in a run's config that records its kind of split."""
    return {"split_by": "content"} if by_content else {}


def uses_legacy_readers(config: Config | None) -> bool:
    """Whether the run with this config still finds its text or captions as release 0.1.0 did."""
    return config is not None and "readers" not in config


def describe_readers(legacy: bool) -> dict[str, int]:
    """The entry in a run's config that records which readers found its data."""
    return {} if legacy else {"readers": 2}


def require_same_data(config: Config, described: Config) -> None:
    """Refuse to score a split of other data as if it were the run's own validation split."""
    if any(config[name] != value for name, value in described.items()):
        raise ValueError("the data has changed since training: name what to score with --data")
