"""Generated pairs for Nova's benchmarks. Each writer takes a path and a seed."""

import csv

import numpy as np


def write(path, pairs):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *pairs])
    return path


def sorting(path, seed, count=10_000):
    rows = np.random.default_rng(seed).integers(10, size=(count, 16)).astype(str)
    return write(path, [("".join(row), "".join(sorted(row))) for row in rows])


def addition(path, seed, count=10_000):
    rows = np.random.default_rng(seed).integers(10**11, 10**12, (count, 2)).tolist()
    return write(path, [(f"{a}+{b}", a + b) for a, b in rows])
