"""Ten times the data, and ten thousand steps."""

import time

import numpy as np
import psutil
import pytest
from PIL import Image

import fnlab
from bench.memory import peak_mib
from bench.test_compose import job
from fnlab.data import Encoders, load_captioned, load_text, sudoku


def text(path, scale):
    path.write_bytes(b"To be, or not to be.\n" * (500_000 * scale))


def puzzles(path, scale):
    path.write_text(sudoku.to_lines(sudoku.load_puzzles().grids) * 5 * scale)


def images(path, scale):
    (path / "a").mkdir(parents=True)
    for i in range(300 * scale):
        Image.fromarray(np.full((32, 32, 3), i % 251, np.uint8)).save(path / "a" / f"{i}.png")


def load_images(path):
    load_captioned(path, None, Encoders(), num_workers=0)


def load_anew(load, path):
    for file in (path, *path.glob("a/0.png")):
        file.touch()  # So that the cache does not answer.
    start = time.perf_counter()
    load(path)
    return time.perf_counter() - start


@pytest.mark.long
@pytest.mark.parametrize(
    ("write", "load"), [(text, load_text), (puzzles, sudoku.load_puzzles), (images, load_images)]
)
def test_ten_times_the_data(write, load, once, report, tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path / "cache"))
    paths = {scale: tmp_path / f"{scale}.txt" for scale in (1, 10)}
    for scale, path in paths.items():
        write(path, scale)
    _, usual, large = once(lambda: [load_anew(load, paths[scale]) for scale in (1, 1, 10)])
    report(f"time over the usual {usual:.2f} s", large / usual, "<= 11")
    for scale, path in paths.items():
        report(f"peak at {scale} times, MiB", peak_mib(load_anew, load, path))


def test_ten_thousand_steps(once, report, tmp_path):
    def resident(params, opt_state):
        return {"mib": psutil.Process().memory_info().rss / 2**20}

    options = {"num_steps": 11_000, "evaluate": resident, "output_dir": tmp_path}
    once(lambda: fnlab.fit(**vars(job("mlp")) | options))
    sizes = [row["mib"] for row in fnlab.Run(tmp_path).metrics() if "mib" in row]
    report("growth after the first thousand, MiB", sizes[-1] - sizes[1], "< 1")
