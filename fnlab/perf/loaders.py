"""How fast batches come, beside a `DataLoader`."""

import itertools
import sys
import warnings
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from fnlab.core import tree
from fnlab.perf.timing import seconds_a_call
from fnlab.train.sources import Data, Source

SECONDS = 0.5
CPU = torch.device("cpu")


def loader_rates(data: Data, workers: Sequence[int] = (0, 4, 8)) -> dict[str, float]:
    """Examples a second from `data`, and from a `DataLoader` with each number of workers.

    The `DataLoader` has the easier task: its examples are ready in memory.
    """
    source, steps = Source(data, 0, CPU), itertools.count()
    tensors = tree.split_tensors(source(next(steps)))[0]
    size = len(tensors[0])
    rates = {"loader": size / seconds_a_call(lambda: source(next(steps)), CPU, 1, SECONDS)}
    examples = TensorDataset(*(x for x in tensors if x.shape[:1] == (size,)))
    for count in workers:
        forks = {"multiprocessing_context": "fork"} if count and sys.platform == "linux" else {}
        order = RandomSampler(range(size), True, 2**40)
        with warnings.catch_warnings(action="ignore"):  # Of more workers than cores.
            batches = iter(DataLoader(examples, size, sampler=order, num_workers=count, **forks))  # type: ignore[arg-type]
        seconds_a_call(batches.__next__, CPU, 1 + 2 * count)  # What was fetched ahead.
        rates[f"dataloader_{count}"] = size / seconds_a_call(batches.__next__, CPU, 1, SECONDS)
        del batches
    return rates
