"""What the names of a data set's files say: which split each is in, and which are not data."""

import re
from collections.abc import Sequence
from pathlib import Path

from fnlab.data.folders import list_files
from fnlab.data.tables import natural_key

SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test))(?![a-z])")
DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_.].*)?"
    r"|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)


def is_documentation(path: Path) -> bool:
    """Whether a file describes a data set, as a README or a licence does."""
    return bool(DOCUMENTATION.fullmatch(path.name))


def data_files(path: Path) -> list[Path]:
    """The file itself, or the files in a folder without its documentation, in natural order."""
    files = [file for file in list_files(path) if file == path or not is_documentation(file)]
    return sorted(files, key=natural_key)


def split_of(name: Path | str) -> str:
    """`train`, `val` or `test` for a name such as `data/validation-00001`, and else nothing."""
    found = SPLIT_NAME.findall(str(name).lower())
    return "".join(found[-1]) if found else ""


def split_shards(folder: Path, shards: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The shards to train on and those to validate on, if their names tell them apart.

    The validation shards are held out, or else the test shards. Neither kind is trained on.
    """
    by_split: dict[str, list[Path]] = {"train": [], "": [], "val": [], "test": []}
    for shard in shards:
        by_split[split_of(shard.relative_to(folder))].append(shard)
    if not by_split["train"]:
        return list(shards), []
    return by_split["train"] + by_split[""], by_split["val"] or by_split["test"]
