"""Text files, folders and JSON Lines, read as a stream of documents in bounded pieces."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from fnlab.data.text.token_arrays import ARRAY_SUFFIXES

PIECE = 1 << 15  # The number of characters that are read at once.
JSON_LINES = (".jsonl", ".ndjson")
# An exported model can begin with its tokenizer, which is a long text with no NUL.
BINARY_SUFFIXES = (*ARRAY_SUFFIXES, ".msgpack")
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


def open_text(source: Path | None, files: list[Path], key: str | None) -> tuple[Pieces, list[str]]:
    """A function that reads the text from its start, and the names of the files left out."""
    if source is None:
        return lambda: _join(map(_slices, builtin_documents())), []
    read = partial(_read_documents, field=key)
    if source.is_file():
        rows = key is not None or source.suffix.lower() in (*JSON_LINES, ".json")
        return lambda: _join(read(source, json_lines=rows)), []
    binary = set(filter(_is_binary, files))
    skipped = [file.relative_to(source).as_posix() for file in files if file in binary]
    if skipped and len(skipped) == len(files):
        raise ValueError(
            f"{source} has only {not_text(skipped)}. Give UTF-8 text, or one token array's path"
        )

    def documents() -> Iterator[Document]:
        for file in files:
            if file not in binary:
                yield from read(file, json_lines=file.suffix.lower() in JSON_LINES)

    return lambda: _join(documents()), skipped


def not_text(names: list[str]) -> str:
    """Name the first few skipped files, for a message."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"what is not UTF-8 text: {', '.join(names[:3])}{more}"


def _is_binary(path: Path) -> bool:
    """Whether a file is a token array or a model, or, by git's rule, has a NUL near its start."""
    with path.open("rb") as file:
        return path.suffix.lower() in BINARY_SUFFIXES or b"\0" in file.read(8000)


def _read_documents(path: Path, field: str | None, *, json_lines: bool) -> Iterator[Document]:
    """A file's documents. Read each one to its end before asking for the next."""
    if json_lines:
        return map(_slices, _rows(path, field or "text"))
    return iter([_blocks(path)])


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
    with _open(path) as file:
        line = 1
        for block in iter(partial(file.read, PIECE), ""):
            _require_utf8(block, path, line)
            line += block.count("\n")
            yield block


def _rows(path: Path, field: str) -> Iterator[str]:
    with _open(path) as file:
        for line, source in enumerate(file, 1):
            _require_utf8(source, path, line)
            # Files joined by `cat` keep their byte-order marks.
            if not (source := source.removeprefix("\ufeff").strip()):
                continue
            try:
                text = _text_of(json.loads(source), field)
                text.encode()
            except json.JSONDecodeError as error:
                cause = f"not JSON ({error.msg}); expected one whole object a line"
            except RecursionError:
                cause = "it is nested too deeply"
            except UnicodeEncodeError:
                cause = "the text has half of a surrogate pair"
            except ValueError as error:
                cause = str(error)
            else:
                if text.strip():
                    yield text.replace("\r\n", "\n").replace("\r", "\n")
                continue
            raise ValueError(f"{path}, line {line}: {cause}")


def _text_of(row: object, field: str) -> str:
    if isinstance(row, str):
        return row
    if not isinstance(row, dict):
        raise ValueError("expected one JSON object a line")
    if field not in row:
        alike = [key for key in row if key.strip().casefold() == field.casefold()]
        if len(alike) != 1:
            keys = ", ".join(map(repr, row))[:100] or "none"
            raise ValueError(f"no field {field!r}; set text_field to one of its fields ({keys})")
        field = alike[0]
    if not isinstance(row[field], str | None):
        raise ValueError(f"{field!r} should be a string, not {json.dumps(row[field])[:40]}")
    return row[field] or ""


def _open(path: Path) -> TextIO:
    # Bad bytes arrive as surrogates, so that `_require_utf8` can name their line.
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _require_utf8(text: str, path: Path, line: int) -> None:
    bad = text.find("\0")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line += text.count("\n", 0, bad)
        found = "a NUL" if text[bad] == "\0" else f"byte {ord(text[bad]) & 0xFF:#x}"
        raise ValueError(f"{path}, line {line}: not UTF-8 text (it has {found}); save it as UTF-8")
