"""Saving and loading 1 GB, against `torch.save` with a sync and `torch.load`."""

import os
import statistics
import timeit
from functools import partial

import torch

import fnlab
from bench.memory import peak_mib

MIB = 1024


def state():
    return {str(i): torch.full((2**22,), float(i)) for i in range(MIB // 16)}


def torch_save(path, tensors):
    with path.open("wb") as file:
        torch.save(tensors, file)
        file.flush()
        os.fsync(file.fileno())


def save_anew(path):
    fnlab.save(path, state())


def test_a_gigabyte_to_a_new_file(once, report, tmp_path):
    def timed(save):
        seconds = timeit.timeit(partial(save, tmp_path / "new", tensors), number=1)
        (tmp_path / "new").unlink()
        return seconds

    tensors = state()
    turns = once(lambda: [(timed(fnlab.save), timed(torch_save)) for _ in range(6)])[1:]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    report("save and torch.save, s", f"{ours:.2f} {theirs:.2f}")
    report("speed over torch.save", theirs / ours, ">= 1")


def test_a_gigabyte(race, report, tmp_path):
    tensors, ours, theirs = state(), tmp_path / "a.msgpack", tmp_path / "a.pt"
    times = race(
        {
            "save": partial(fnlab.save, ours, tensors),
            "torch.save": partial(torch_save, theirs, tensors),
            "load": partial(fnlab.load, ours),
            "torch.load": partial(torch.load, theirs),
        },
        seconds=0.01,
    )
    for verb, fn in (("save", save_anew), ("load", fnlab.load)):
        report(f"speed over torch.{verb}", times[f"torch.{verb}"] / times[verb], ">= 1")
        report(f"extra memory to {verb}", peak_mib(fn, ours) / MIB - 1, "< 0.1")
