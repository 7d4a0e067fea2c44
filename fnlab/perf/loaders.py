"""The speed of a source of batches, compared with a `DataLoader`."""

import itertools
import multiprocessing
import warnings
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from fnlab.core import tree
from fnlab.data.workers import worker
from fnlab.loop.sources import Data, Source
from fnlab.perf.timing import seconds_per_call

SECONDS = 0.5
CPU = torch.device("cpu")


def loader_rates(data: Data, workers: Sequence[int] = (0, 4, 8)) -> dict[str, float]:
    """Measure how fast `data` makes batches, and how fast a `DataLoader` would.

    The `DataLoader` has the easier task, since its examples are ready in memory.

    Args:
        data: A function from the step number to a batch, or an iterable of batches.
        workers: The worker counts of the `DataLoader`s to compare with.

    Returns:
        Examples per second, under `"loader"` for `data` and under `"dataloader_N"` for N workers.

    Example:
        ```python
        rates = fnlab.perf.loader_rates(fnlab.data.batches(x, 64), workers=[0, 2])
        ```
    """
    source, steps = Source(data, 0, CPU), itertools.count()
    tensors = tree.split_tensors(source(next(steps)))[0]
    size = len(tensors[0])
    rates = {"loader": size / seconds_per_call(lambda: source(next(steps)), CPU, 1, SECONDS)}
    examples = TensorDataset(*(x for x in tensors if x.shape[:1] == (size,)))
    if not any(workers):
        return rates | _dataloader_rates(examples, workers)
    # Started from here, the DataLoader's workers would each run the user's script again.
    with worker() as call:
        return rates | call(_dataloader_rates, examples, list(workers))


def _dataloader_rates(examples: TensorDataset, workers: Sequence[int]) -> dict[str, float]:
    if any(workers) and multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_forkserver_preload(["torch"])  # Imported once, not once a worker.
    size, rates = len(examples), {}
    for count in workers:
        order = RandomSampler(range(size), True, 2**40)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About too few cores.
            batches = iter(DataLoader(examples, size, sampler=order, num_workers=count))
        seconds_per_call(batches.__next__, CPU, 1 + 2 * count)  # Use up the prefetched batches.
        rates[f"dataloader_{count}"] = size / seconds_per_call(batches.__next__, CPU, 1, SECONDS)
        del batches
    return rates
