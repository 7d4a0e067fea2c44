"""The one reader of tables: CSV, TSV, Excel, JSON, JSON Lines and Parquet, compressed or not.

Importing this package does not import pandas or pyarrow. Reading a table does.
"""

from fnlab.data.tables.files import (
    format_suffix,
    is_table,
    natural_key,
    open_bytes,
    open_text,
    table_files,
)
from fnlab.data.tables.reading import read_batches, read_rows, read_table

__all__ = [
    "format_suffix",
    "is_table",
    "natural_key",
    "open_bytes",
    "open_text",
    "read_batches",
    "read_rows",
    "read_table",
    "table_files",
]
