"""Every format gives the same rows, and what cannot be read is refused by name."""

import subprocess
import sys
import zipfile
from xml.sax.saxutils import escape

import pandas as pd
import pytest

from fnlab.data.tables import cells, is_table, read_batches, read_rows, read_table, reading

FRAME = pd.DataFrame({"id": ["007", "NA", "1e3"], "text": ['a "b"; c', "d,\ne", "é|"]})
ROWS = FRAME.to_dict("records")


def write_workbook(path, sheets):
    """Write an OpenDocument spreadsheet from lists of rows."""

    def cell(value):
        kind = "string" if isinstance(value, str) else "float"
        text = escape(str(value), {'"': "&quot;", "\n": "&#10;"})
        attribute = "string-value" if kind == "string" else "value"
        return f'<table:table-cell office:value-type="{kind}" office:{attribute}="{text}"/>'

    tables = "".join(
        f'<table:table table:name="sheet {i}">'
        + "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
        + "</table:table>"
        for i, rows in enumerate(sheets)
    )
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f"<office:spreadsheet>{tables}</office:spreadsheet>")


WRITERS = {
    **{
        f"t.csv{end}": lambda path: FRAME.to_csv(path, index=False)
        for end in ("", ".gz", ".bz2", ".xz", ".zip")
    },
    "t.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "bom.csv": lambda path: FRAME.to_csv(path, index=False, sep=";", encoding="utf-8-sig"),
    "title.txt": lambda path: path.write_text("My rows\n\n" + FRAME.to_csv(index=False) + ",\n"),
    "t.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda path: FRAME.to_json(path, orient=path.stem, indent=1)
        for orient in ("records", "split", "table", "columns")
    },
    "t.parquet": FRAME.to_parquet,
    "t.ods": lambda path: write_workbook(path, [[["Notes"]], [list(FRAME), *FRAME.to_numpy()]]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_keeps_the_cells_as_written(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert is_table(path) != name.endswith(".txt")
    assert read_table(path, ["id", "text"]).to_dict("records") == ROWS
    assert [row for _, row in read_rows(path, ["id", "text", "absent"])] == ROWS


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_nested_values_are_lists_and_dicts(tmp_path, suffix):
    rows = [{"chat": [{"role": "user", "ids": [1, 2]}], "note": None}, {"chat": [], "note": "a"}]
    frame, path = pd.DataFrame(rows), tmp_path / f"t{suffix}"
    frame.to_parquet(path) if suffix == ".parquet" else frame.to_json(
        path, orient="records", lines=True
    )
    assert list(read_rows(path)) == list(enumerate(rows, 1))


def test_shards_are_streamed_in_natural_order(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "BATCH_CHARACTERS", 1)
    monkeypatch.setattr(reading, "PARQUET_BATCH_BYTES", 1000)
    frame = pd.DataFrame({"n": map(str, range(1000))})
    frame[:500].to_csv(tmp_path / "part-2.csv", index=False)
    frame[500:].to_parquet(tmp_path / "part-10.parquet")
    (tmp_path / "README.md").write_text("Numbers.")
    batches = list(read_batches(tmp_path))
    assert max(map(len, batches)) < 300
    assert pd.concat(batches)["n"].tolist() == frame["n"].tolist()


def test_rows_are_numbered_by_line_with_or_without_a_header(tmp_path):
    (path := tmp_path / "t.csv").write_text('made,today\n\nid,text\n1,"a\nb"\n2,"c" \n3\n')
    table = read_table(path, header=lambda names: "id" in names)
    assert table["text"].to_dict() == {4: "a\nb", 6: "c", 7: ""}
    assert read_table(path, header=False)["0"].tolist() == ["made", "id", "1", "2", "3"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"a,b\n1,2\n3,4,5\n", "line 3 has more cells"),
        ("t.csv", b'a,b\n1,"x\n2,"y"\n', "line 2: a quote is not closed"),
        ("t.csv", b"a,a\n1,2\n", "two columns are named 'a'"),
        ("t.csv", b"a,b\n1,\xe9\n", "line 2: not UTF-8"),
        ("t.jsonl", b'{"a": 1}\n\n{"a"\n', "line 3: not JSON"),
        ("t.csv.gz", b"a,b\n", "Not a gzipped file"),
        ("t.csv", b"PAR1\0\xe9", "suffix, such as .parquet"),
        ("t.parquet", b"a,b\n1,2\n", "Parquet"),
        ("t.xlsx", b"a,b\n", "not a workbook"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_table(tmp_path / name)


def test_pandas_is_imported_only_to_read():
    code = "import sys, fnlab.data.tables; assert not {'pandas', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
