"""Text files and tables, read as a stream of documents in bounded pieces."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fnlab.data.tables import format_suffix, is_table, open_text, read_rows
from fnlab.data.tables.files import CSV, naming_errors
from fnlab.data.tables.objects import read_objects

PIECE = 1 << 15  # The number of characters that are read at once.
LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)

type Document = Iterable[str]  # Its text, in consecutive pieces.
type Pieces = Callable[[], Iterator[str | None]]  # Reads a corpus, with None between documents.


def builtin_documents() -> list[str]:
    """The topics of `help()`. Many quote each other, so a paragraph is kept only once."""
    from pydoc_data.topics import topics

    first_topic: dict[str, str] = {}
    documents = []
    for name in sorted(topics):
        paragraphs = topics[name].split("\n\n")
        documents.append(
            "\n\n".join(p for p in paragraphs if first_topic.setdefault(p, name) == name)
        )
    return documents


def read_pieces(files: list[Path], tables: set[Path], field: str | None) -> Iterator[str | None]:
    """The text of some files, of which `tables` have a document a row. None lies between two.

    With no files, it is the built-in text.
    """

    def documents() -> Iterator[Document]:
        for file in files:
            yield from map(_slices, table_texts(file, field)) if file in tables else [_blocks(file)]

    return _join(documents() if files else map(_slices, builtin_documents()))


def table_texts(path: Path, field: str | None) -> Iterator[str]:
    """The texts in a table's rows, apart from blank ones. Any other file is read as JSON Lines."""
    field = field or "text"
    for line, row in _rows(path, field):
        try:
            text = row[field] if type(row.get(field)) is str else _text_of(row, field)
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{path}, line {line}: it has half of a surrogate pair") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        if text.strip():
            yield text.replace("\r\n", "\n").replace("\r", "\n")


def _rows(path: Path, field: str) -> Iterator[tuple[int, dict[str, Any]]]:
    def is_header(cells: Iterable[Any]) -> bool:
        return [str(cell).casefold() for cell in cells if cell] == [field.casefold()]

    if not is_table(path):
        with naming_errors(path):
            yield from read_objects(path)
        return
    # Above a single column, only the field's name tells the header from a title.
    top = islice(read_rows(path, header=False), 10) if format_suffix(path) in CSV else ()
    is_titled = any(is_header(row.values()) for _, row in top)
    yield from read_rows(path, header=is_header if is_titled else True)


def _text_of(row: dict[str, Any], field: str) -> str:
    """The text under `field` in any letter case, or that of a row that is a bare string."""
    alike = (key for key in row if key.strip().casefold() == field.casefold())
    key = next(alike, "value" if list(row) == ["value"] else None)
    if key and isinstance(row[key], str | None):
        return row[key] or ""
    cause = (
        f"{key!r} should be a string, not {str(row[key])[:40]}" if key else f"no field {field!r}"
    )
    if row.keys() & {"messages", "conversations"}:
        raise ValueError("these rows are chats, not plain text: give the file to fnlab agent")
    if keys := ", ".join(repr(key) for key, cell in row.items() if isinstance(cell, str))[:100]:
        raise ValueError(f"{cause}; set text_field to one of its fields ({keys})")
    raise ValueError(f"{cause}, and no other field holds text")


def _slices(text: str) -> Document:
    """Cut a text that is in memory into pieces."""
    return [text[start : start + PIECE] for start in range(0, len(text), PIECE)]


def _join(documents: Iterable[Document]) -> Iterator[str | None]:
    """Pieces of text, with None between documents. Empty documents are left out."""
    started = False
    for document in documents:
        for index, piece in enumerate(_cut_at_words(document)):
            if started and not index:
                yield None
            started = True
            yield piece


def _cut_at_words(document: Document) -> Iterator[str]:
    """Move each cut back to the end of a word, where a subword tokenizer would cut anyway."""
    text = ""
    for block in document:
        if text:
            cut = found.end() if (found := LAST_WORD_END.match(text)) else len(text)
            yield text[:cut]
            block = text[cut:] + block
        text = block
    if text:
        yield text


def _blocks(path: Path) -> Document:
    with naming_errors(path), open_text(path) as file:
        for block in iter(partial(file.read, PIECE), ""):
            if "\0" in block:
                raise ValueError("it has a NUL, so it is neither UTF-8 text nor named as a table")
            yield block
