"""Finding the parts of an image data set that are named for training and for validation."""

import os
import re
from pathlib import Path

from fnlab.data.folders import walk
from fnlab.data.images.captions import (
    CAPTION_TABLE,
    CONTAINER,
    IMAGE_SUFFIXES,
    SPLITS,
    Listing,
    may_list_captions,
    select_files,
)
from fnlab.data.images.image_set import ImageSource
from fnlab.data.images.packed import find_shards, is_shard, unpack_splits
from fnlab.data.shards import SPLIT_NAME, split_of, split_shards


def find_splits(
    folder: Path | str, *, legacy: bool = False
) -> tuple[ImageSource, ImageSource | None]:
    """Find the training part and the held-out part of an image data set.

    Args:
        folder: It may hold `train/` beside `val/`, `valid/`, `validation/` or `test/`, of which the
            first that exists is held out. Shards are told apart by the same words in their paths.
        legacy: As for `load_images`.

    Returns:
        Two folders or two lists of shards, for `load_images`. The second may be None. With no
            part named for training, the result is `(folder, None)`.

    Raises:
        ValueError: If `folder` is neither a folder nor a shard.

    Example:
        >>> train, held_out = find_splits("photos")  # doctest: +SKIP
    """
    folder = Path(folder)
    if not legacy and (shards := find_shards(folder)):
        if len(shards) == 1 and (unpacked := unpack_splits(shards[0])):
            return find_splits(unpacked)
        train_shards, held_out_shards = split_shards(folder, shards)
        return train_shards, held_out_shards or None
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    # Only folders with files count, so that one which holds nothing but runs changes nothing.
    listing = {parent: names for parent, names in walk(folder) if names}
    top = folder if legacy else _unwrapped(folder, listing)
    tops = [x.relative_to(top).parts[0] for x in listing if x != top and x.is_relative_to(top)]
    inside = {name.lower(): top / name for name in tops}
    if not legacy:
        inside = _plainly_named(inside)
    train = inside.get("train")
    held_out = next((inside[name] for name in SPLITS[1:] if name in inside), None)
    if train is None:
        return folder, None
    if held_out is None and len(inside) > 1:
        # Beside `car/` and `plane/`, a `train/` that holds only images is a class, not a split.
        names = [name.lower() for name in listing.get(train, [])]
        is_flat = tops.count(train.name) == 1 and names
        if is_flat and all(name.endswith((*IMAGE_SUFFIXES, ".db", ".ini")) for name in names):
            return folder, None
    return train, held_out


def find_parts(data: Path, legacy: bool = False) -> tuple[ImageSource, ImageSource | None]:
    """Like `find_splits`, but any other path, such as a table of captions, is one part."""
    has_parts = data.is_dir() or (data.is_file() and is_shard(data))
    return find_splits(data, legacy=legacy) if has_parts else (data, None)


def scored_part(data: Path) -> ImageSource:
    """The part that a data set holds out, or else all of it."""
    return find_parts(data)[1] or data


def _unwrapped(folder: Path, listing: Listing) -> Path:
    """The subfolder that holds all folders of images, unless their captions would be left out."""
    pictured = [x for x in select_files(listing, IMAGE_SUFFIXES) if x != folder]
    if len(pictured) < 2:
        return folder
    top = Path(os.path.commonpath(pictured))
    if any(map(split_of, top.relative_to(folder).parts)):
        return folder
    outside = (x / name for x in listing if not x.is_relative_to(top) for name in listing[x])
    tables = [file.name for file in outside if may_list_captions(file)]
    are_found = CONTAINER.fullmatch(top.name) and any(map(CAPTION_TABLE.search, tables))
    return top if are_found or not tables else folder


def _plainly_named(folders: dict[str, Path]) -> dict[str, Path]:
    """Rename `train2017` to `train`, and `seg_train` too if there is a `seg_val` or `seg_test`."""
    groups: dict[str, dict[str, Path]] = {}  # By the rest of the name, and then by the split.
    for name, path in folders.items():
        if split := split_of(name):
            groups.setdefault(SPLIT_NAME.sub("", name), {}).setdefault(split, path)
    found = [
        group
        for rest, group in groups.items()
        if "train" in group and (len(group) > 1 or re.fullmatch(r"20\d\d|[-_]images", rest))
    ]
    return folders | found[0] if len(found) == 1 else folders
