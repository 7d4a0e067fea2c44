"""Find the images in a folder, and the captions of each."""

import logging
import os
import re
import unicodedata
from itertools import chain, repeat
from pathlib import Path

from fnlab.data.folders import top_files, walk
from fnlab.data.images.caption_tables import (
    NOT_WORDS,
    ImageNames,
    caption_texts,
    path_key,
    read_captions,
    read_json,
)
from fnlab.data.shards import SPLIT_NAME, is_documentation, split_of
from fnlab.data.tables import is_table, open_text
from fnlab.data.tables.files import naming_errors

# HEIC and JPEG XL need a Pillow plugin. They are listed so that they fail rather than vanish.
IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif",
    ".ppm", ".pgm", ".pbm", ".tga", ".jp2", ".heic", ".heif", ".jxl",
)  # fmt: skip
METADATA = ("metadata.jsonl", "metadata.csv")
SPLITS = ("train", "val", "valid", "validation", "test")  # Held out in this order of preference.
# A folder that is named after what it holds, and not after what the images show.
CONTAINER = re.compile(
    rf"({'|'.join(SPLITS)})\d*|(.*[\W_])?(images?|imgs?|photos|pictures|dataset)( .*\d)?"
    r"|(images?|imgs?)[\W_].*",
    re.IGNORECASE,
)
CAPTION_TABLE = re.compile(r"caption|(?<!lemma)\.token\b", re.IGNORECASE)  # Flickr's are `.token`.
TEXT_FOLDER = re.compile(r"caption|text|prompt|description", re.IGNORECASE)
REPEATS = re.compile(r"([1-9]\d{0,2})_(.+)")  # kohya's `10_red fox`.
BOXES = re.compile(r"(\d+( [\d.e-]+){4,}\s*)+")  # YOLO's labels, which are named like captions.

type Listing = dict[Path, list[str]]  # The names of the files in each folder.
type Captions = dict[Path, list[str]]


def find_images(source: Path | str, *, legacy: bool = False) -> Captions:
    """The images under a folder, or beside a table, sorted by folder and name.

    Each has a caption for every time that it is to be trained on. If nothing gives any captions,
    that is the empty one. `legacy` is as for `load_images`.
    """
    source = Path(source)
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    folder = source if source.is_dir() else source.parent
    listing = dict(walk(folder))
    images = select_files(listing, IMAGE_SUFFIXES)
    listing |= {x: sorted(set(listing[x]).difference(names)) for x, names in images.items()}
    if not images:
        raise ValueError(f"{folder} holds no images, and no Parquet or tar files with images")
    # Joining strings is faster than joining paths, and a cached load does little else.
    paths = [Path(f"{parent}/{name}") for parent, names in images.items() for name in names]
    repeats = {} if legacy else _repeats(images)
    classes = _class_captions(folder, images, repeats, legacy)
    has_classes = len({name for name in classes.values() if not name.isdigit()} - {""}) > 1
    if source != folder:
        captions = _listed([source], paths)
        paths = [path for path in paths if path in captions]
        if not paths:
            raise ValueError(f"{source} gives no captions for the images in {folder}")
    else:
        captions = _sidecars(listing, images, (".caption", ".txt"))
        if not legacy and all(BOXES.fullmatch(texts[0]) for texts in captions.values()):
            captions = {}
        captions |= _metadata(folder, listing, paths)
    if len(captions) < len(paths) and not legacy:
        found = _sidecars(listing, images, (".json", ".cls"))
        found = found or _text_folders(listing, images, paths)
        if len(found) < len(paths):
            tables = _other_tables(folder, listing, images)
            found |= _listed(tables, paths, guess=not has_classes)
            own = [x for x in tables if CAPTION_TABLE.search(x.name) and x.is_relative_to(folder)]
            if own and not (found or captions):
                raise ValueError(f"{own[0]} gives no caption for any image in {folder}")
        if captions or not has_classes or 2 * len(found) > len(paths):  # Else they are notes.
            captions = found | captions
    if captions:
        # As in kohya, the folder's name stands in, which is how regularisation images are named.
        captions = {x: [classes[x.parent]] for x in paths if repeats} | captions
        _require_captions([path for path in paths if path not in captions])
        distinct = {path: list(dict.fromkeys(map(_clean, captions[path]))) for path in paths}
        return {x: texts * repeats.get(x.parent, 1) for x, texts in distinct.items()}
    if any(classes.values()):
        _require_captions([folder / name for name in images.get(folder, [])])
    rows = (repeat([classes[x]] * repeats.get(x, 1), len(names)) for x, names in images.items())
    return dict(zip(paths, chain.from_iterable(rows), strict=True))


def select_files(listing: Listing, endings: tuple[str, ...]) -> Listing:
    chosen = {p: [n for n in names if n.lower().endswith(endings)] for p, names in listing.items()}
    return {parent: names for parent, names in chosen.items() if names}


def _clean(caption: str) -> str:
    # Half a surrogate pair, left where an export cut an emoji, can be neither printed nor saved.
    spaced = re.sub(r"[\s\x00-\x1f\ud800-\udfff]+", " ", caption)
    return unicodedata.normalize("NFC", spaced.strip())


def _metadata(folder: Path, listing: Listing, paths: list[Path]) -> Captions:
    """The captions in `metadata.*` files, of which every row must name an image."""
    tables = [p / n for p, names in listing.items() for n in names if n.lower() in METADATA]
    if not tables and folder.name.lower() in SPLITS:  # One table above the splits may list all.
        return _listed([x for x in top_files(folder.parent) if x.name.lower() in METADATA], paths)
    captions = _listed(tables, paths, strict=True)
    if tables and not captions:
        raise ValueError(f"{tables[0]} lists no images with captions, under file_name and text")
    return captions


def may_list_captions(file: Path) -> bool:
    is_text = file.suffix.lower() in (".txt", ".token")
    is_template = "submission" in file.name.lower()  # Kaggle's has made-up labels.
    return (is_text or is_table(file)) and not (is_documentation(file) or is_template)


def _other_tables(folder: Path, listing: Listing, images: Listing) -> list[Path]:
    """The files that may list captions, in the folder or beside one such as `train2017/`."""
    files: list[Path] = []
    for parent, names in listing.items():
        pictures = images.get(parent, []) if names else []
        taken = {*pictures, *(name.rpartition(".")[0] for name in pictures)}  # By sidecar files.
        files += (parent / name for name in names if name.rpartition(".")[0] not in taken)
    above, split = folder, split_of(folder.name)
    # Beside a split's folder, a table of any name may label its images, as Kaggle's do.
    is_split = bool(split) and (CONTAINER.fullmatch(folder.name) or _has_other_splits(folder))
    while is_split or CONTAINER.fullmatch(above.name):
        above = above.parent
        for parent in filter(Path.is_dir, (above, above / "annotations")):
            for file in top_files(parent):
                own = split_of(file.name) if split else ""
                is_shared = CAPTION_TABLE.search(file.name) or (is_split and is_table(file))
                if own == split if own else is_shared:
                    files.append(file)
        is_split = False
    tables = list(filter(may_list_captions, files))
    return [table for table in tables if CAPTION_TABLE.search(table.name)] or tables


def _has_other_splits(folder: Path) -> bool:
    """Whether a folder such as `seg_train` has one such as `seg_test` beside it."""
    names = [SPLIT_NAME.sub("", x.name.lower()) for x in folder.parent.iterdir()]
    return names.count(SPLIT_NAME.sub("", folder.name.lower())) > 1


def _listed(
    tables: list[Path], paths: list[Path], *, guess: bool = True, strict: bool = False
) -> Captions:
    """The captions in some tables. Unless `strict`, rows for absent images are passed over."""
    captions: Captions = {}
    images, sources = ImageNames(paths if tables else []), dict[Path, Path]()
    for table in tables:
        is_for_captions = bool(CAPTION_TABLE.search(table.name)) or table.name.lower() in METADATA
        try:
            rows = list(read_captions(table, images, guess=guess or is_for_captions))
        except ValueError:
            if is_for_captions or (guess and is_table(table)):
                raise
            continue  # It is some other file that lies among the images.
        for line, name, texts in rows:
            path = images.find(table.parent, name)
            if strict and not (path and texts):
                cause = f"{name} has no caption" if path else f"there is no image {name!r}"
                raise ValueError(f"{table}, line {line}: {cause}")
            if path and texts:
                if sources.setdefault(path, table) is not table and not is_for_captions:
                    raise ValueError(
                        f"{sources[path]} and {table} both describe {path.name}: put 'captions' "
                        "in the name of the one to use"
                    )
                captions.setdefault(path, []).extend(texts)
    return captions


def _sidecars(listing: Listing, images: Listing, suffixes: tuple[str, ...]) -> Captions:
    """The captions in files that are named after an image."""
    captions = {}
    for parent, names in select_files(listing, suffixes).items():
        exact, loose = set(names), {path_key(name): name for name in names}
        for image in images.get(parent, []):
            wanted = [a + b for a in (image, Path(image).stem) for b in suffixes]
            found = (name if name in exact else loose.get(path_key(name)) for name in wanted)
            read = (_read_sidecar(parent / name) for name in found if name)
            if texts := next(filter(None, read), None):
                captions[parent / image] = texts
    return captions


def _text_folders(listing: Listing, images: Listing, paths: list[Path]) -> Captions:
    """The captions in files that are named after the images, but lie apart. Each line is one."""
    named = (x for x in listing if x not in images and TEXT_FOLDER.search(x.parent.name + x.name))
    apart = select_files({x: listing[x] for x in named}, (".caption", ".txt"))
    known, captions = ImageNames(paths if apart else []), dict[Path, list[str]]()
    for parent, names in apart.items():
        for file in (parent / name for name in names):
            stem = f"{parent.name}/{file.stem}"
            if path := known.find(parent, stem) or known.find(parent, file.stem):
                with naming_errors(file), open_text(file) as lines:
                    texts = [x for x in map(str.strip, lines) if not NOT_WORDS.fullmatch(x)]
                captions.setdefault(path, []).extend(texts)
    return {path: texts for path, texts in captions.items() if texts}


def _read_sidecar(path: Path) -> list[str]:
    if path.suffix.lower() == ".json":  # It may hold other annotations instead.
        return caption_texts(read_json(path))
    with naming_errors(path), open_text(path) as file:
        text = file.read().strip()
    if not text:
        raise ValueError(f"{path} is empty, so its image has no caption")
    return [text]


def _repeats(images: Listing) -> dict[Path, int]:
    """How often each folder's images are trained on, if all the folders are named as kohya's."""
    counts = {x: int(found[1]) for x in images if (found := REPEATS.fullmatch(x.name))}
    numbers = sorted(set(counts.values()))
    are_class_numbers = len(numbers) > 1 and numbers == list(range(1, len(numbers) + 1))
    if len(counts) < len(images) or are_class_numbers:
        return {}
    shown = ", ".join(f"{x.name!r} {count} times" for x, count in list(counts.items())[:3])
    logging.getLogger(__name__).warning("repeating images as their folders' names ask: %s", shown)
    return counts


def _class_captions(
    folder: Path, images: Listing, repeats: dict[Path, int], legacy: bool
) -> dict[Path, str]:
    """The caption that the name of each folder gives, which is empty if it names no class."""
    # A folder that wraps everything, as unzipping leaves, says nothing about a class.
    top = Path(os.path.commonpath([x if x == folder else x.parent for x in images]))
    below = {parent: parent.relative_to(top).parts for parent in images}
    has_splits = any(parts and parts[0].lower() == "train" for parts in below.values())
    captions = {}
    for parent, parts in below.items():
        if parent in repeats:
            parts = (parent.name.partition("_")[2],)
        elif has_splits and len(parts) > 1 and parts[0].lower() in SPLITS:
            parts = parts[1:]
        captions[parent] = _clean(" ".join(parts).replace("_", " "))
    named = set(captions.values()) - {""}
    kinds = {re.sub("|".join(reversed(SPLITS)), "", name.lower()).strip() for name in named}
    if not legacy and len(kinds) <= 1 and all(map(CONTAINER.fullmatch, named)):
        return dict.fromkeys(images, "")
    return captions


def _require_captions(missing: list[Path]) -> None:
    if missing:
        others = f" (nor have {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise ValueError(
            f"{missing[0]} has no caption{others}, though other images do: caption it as they "
            "are, or move it out of the folder"
        )
