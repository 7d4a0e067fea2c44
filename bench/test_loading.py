"""Reading data for the first time and from the cache, with its files in the page cache."""

import itertools
import shutil
import timeit
from functools import partial

import numpy as np
import pytest
import torch

from bench.memory import result_and_peak
from fnlab.data import load_images, load_text, sudoku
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
