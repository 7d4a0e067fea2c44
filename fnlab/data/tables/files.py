"""Recognising the files that hold tables, and opening them whatever their compression."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fnlab.data.folders import list_files

PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON = (".json", ".jsonl", ".ndjson")
CSV = (".csv", ".tsv")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files: unpack it, and give one of them")
        return archive.open(names[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_zip,
}


def format_suffix(path: Path) -> str:
    """The suffix in lower case, apart from compression: `.jsonl` for `rows.JSONL.gz`."""
    return Path(path.stem if path.suffix.lower() in OPENERS else path.name).suffix.lower()


def is_table(path: Path) -> bool:
    """Whether a file is named as a table. A `.txt` file is not, though it can be read as one."""
    is_excel_lock = path.name.startswith("~$")
    return format_suffix(path) in (*CSV, *JSON, *PARQUET, *EXCEL) and not is_excel_lock


def natural_key(path: Path) -> list[list[int | str]]:
    """A key for sorting that puts `part-2` before `part-10`."""
    pieces = (re.split(r"(\d+)", part) for part in path.parts)
    return [[int(piece) if piece.isdecimal() else piece for piece in part] for part in pieces]


def table_files(path: Path) -> list[Path]:
    """The file itself, or the tables at any depth in a folder, in natural order."""
    return sorted((x for x in list_files(path) if x == path or is_table(x)), key=natural_key)


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, and decompress it if its suffix is `.gz`, `.bz2`, `.xz`, `.zst` or `.zip`."""
    opener = OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    """Open a file as `open_bytes` does, as UTF-8, or as UTF-16 if its byte-order mark says so."""
    with open_bytes(path) as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(open_bytes(path), "utf-16" if is_utf16 else "utf-8-sig", errors)


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Turn any failure to read a file into a `ValueError` that begins with its path."""
    try:
        yield
    except UnicodeDecodeError:
        with open_text(path, errors="replace") as file:
            line = next((i for i, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    except DAMAGE as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    except ValueError as error:
        raise ValueError(
            f"{path}{',' if str(error).startswith('line ') else ':'} {error}"
        ) from None
