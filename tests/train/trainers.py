"""Each trainer at a tiny size, on data of its own in the working folder."""

from pathlib import Path

import numpy as np
from PIL import Image

from fnlab.data import sudoku
from fnlab.data.series import demand

DATA = Path("mes données")
TEXT = "--width 16 --layers 1 --batch_size 4"
OPTIONS = {
    "iris": "iris --width 8 --heads 1 --num_iterations 1 --batch_size 4 --num_workers 0",
    "agent": f"agent {TEXT} --heads 2 --context 16 --engram",
    "ternary": f"ternary {TEXT} --ctx 16 --parts all",
    "nova": f"nova {TEXT} --context 16 --halting q",
    "sudoku": "nova --task sudoku --width 4 --batch_size 2 --max_segments 4 --eval_segments 2",
    "forecast": "forecast --width 12 --layers 1 --batch_size 4 --context 48 --horizon 4",
}


def write_data(system, variant=0):
    path, rng = DATA / f"{system} {variant}.csv", np.random.default_rng(variant)
    DATA.mkdir(exist_ok=True)
    if system == "iris":
        for i in range(20):
            ((path := path.with_suffix("")) / "red $ball$").mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(path / "red $ball$" / f"{i}.png")
    elif system == "sudoku":
        path.write_text(sudoku.to_lines(sudoku.load_puzzles().grids[variant : variant + 20]))
    elif system == "forecast":
        (demand(300).iloc[:, :1].bfill() + variant).to_csv(path)
    else:
        (path := path.with_suffix(".txt")).write_text("the quick brown fox. " * (100 + variant))
    return str(path)


def arguments(system, variant=0):
    return [*OPTIONS[system].split(), "--data", write_data(system, variant)]
