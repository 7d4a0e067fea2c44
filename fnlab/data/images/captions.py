"""Find the images in a folder, and the caption of each."""

import os
import re
import unicodedata
from functools import cache
from pathlib import Path

from fnlab.data.folders import top_files, walk
from fnlab.data.images.metadata import read_metadata, read_text

# HEIC and JPEG XL need a Pillow plugin. They are listed so that they fail rather than vanish.
IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif",
    ".ppm", ".pgm", ".pbm", ".tga", ".jp2", ".heic", ".heif", ".jxl",
)  # fmt: skip
CAPTION_SUFFIXES = (".caption", ".txt")
METADATA = ("metadata.jsonl", "metadata.csv")
HELD_OUT_SPLITS = ("val", "valid", "validation", "test")

type Listing = dict[Path, list[str]]  # The names of the files in each folder.


def find_splits(folder: Path | str) -> tuple[Path, Path | None]:
    """Find the training folder and the held-out folder of an image data set.

    Args:
        folder: It may hold `train/` beside `val/`, `valid/`, `validation/` or `test/`. The first of
            those that exists is the held-out folder.

    Returns:
        The two folders. The second may be None. With no `train/`, the result is `(folder, None)`.

    Raises:
        ValueError: If `folder` is not a folder.

    Example:
        >>> train_folder, held_out_folder = find_splits("photos")  # doctest: +SKIP
    """
    folder = _require_folder(folder)
    listing = {parent: names for parent, names in walk(folder) if names and parent != folder}
    # Only folders with files count, so that one which holds nothing but runs changes nothing.
    tops = [parent.relative_to(folder).parts[0] for parent in listing]
    inside = {name.lower(): folder / name for name in tops}
    train = inside.get("train")
    held_out = next((inside[name] for name in HELD_OUT_SPLITS if name in inside), None)
    if train is None:
        return folder, None
    if held_out is None and len(inside) > 1:
        # Beside `car/` and `plane/`, a `train/` that holds only images is a class, not a split.
        names = [name.lower() for name in listing.get(train, [])]
        is_flat = tops.count(train.name) == 1 and train in listing
        if is_flat and all(name.endswith((*IMAGE_SUFFIXES, ".db", ".ini")) for name in names):
            return folder, None
    return train, held_out


def find_images(folder: Path | str) -> list[tuple[Path, str]]:
    """Every image under `folder` with its caption, sorted by folder and name.

    Captions come from metadata files and text files beside the images. Where there are none, they
    come from folder names. An image with several captions appears once for each.
    """
    folder = _require_folder(folder)
    listing = dict(walk(folder))
    images = _select(listing, IMAGE_SUFFIXES)
    if not images:
        raise ValueError(f"{folder} holds no images")
    listed = _listed_captions(folder, listing, images)
    sidecars = _sidecar_captions(listing, images)
    if not listed and not sidecars:
        return _class_captions(folder, images)
    captions = sidecars | listed
    paths = [parent / name for parent, names in images.items() for name in names]
    _require_captions([path for path in paths if path not in captions])
    return [
        (path, text)
        for path in paths
        for text in dict.fromkeys(map(_clean_caption, captions[path]))
    ]


def _require_folder(folder: Path | str) -> Path:
    if not Path(folder).is_dir():
        raise ValueError(f"{folder} is not a folder")
    return Path(folder)


def _clean_caption(caption: str) -> str:
    # Half a surrogate pair, left where an export cut an emoji, can be neither printed nor saved.
    spaced = re.sub(r"[\s\x00-\x1f\ud800-\udfff]+", " ", caption)
    return unicodedata.normalize("NFC", spaced.strip())


def _path_key(path: Path | str) -> str:
    """A path as Windows and macOS compare it, since metadata written there relies on that."""
    return unicodedata.normalize("NFC", os.path.normpath(path)).casefold()


def _select(listing: Listing, endings: tuple[str, ...]) -> Listing:
    chosen = {p: [n for n in names if n.lower().endswith(endings)] for p, names in listing.items()}
    return {parent: names for parent, names in chosen.items() if names}


def _listed_captions(folder: Path, listing: Listing, images: Listing) -> dict[Path, list[str]]:
    tables = [p / n for p, names in listing.items() for n in names if n.lower() in METADATA]
    if not tables and folder.name.lower() in ("train", *HELD_OUT_SPLITS):
        # One table above the splits may list them all.
        tables = [path for path in top_files(folder.parent) if path.name.lower() in METADATA]
    if not tables:
        return {}
    paths = [parent / name for parent, names in images.items() for name in names]
    exact, loose = set(paths), {_path_key(path.absolute()): path for path in paths}
    captions: dict[Path, list[str]] = {}
    for table in tables:
        for line, name, caption in read_metadata(table):
            path = table.parent / name
            if path not in exact:
                path = loose.get(_path_key(path.absolute()), path)
            if path not in exact:
                if table.parent not in listing and not path.is_relative_to(folder):
                    continue  # Another split's row.
                raise ValueError(f"{table}, line {line}: there is no image {name!r} in {folder}")
            captions.setdefault(path, []).append(caption)
    if not captions and tables[0].parent in listing:
        raise ValueError(f"{tables[0]} lists no images")
    return captions


def _sidecar_captions(listing: Listing, images: Listing) -> dict[Path, list[str]]:
    captions = {}
    for parent, names in _select(listing, CAPTION_SUFFIXES).items():
        exact, loose = set(names), {_path_key(name): name for name in names}
        for image in images.get(parent, []):
            wanted = [a + b for a in (image, Path(image).stem) for b in CAPTION_SUFFIXES]
            found = (name if name in exact else loose.get(_path_key(name)) for name in wanted)
            if name := next(filter(None, found), None):
                if not (text := read_text(parent / name).strip()):
                    raise ValueError(f"{parent / name} is empty, so {image} has no caption")
                captions[parent / image] = [text]
    return captions


def _class_captions(folder: Path, images: Listing) -> list[tuple[Path, str]]:
    _require_captions([folder / name for name in images.get(folder, [])])
    # A folder that wraps everything, as unzipping leaves, says nothing about a class.
    top = Path(os.path.commonpath([parent.parent for parent in images]))
    pairs: list[tuple[Path, str]] = []
    has_splits = cache(lambda: find_splits(top)[0] != top)
    for parent, names in images.items():
        parts = parent.relative_to(top).parts
        if len(parts) > 1 and parts[0].lower() in ("train", *HELD_OUT_SPLITS):
            parts = parts[1:] if has_splits() else parts
        caption = _clean_caption(" ".join(parts).replace("_", " "))
        pairs += ((parent / name, caption) for name in names)
    return pairs


def _require_captions(missing: list[Path]) -> None:
    if missing:
        others = f" (nor have {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise ValueError(
            f"{missing[0]} has no caption{others}: give every image a .txt file of the same name, "
            "a row in metadata.jsonl or metadata.csv, or a class folder"
        )
