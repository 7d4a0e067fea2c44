"""The readers of untrusted bytes, under a cap on memory."""

import random
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

SCRAPS = [b"\xff" * 8, b"\xdd\xff\xff\xff\xff", b"\x91" * 5000, b"0" * 10**5, b"\n", b",", b"\0"]


def mutated(good, rng):
    data = bytearray(good)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([rng.randbytes(1), b"", *SCRAPS])
    return bytes(data)


def fuzz(folder):
    import msgpack
    import torch

    import fnlab
    from fnlab.data import sudoku
    from tests.checkpoint.test_checkpoint import forge

    path, rng = folder / "file", random.Random(0)
    fnlab.save(path, {"w": torch.zeros(4), "more": [1, "a", {"x": 2.0}]})
    saved, grids = path.read_bytes(), sudoku.to_lines(sudoku.load_puzzles().grids[:3]).encode()
    cases = [
        (fnlab.load, path.write_bytes, saved),
        (fnlab.load, lambda header: forge(path, header), msgpack.unpackb(saved)["header"]),
        (sudoku.load_puzzles, path.write_bytes, grids),
    ]
    cap = psutil.Process().memory_info().vms + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for read, write, good in cases:
        refusals = 0
        for _ in range(500):
            write(mutated(good, rng))
            try:
                read(path)
            except ValueError:
                refusals += 1
        assert refusals > 250


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_damaged_checkpoints_and_puzzles_are_read_or_refused(tmp_path):
    command = [sys.executable, "-m", "tests.test_fuzz", tmp_path]
    subprocess.run(command, check=True, timeout=120, cwd=Path(__file__).parent.parent)


if __name__ == "__main__":
    fuzz(Path(sys.argv[1]))
