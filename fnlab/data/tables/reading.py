"""Reading a table of any format: whole, in batches, or row by row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from fnlab.data.tables.cells import Header, read_cells
from fnlab.data.tables.files import (
    JSON,
    PARQUET,
    format_suffix,
    naming_errors,
    open_bytes,
    table_files,
)
from fnlab.data.tables.objects import read_objects

JSON_BATCH_ROWS = 4096
PARQUET_BATCH_BYTES = 1 << 24


def read_batches(
    path: Path, columns: Sequence[str] | None = None, *, header: Header = True, strip: bool = True
) -> Iterator[pd.DataFrame]:
    """Read a table a few megabytes at a time. A workbook or a `.json` document is loaded whole.

    The cells of a delimited file or a workbook are text, without spaces at their ends and `""`
    where empty, so `007` and `NA` stay as they are. Empty rows are left out. JSON and Parquet keep
    their types, with lists and dicts for nested values. A JSON row that is not an object has the
    one column `value`.

    Args:
        path: A file, or a folder of shards. A file of an unknown suffix is read as delimited text.
        columns: The columns to keep, as far as the table has them. By default all are kept.
        header: For delimited files and workbooks. If true, the first row below any title names the
            columns. A function is given each row's cells, and picks the header by returning true.
            If false, every row is data, and the columns are named `"0"`, `"1"` and so on.
        strip: If false, the cells of delimited files and workbooks keep the spaces at their ends.

    Yields:
        Frames that are not empty, indexed by line in the file, or else by row, counting from 1.
        `attrs["separator"]` is that of a delimited file.

    Raises:
        ValueError: If a file cannot be read. The message names it, and the line if there is one.
    """
    for file in table_files(path):
        with naming_errors(file):
            for frame in _frames(file, columns, header, strip):
                require_distinct(frame.columns)
                yield frame if columns is None else frame.filter(items=list(columns))


def read_table(
    path: Path, columns: Sequence[str] | None = None, *, header: Header = True
) -> pd.DataFrame:
    """Join what `read_batches` yields. A table with no rows gives an empty frame."""
    frames = list(read_batches(path, columns, header=header))
    table = pd.concat(frames) if frames else pd.DataFrame()
    return table.fillna("") if "separator" in table.attrs else table


def read_rows(
    path: Path, columns: Sequence[str] | None = None, *, header: Header = True, strip: bool = True
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rows of `read_batches` one by one, each as its line and a dict of Python values.

    A null is None. A JSON row has just the keys that it was written with, and needs no pandas.
    """
    for file in table_files(path):
        if format_suffix(file) in JSON:
            with naming_errors(file):
                for line, row in read_objects(file):
                    yield line, row if columns is None else {k: row[k] for k in columns if k in row}
            continue
        for frame in read_batches(file, columns, header=header, strip=strip):
            names = list(frame.columns)
            cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
            for line, values in zip(frame.index.tolist(), cells, strict=True):
                yield line, dict(zip(names, values, strict=True))


def require_distinct(names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}")


def _frames(
    path: Path, columns: Sequence[str] | None, header: Header, strip: bool
) -> Iterator[pd.DataFrame]:
    if format_suffix(path) in PARQUET:
        yield from _parquet_frames(path, columns)
    elif format_suffix(path) in JSON:
        for batch in batched(read_objects(path), JSON_BATCH_ROWS, strict=False):
            lines, rows = zip(*batch, strict=True)
            yield pd.DataFrame(list(rows), pd.Index(lines), dtype=object)
    else:
        yield from read_cells(path, header, strip)


def _parquet_frames(path: Path, columns: Sequence[str] | None) -> Iterator[pd.DataFrame]:
    # This registers the types that pandas adds to Arrow, such as periods.
    pd.io.parquet.get_engine("pyarrow")  # type: ignore[attr-defined]
    with open_bytes(path) as source, pq.ParquetFile(source) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = max(1, sum(group.total_byte_size for group in groups))
        count, line = max(1, PARQUET_BATCH_BYTES * file.metadata.num_rows // size), 1
        for batch in file.iter_batches(count, columns=columns):
            frame = batch.to_pandas()
            for field in batch.schema:
                if pa.types.is_nested(field.type):  # pandas would hold its lists as arrays.
                    frame[field.name] = pd.Series(
                        batch[field.name].to_pylist(), frame.index, object
                    )
            is_data = any(frame.index.names) or frame.index.dtype.kind not in "iu"
            frame = frame.reset_index(drop=not is_data)
            yield frame.set_axis(frame.index + line)
            line += len(frame)
