"""Data in memory means what it would in a file, whatever its container."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset

from fnlab.data import series, sudoku
from fnlab.train.forecasting.in_memory import write_table
from fnlab.train.in_memory import as_path
from fnlab.train.iris.in_memory import write_images
from fnlab.train.nova.in_memory import write_puzzles
from fnlab.train.text.in_memory import write_text

VALUES = np.arange(60.0).reshape(30, 2) ** 0.5
WIDE = pd.DataFrame(VALUES, pd.date_range("2024-01-01", periods=30), ["a", "b"])
LONG = WIDE.reset_index(names="date").melt("date", var_name="store", value_name="sales")
UNDATED = WIDE.reset_index(drop=True)
FRAMES = {
    "stacked": (WIDE.stack(), "2024-01-01"),
    "unnamed levels": (pd.concat(dict(WIDE.items())), "2024-01-01"),
    "unnamed levels of steps": (pd.concat(dict(UNDATED.items())), "0"),
    "weeks": (WIDE.set_axis(pd.period_range("2024-01-01", periods=30, freq="W")), "2024-01-01"),
    "dates as text": (WIDE.set_axis(WIDE.index.astype(str)), "2024-01-01"),
    "arrow dtypes": (LONG.convert_dtypes(dtype_backend="pyarrow"), "2024-01-01"),
    "arrow table": (pa.table(LONG), "2024-01-01"),
    "categories": (LONG.astype({"store": "category"}), "2024-01-01"),
    "sparse": (WIDE.astype(pd.SparseDtype(float)), "2024-01-01"),
    "index and column": (LONG.set_index("date", drop=False), "2024-01-01"),
    "shuffled rows": (LONG.sample(frac=1, random_state=0), "2024-01-01"),
    "a series a row": (WIDE.T, "2024-01-01"),
    "no times": (UNDATED, "0"),
    "dict": ({"a": VALUES[:, 0], "b": VALUES[:, 1]}, "0"),
    "years": (WIDE.set_axis(range(1990, 2020)), "1990"),
}


def panel_of(data):
    with as_path(data, write_table) as path:
        return series.load_series(path, series.Layout())


@pytest.mark.parametrize("form", FRAMES)
def test_a_table_in_any_form_gives_the_same_series(form):
    data, start = FRAMES[form]
    panel = panel_of(data)
    assert sorted(panel.names) == ["a", "b"] and not panel.ignored
    assert str(panel.times([0])[0]).startswith(start)
    for i, name in enumerate(panel.names):
        np.testing.assert_allclose(panel.values[panel.rows(i), 0], WIDE[name], rtol=1e-6)


def test_numbered_columns_keep_their_numbers_and_rows_are_never_a_series():
    assert panel_of(WIDE.set_axis(range(1, 3), axis=1)).names == ("1", "2")
    assert panel_of(list(WIDE["a"].items())).names == ("series 2",)
    assert panel_of(torch.tensor(VALUES).bfloat16()).names == ("series 1", "series 2")


def test_columns_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="give series as"):
        panel_of({"a": [1], "b": [1, 2]})


@pytest.mark.parametrize("kind", [str, Path])
def test_a_list_of_files_is_not_taken_for_documents(kind):
    with pytest.raises(ValueError, match="list of files"), as_path([kind(__file__)], write_text):
        pass


@pytest.mark.parametrize("item", ["", "puzzle", "# " + "0" * 81])
def test_no_puzzle_is_skipped_so_that_answers_keep_their_places(tmp_path, item):
    puzzle = sudoku.to_lines(sudoku.load_puzzles().grids[:1])
    with pytest.raises(ValueError, match="item 0 is"):
        write_puzzles([item, puzzle], tmp_path)


def test_a_subset_of_image_files_has_the_names_of_its_datasets_classes(tmp_path):
    class Dataset(list):
        classes = ("cat", "dog")

    Image.new("RGB", (4, 4), "red").save(file := tmp_path / "red.png")
    folder = write_images(Subset(Dataset([(file, 0), (str(file), 1)]), [1]), tmp_path)
    assert '"text": "dog"' in (folder / "metadata.jsonl").read_text()
    assert Image.open(folder / "00000000.png").getpixel((0, 0)) == (255, 0, 0)
