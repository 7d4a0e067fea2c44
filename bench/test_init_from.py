"""`--init_from` against training from scratch, on a small set that is related to the first.

The new run gets 40% of the steps that the run from scratch has, and must end at least as low.
"""

import pandas as pd
import pytest
from PIL import Image

import fnlab

SHARE = 0.4


def plays(real_data):
    text = real_data("tinyshakespeare.txt").read_text()
    return text[:1_000_000], text[-100_000:]


def garments(real_data):
    """Every other class of Fashion-MNIST, and then 100 images of each class that was left out."""
    classes = sorted(path for path in (real_data("fashion") / "train").iterdir() if path.is_dir())

    def pairs(folders, count):
        files = (file for folder in folders for file in sorted(folder.iterdir())[:count])
        return [(Image.open(file).copy(), file.parent.name) for file in files]

    return pairs(classes[::2], 1000), pairs(classes[1::2], 100)


def puzzles(real_data):
    """The lower-rated half of the file, and then its 500 highest-rated puzzles."""
    lines = real_data("sudoku_hard.txt").read_text().splitlines()
    lines.sort(key=lambda line: float(line.split()[-1]))
    return lines[: len(lines) // 2], lines[-500:]


def transformer_loads(real_data):
    frame = pd.read_csv(real_data("ETTh1.csv"))
    return frame[:12_000], frame[-2000:]


# The command, its two data sets, the steps of the first run and from scratch, and other options.
CASES = {
    "agent": ("agent", plays, 600, 200, {}),
    "nova": ("nova", plays, 600, 200, {}),
    "ternary": ("ternary", plays, 600, 200, {}),
    "iris": ("iris", garments, 600, 300, {}),
    "sudoku": ("nova", puzzles, 800, 400, {"task": "sudoku", "eval_segments": 16}),
    "forecast": ("forecast", transformer_loads, 500, 300, {"context": 168, "horizon": 24}),
}


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_init_from(case, once, report, real_data, tmp_path):
    name, data_sets, base_steps, steps, options = CASES[case]
    first, second = data_sets(real_data)

    def val_loss(folder, data, steps, **more):
        more |= {"output_dir": tmp_path / folder, "num_steps": steps}
        return fnlab.train_model(name, data, **options, **more).summary["best_val_loss"]

    val_loss("base", first, base_steps)
    scratch, fewer = val_loss("scratch", second, steps), round(SHARE * steps)
    started = once(lambda: val_loss("started", second, fewer, init_from=tmp_path / "base"))
    report(f"val_loss after {steps} steps from scratch", scratch)
    report(f"val_loss after {fewer} steps from the earlier run", started)
    report("the second minus the first", started - scratch, "<= 0")
