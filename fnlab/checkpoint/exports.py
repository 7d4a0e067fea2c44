"""An export: one small file with a model's weights, and the part of the config that they need."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnlab.checkpoint.files import load, save
from fnlab.core.tree import Tree

VERSION = 1


def save_export(path: Path, config: Mapping[str, Any], weights: Mapping[str, Tree]) -> None:
    """Write a new file with the key `config` and the keys of `weights`."""
    if path.exists(follow_symlinks=False):
        raise ValueError(f"{path} exists: choose another name")
    save(path, {"export": VERSION, "config": dict(config), **weights})


def load_export(path: Path) -> dict[str, Any]:
    """Read a file that `save_export` wrote."""
    saved = load(path)
    if not (isinstance(saved, dict) and "export" in saved):
        raise ValueError(f"{path} is not an export: give one, or a run's folder")
    if saved["export"] > VERSION:
        raise ValueError(f"{path} is an export of version {saved['export']}: upgrade fnlab")
    return saved
