"""Captions in a table or a JSON document that names the images."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from fnlab.data.shards import split_of
from fnlab.data.tables import format_suffix, open_text, read_rows
from fnlab.data.tables.files import JSON, PARQUET, naming_errors

# In order of preference, spelled without case, spaces or punctuation.
FILE_COLUMNS = ("filename", "imagefilename", "filepath", "imagepath", "file", "path", "image")
TEXT_COLUMNS = (
    "text", "caption", "captions", "prompt", "description", "comment", "sentences", "label", "class"
)  # fmt: skip
OTHER_COLUMNS = re.compile(
    r"id|.*[\W_]id|key|split|set|source|licen[cs]e|md5|sha\d*|.*(url|path)|status|error.*|exif"
)
LABELS = re.compile(r"label|class|cls|target|categor|caption|metadata", re.IGNORECASE)
NOT_WORDS = re.compile(r"[\W\d]*|\w+://.*|\S+\.[a-z]{3,4}(#\d+)?|True|False|None", re.IGNORECASE)
SAMPLED_ROWS = 200

type Row = dict[str, Any]


class ImageNames:
    """Finds an image by what a table calls it: its path, the end of that, or its bare stem."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._exact = {str(path): path for path in paths}

    def find(self, folder: Path, name: object) -> Path | None:
        # Flickr8k numbers an image's captions, as in `a.jpg#0`.
        name = re.sub(r"#\d+$", "", str(name).strip().replace("\\", "/"))
        joined = os.path.join(folder, name)  # noqa: PTH118  (A `Path` for each row is slow.)
        if found := self._exact.get(joined) or self._loose.get(path_key(Path(joined).absolute())):
            return found
        return self._loose.get("/".join(path_key(name).split("/")[-2:]))

    @cached_property
    def _loose(self) -> dict[str, Path | None]:
        """The images by their shorter names. A name that several share finds none."""
        found: dict[str, Path | None] = {}
        for path in self._exact.values():
            whole = path_key(path.absolute())
            parent, name = whole.split("/")[-2:]
            stem = name.rpartition(".")[0]
            for key in (whole, f"{parent}/{name}", f"{parent}/{stem}", name, stem):
                found[key] = None if key in found else path
        return found


def path_key(path: Path | str) -> str:
    """A path as Windows and macOS compare it, since tables written there rely on that."""
    return unicodedata.normalize("NFC", os.path.normpath(path)).casefold().replace("\\", "/")


def read_captions(
    table: Path, images: ImageNames, *, guess: bool
) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's line, the name of its image, and its captions. Other tables give nothing.

    With `guess`, numbers and a column of any name may be captions too.
    """

    def names_image(cell: object) -> bool:
        is_name = isinstance(cell, str | int) and images.find(table.parent, cell)
        return bool(is_name or re.search(r"\.(jpe?g|png|webp)(#\d+)?$", str(cell), re.IGNORECASE))

    @cache
    def columns(*names: str) -> tuple[str, list[str]]:  # The rows of JSON may differ in their keys.
        sample = [other for _, other in top if tuple(other) == names] or [row]
        # A column of row numbers may match the images' stems, so whole names count for more.
        cells = {name: {str(x[name]) for x in sample if names_image(x[name])} for name in names}
        counts = {name: sum(1 + ("." in cell) for cell in cells[name]) for name in names}
        file = _named(names, FILE_COLUMNS) or max(names, key=counts.__getitem__, default="")
        if not (counts.get(file) or _named(names, FILE_COLUMNS)):
            return file, []
        others = [{name: x[name] for name in names if name != file} for x in sample]
        if guess:
            return file, caption_columns(table, others)
        named = _named(names, TEXT_COLUMNS)
        return file, [named] if named and _has_words(others, named) else []

    rows = _rows(table, names_image)
    top = list(islice(rows, SAMPLED_ROWS))
    for line, row in chain(top, rows):
        file, texts = columns(*row)
        if len(texts) > 1:
            yield line, str(row[file]), caption_texts(" ".join(row[name] for name in texts))
        elif texts:
            yield line, str(row[file]), caption_texts(row[texts[0]])


def caption_columns(table: Path, rows: list[Row], labels: Sequence[str] = ()) -> list[str]:
    """The column of captions, if there is one. With no header, a caption may span several."""
    names = [name for name in rows[0] if not OTHER_COLUMNS.fullmatch(name.lower())]
    worded = [name for name in names if _has_words(rows, name)]
    if named := _named(names, TEXT_COLUMNS) or next(iter(labels), None):
        return [named]
    if len(worded) > 1 and not all(map(str.isdigit, names)):
        raise ValueError(
            f"{table}: the captions could be any of {', '.join(worded)}; name that column 'text'"
        )
    # Numbers may be anything, such as a partition, unless a name says that they are labels.
    is_label = len(names) == 1 and (LABELS.search(table.name + names[0]) or split_of(table.name))
    return worded or (names if is_label else [])


def caption_texts(cell: object) -> list[str]:
    """The captions in a cell, which may hold a list of them, or a number that labels a class."""
    if isinstance(cell, list):
        return [text for item in cell for text in caption_texts(item)]
    if isinstance(cell, dict):
        return caption_texts(cell.get(_named(cell, (*TEXT_COLUMNS, "raw"))))
    is_text = isinstance(cell, str | int | float) and cell == cell  # NaN is an empty cell.
    return [str(cell)] if is_text and str(cell).strip() else []


def read_json(path: Path) -> Any:
    with naming_errors(path), open_text(path) as file:
        return json.load(file)


def _named(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    spelled = {re.sub(r"[\W_]", "", name).lower(): name for name in names}
    return next((spelled[name] for name in wanted if name in spelled), None)


def _has_words(rows: list[Row], name: str) -> bool:
    return any(not NOT_WORDS.fullmatch(text) for row in rows for text in caption_texts(row[name]))


def _rows(table: Path, names_image: Callable[[object], bool]) -> Iterator[tuple[int, Row]]:
    if format_suffix(table) == ".json" and (rows := _document_rows(table, names_image)):
        return enumerate(rows, 1)
    if format_suffix(table) in (*JSON, *PARQUET):
        return read_rows(table)
    # The header is the widest row above the first image, if there is any such row.
    top = (list(row.values()) for _, row in islice(read_rows(table, header=False), SAMPLED_ROWS))
    above = [list(filter(None, x)) for x in takewhile(lambda x: not any(map(names_image, x)), top)]
    header = max(above, key=lambda x: (bool(_named(x, FILE_COLUMNS)), len(x)), default=None)
    return read_rows(table, header=bool(header) and (lambda x: list(filter(None, x)) == header))


def _document_rows(path: Path, names_image: Callable[[object], bool]) -> list[Row]:
    """The rows of COCO's layout, of a list of images, or of an object keyed by the images."""
    try:
        document = read_json(path)
    except ValueError, RecursionError:  # It is JSON Lines, or else the table reader says why not.
        return []
    match document:
        case {"images": [dict(), *_] as images, "annotations": [{"caption": _}, *_] as notes}:
            files = {image.get("id"): image.get("file_name") for image in images}
            return [{"file": files.get(x.get("image_id")), "text": x.get("caption")} for x in notes]
        case {"images": [dict(), *_] as images}:
            return images
        case dict() if any(map(names_image, islice(document, SAMPLED_ROWS))):
            return [{"file": name, "text": text} for name, text in document.items()]
    return []
