"""Reading data for the first time and from the cache, with its files in the page cache."""

import io
import itertools
import json
import shutil
import tarfile
import time
import timeit
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from bench.memory import result_and_peak
from fnlab.data import load_images, load_text, sudoku
from fnlab.data.sudoku.generator import generate
from fnlab.data.sudoku.symmetries import transform
from fnlab.perf.timing import seconds_per_call

LARGE_BYTES, BPE_BYTES = 2 * 10**9, 25 * 10**6


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path / "cache"))
    yield
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes from each of its last runs.


def load_twice(load, *args):
    """The seconds of the first load, and of the next one."""
    return [timeit.timeit(partial(load, *args), number=1) for _ in range(2)]


def report_loads(report, seconds):
    report("first load, s", seconds[0])
    report("later loads, s", seconds[1])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bytes", "bin", "bpe"])
def test_loading_text(kind, once, report, real_data, tmp_path):
    """The text repeats `tinyshakespeare.txt`. Varied text takes a BPE more memory."""
    piece, path = real_data("tinyshakespeare.txt").read_bytes(), tmp_path / "text.txt"
    size, load = LARGE_BYTES, load_text
    if kind == "bin":
        piece, path = np.frombuffer(piece, np.uint8).astype("<u2").tobytes(), tmp_path / "ids.bin"
        load = partial(load_text, vocab_size=256, token_dtype="uint16")
    if kind == "bpe":
        pytest.importorskip("tokenizers")
        size, load = BPE_BYTES, partial(load_text, tokenizer="bpe")
    with path.open("wb") as file:
        file.writelines(itertools.repeat(piece, size // len(piece)))
    seconds, peak = once(result_and_peak, load_twice, load, path)
    report("file, MB", path.stat().st_size // 10**6)
    report_loads(report, seconds)
    report("peak, MiB", peak)


@pytest.mark.long
def test_loading_images(once, report, real_data):
    report_loads(report, once(load_twice, load_images, real_data("fashion") / "train"))


def write_text(path, count):
    words = np.random.default_rng(0).choice(["river", "stone", "a", "lamp"], (1000, 80))
    rows = pd.DataFrame({"text": [" ".join(row) for row in words] * (count // 1000)})
    if path.suffix == ".parquet":
        rows.to_parquet(path, row_group_size=1000)
    elif path.suffix == ".csv":
        rows.to_csv(path)
    else:
        rows.to_json(path, orient="records", lines=True)


def write_images(path, count):
    """A Parquet file, a tar, or a folder whose captions are in the file that `path` names."""
    rows = pd.DataFrame({"file_name": [f"{i}.png" for i in range(count)], "text": "a red fox"})
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    if path.suffix == ".parquet":
        images = [{"bytes": png.getvalue() + name.encode()} for name in rows.pop("file_name")]
        return rows.assign(image=images).to_parquet(path, row_group_size=100)
    for name in rows["file_name"]:
        (path.parent / name).write_bytes(png.getvalue())
    if path.suffix == ".jsonl":
        return path.write_text("\n".join(map(json.dumps, rows.to_dict("records"))))
    if path.suffix != ".tar":
        return rows.to_csv(path, index=False)
    with tarfile.open(path, "w") as archive:
        for name in rows["file_name"]:
            archive.add(path.parent / name, name)
            (path.parent / name).unlink()


def write_puzzles(path, count):
    grids = np.resize(generate(10, 40, 40, seed=0).grids, (count, 81))
    lines = sudoku.to_lines(*transform(np.random.default_rng(0), grids)).split()
    width = 9 if path.stem == "nine_lines" else 81
    path.write_text("\n".join(x[i : i + width] for x in lines for i in range(0, 81, width)))


def load_image_folder(path):
    return load_images(path.parent, num_workers=0)


def seconds_of(load, path):
    start = time.process_time()
    load(path)
    return time.process_time() - start


FORMATS = {
    **dict.fromkeys(["rows.jsonl", "rows.csv", "rows.parquet"], (write_text, load_text, 20_000)),
    **dict.fromkeys(
        ["metadata.jsonl", "metadata.csv", "images.parquet", "images.tar"],
        (write_images, load_image_folder, 500),
    ),
    **dict.fromkeys(
        ["one_line.txt", "nine_lines.txt"], (write_puzzles, sudoku.read_puzzles, 10_000)
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_reading_ten_times_the_data(name, once, report, tmp_path):
    write, load, count = FORMATS[name]

    def measure(rows):
        (folder := tmp_path / str(rows)).mkdir()
        write(folder / name, rows)
        seconds, peak = result_and_peak(seconds_of, load, folder / name)
        report(f"{rows:,} rows, CPU s", seconds)
        report(f"{rows:,} rows, peak MiB", peak)
        return seconds

    usual, large = once(lambda: [measure(count), measure(10 * count)])
    report("time for ten times the rows", large / usual, "<= 12")


def test_loading_puzzles(once, report, real_data):
    path, cpu = real_data("sudoku_hard.txt"), torch.device("cpu")
    report("read_puzzles, s", seconds_per_call(partial(sudoku.read_puzzles, path), cpu, 3))
    report_loads(report, once(load_twice, sudoku.load_puzzles, path))
    report("first load of the built-in puzzles, s", load_twice(sudoku.load_puzzles)[0])
    draw = sudoku.puzzle_batches(
        sudoku.load_puzzles(path), batch_size=64, seed=0, most_clues=45, given_share=0.3
    )
    batches = map(draw, itertools.count())
    report("a batch of 64, ms", 1e3 * seconds_per_call(partial(next, batches), cpu, 2000))
