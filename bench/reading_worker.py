"""Reads files with whichever fnlab is installed, and prints the seconds and memory that each took.

The arguments are pairs of a kind of data and a path. Each is read in a new fork, with no cache.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time

from fnlab.data import load_text
from fnlab.data.series import load_series
from fnlab.data.sudoku import read_puzzles

READERS = {"series": load_series, "text": load_text, "puzzles": read_puzzles}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(kind, path):
    with tempfile.TemporaryDirectory() as os.environ["FNLAB_CACHE"]:
        memory, start = peak_megabytes(), time.process_time()
        READERS[kind](path)
        return time.process_time() - start, peak_megabytes() - memory


if __name__ == "__main__":
    tasks = zip(sys.argv[1::2], sys.argv[2::2], strict=True)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.starmap(measure, tasks, chunksize=1)))
