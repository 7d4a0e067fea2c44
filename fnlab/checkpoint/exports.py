"""Exports: a model's weights, and the part of the config that they need."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from fnlab.checkpoint.files import CheckpointError, load, save
from fnlab.core import tree
from fnlab.core.files import to_json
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


def suffix_of(path: Path) -> str:
    """The suffix that names a format, in lower case. It is empty for a folder, as `tuned-0.5b`."""
    names_format = re.fullmatch(r"\.[a-z]\w*", path.suffix.lower()) and not path.is_dir()
    return path.suffix.lower() if names_format else ""


@contextmanager
def new_path(path: Path) -> Iterator[Path]:
    """A temporary name for a file or a folder, which becomes `path` once it is complete.

    Nothing is ever replaced, except an empty folder.
    """
    is_empty = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if path.exists(follow_symlinks=False) and not is_empty:
        raise ValueError(f"{path} exists: choose another name")
    parent = path.absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=parent) as temporary:
        yield (partial := Path(temporary, "model"))
        # safetensors lets only the owner read its files, so all get the mode of an ordinary one.
        (ordinary := Path(temporary, "ordinary")).touch()
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            if file.is_file():
                shutil.copymode(ordinary, file)
        partial.rename(path.absolute())


def save_safetensors(path: Path, config: Mapping[str, Any], weights: Tree) -> None:
    """Write a new file of tensors by name. Its metadata has the model's shape and tokenizer."""
    names = "system", "model", "saved_tokenizer", "encoders"
    described = {name: config[name] for name in names if name in config}
    tensors = {name: x.cpu().contiguous() for name, x in tree.named_leaves(weights).items()}
    with new_path(path) as partial:
        save_file(tensors, partial, metadata={"format": "pt", "fnlab": to_json(described)})


def save_export(path: Path, config: Mapping[str, Any], weights: Mapping[str, Tree]) -> None:
    """Write a new file with the key `config` and the keys of `weights`."""
    with new_path(path) as partial:
        save(partial, {"export": VERSION, "config": dict(config), **weights})


def load_export(path: Path) -> dict[str, Any]:
    """Read a file that `save_export` wrote, or the one in an exported folder."""
    try:
        saved = load(path / IN_FOLDER if path.is_dir() else path)
    except CheckpointError:
        if suffix_of(path) not in (".gguf", ".safetensors"):
            raise
        raise ValueError(f"{path} is for other programs: give its run's folder") from None
    if not (isinstance(saved, dict) and "export" in saved):
        raise ValueError(f"{path} is not an export: give one, or a run's folder")
    if saved["export"] > VERSION:
        raise ValueError(f"{path} is an export of version {saved['export']}: upgrade fnlab")
    return saved
