"""An export: one small file with a model's weights, and the part of the config that they need."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.checkpoint.files import load, save
from fnlab.core.tree import Tree

VERSION = 1
IN_FOLDER = "fnlab.msgpack"  # The export's name in a folder that is written for another library.


def is_export(path: Path) -> bool:
    """Whether a path that names a trained model is an export, and not a run's folder."""
    return path.is_file() or (path / IN_FOLDER).is_file()


def export_path(source: Path, out: str | os.PathLike[str] | None, name: str) -> Path:
    """Where the model at `source` is exported to: `out`, or by default `name` in its run."""
    if not out and is_export(source):
        raise ValueError(f"{source} is an export already: name a copy with --out")
    return Path(out).expanduser() if out else source / name


def save_export(path: Path, config: Mapping[str, Any], weights: Mapping[str, Tree]) -> None:
    """Write a new file with the key `config` and the keys of `weights`."""
    if path.exists(follow_symlinks=False):
        raise ValueError(f"{path} exists: choose another name")
    save(path, {"export": VERSION, "config": dict(config), **weights})


def load_export(path: Path) -> dict[str, Any]:
    """Read a file that `save_export` wrote, or the one in an exported folder."""
    saved = load(path / IN_FOLDER if path.is_dir() else path)
    if not (isinstance(saved, dict) and "export" in saved):
        raise ValueError(f"{path} is not an export: give one, or a run's folder")
    if saved["export"] > VERSION:
        raise ValueError(f"{path} is an export of version {saved['export']}: upgrade fnlab")
    return saved
