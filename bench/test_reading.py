"""The CPU time and memory of a first read of each format, at a usual size and at ten times that."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fnlab.data.sudoku import load_puzzles, to_lines

WORKER = Path(__file__).with_name("reading_worker.py")
ROWS = 17_420  # As in ETTh1, which also has seven columns.


def wide(scale):
    values = np.random.default_rng(0).normal(20, 5, (ROWS * scale, 7)).round(3)
    times = pd.date_range("2000", periods=len(values), freq="h", name="date")
    return pd.DataFrame(values, times, list("abcdefg")).reset_index()


def long(scale):
    return wide(scale).melt("date", var_name="store", value_name="sales")[: 3 * ROWS * scale]


def across(scale):
    values = np.random.default_rng(0).poisson(3, (100 * scale, 1000))
    return pd.DataFrame(values).add_prefix("d_").rename("item {}".format).rename_axis("id")


def documents(scale):
    return pd.DataFrame({"text": [f"This is document {i}. " * 20 for i in range(2000 * scale)]})


def puzzles(scale):
    return pd.DataFrame(
        {"puzzle": np.resize(to_lines(load_puzzles().grids).split(), 20_000 * scale)}
    )


def write_workbook(table, path):
    """An OpenDocument spreadsheet, which is the simplest kind of workbook to write."""
    cells = '<table:table-cell office:value-type="string" office:string-value="{}"/>'.format
    rows = [list(table), *table.astype(str).to_numpy()]
    body = "".join(f"<table:table-row>{''.join(map(cells, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<table:table table:name="data">{body}</table:table>')


def write_csv(table, path):
    table.to_csv(
        path, index=table.index.name is not None, sep="\t" if path.suffix == ".tsv" else ","
    )


def write_json(table, path):
    table.to_json(path, orient="records", lines=path.suffix == ".jsonl", date_format="iso")


# Each file's kind of data, its table and its writer.
FORMATS = {
    "wide.csv": ("series", wide, write_csv),
    "long.tsv": ("series", long, write_csv),
    "wide.parquet": ("series", wide, pd.DataFrame.to_parquet),
    "text.jsonl": ("text", documents, write_json),
    "puzzles.csv": ("puzzles", puzzles, write_csv),
    "wide.csv.gz": ("series", wide, write_csv),
    "wide.json": ("series", wide, write_json),
    "wide.jsonl": ("series", wide, write_json),
    "wide.ods": ("series", wide, write_workbook),
    "across.csv": ("series", across, write_csv),
    "text.parquet": ("text", documents, pd.DataFrame.to_parquet),
}
READ_BY_0_1_0 = list(FORMATS)[:5]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The path of each format at each scale."""
    paths = {}
    for scale in (1, 10):
        folder = tmp_path_factory.mktemp("reading")
        for name, (_, make, write) in FORMATS.items():
            write(make(scale), paths.setdefault((name, scale), folder / name))
    return paths


def measure(files, keys, other_python=None):
    """The seconds and the megabytes of each read. With -I, a Python imports its own fnlab."""
    python = [other_python.absolute(), "-I"] if other_python else [sys.executable]
    words = [word for key in keys for word in (FORMATS[key[0]][0], files[key])]
    printed = subprocess.check_output([*python, WORKER, *words])
    return dict(zip(keys, json.loads(printed.splitlines()[-1]), strict=True))


def test_growth(files, once, report):
    found = once(measure, files, list(files))
    for name in FORMATS:
        (seconds, memory), (more_seconds, more_memory) = found[name, 1], found[name, 10]
        report(f"{name}: s and MB", f"{seconds:.2f}, {memory:.0f}")
        report(f"{name}: time at ten times the size", more_seconds / seconds, "<= 11")
        report(f"{name}: memory at ten times the size", more_memory / max(memory, 1), "<= 11")


@pytest.mark.other_python
def test_against_another_checkout(files, once, report, request):
    keys = [(name, scale) for name in READ_BY_0_1_0 for scale in (1, 10)]
    pythons = [None, request.config.getoption("--other-python")] * 2
    rounds = once(lambda: [measure(files, keys, python) for python in pythons])
    for key in keys:
        ours, theirs = (min(found[key][0] for found in rounds[side::2]) for side in (0, 1))
        report(f"{key[0]} at {key[1]}x: time over the other's", ours / theirs, "<= 1.05")
