"""A job's speed and memory, measured on the step and the data as the training loop runs them."""

import itertools
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.loop.jobs import Job
from fnlab.loop.runners import SingleRunner
from fnlab.loop.sources import Data, Source
from fnlab.perf.loaders import loader_rates
from fnlab.perf.timing import peak_bytes, seconds_per_call, synchronize
from fnlab.step.make_step import Init, Step


def profile(
    init: Init,
    step: Step,
    params: Tree,
    data: Data,
    *,
    steps: int = 50,
    workers: Sequence[int] = (0, 4, 8),
    **options: Any,
) -> dict[str, Any]:
    """Measure a training step, its data and its inference. Nothing is written or changed.

    Args:
        init: The first result of `fnlab.make_step`.
        step: The second result of `fnlab.make_step`. It is compiled as `fit` would compile it.
        params: The initial parameters.
        data: A function from the step number to a batch, or an iterable of batches.
        steps: The number of timed steps, after a warm-up.
        workers: The worker counts of the `DataLoader`s that `data` is compared with.
        **options: Other options of `fnlab.Job`. With `predict`, its latency is measured too.

    Returns:
        `steps_per_second`, `examples_per_second`, `peak_gib`, `warmup_seconds`, whether the loss
        stayed `finite`, each loader's examples per second, and the latencies in milliseconds.

    Example:
        ```python
        row = fnlab.perf.profile(init, step, params, data, steps=20)
        print(row["examples_per_second"])
        ```
    """
    options["num_steps"] = steps
    job = Job(init, step, params, data, **options)
    row = time_training(job, steps)
    if job.predict:
        state = job.initial_state()
        batch, device = Source(data, job.seed, device_of(state))(0), device_of(state)
        for name, part in {
            "one": tree.map_tensors(lambda x: x[:1], batch),
            "batched": batch,
        }.items():
            predict = torch.no_grad()(partial(job.predict, state[0], part))
            predict()
            seconds = seconds_per_call(predict, device, 1, 0.3)
            row[f"latency_{name}_ms"] = 1e3 * seconds / _examples(part)
    rates = loader_rates(data, workers)
    return row | {f"{name}_examples_per_second": rate for name, rate in rates.items()}


def time_training(job: Job, steps: int = 1, seconds: float = 0.0) -> dict[str, Any]:
    """Time a job's training steps, after a warm-up that compiles. Nothing is written.

    Args:
        job: The step, its initial parameters and its data.
        steps: The least number of steps to time.
        seconds: The least time to train for.

    Returns:
        `num_params`, `batch_size`, `steps_per_second`, `examples_per_second`, `peak_gib`,
        `warmup_seconds`, and whether the loss stayed `finite`.

    Example:
        ```python
        row = fnlab.perf.time_training(fnlab.Job(init, step, params, data, num_steps=20), steps=20)
        ```
    """
    start, state = time.perf_counter(), job.initial_state()
    device, counter, losses = device_of(state), itertools.count(), list[torch.Tensor]()
    source, runner = Source(job.data, job.seed, device), SingleRunner(job, state)

    def advance() -> Tree:
        batch = source(next(counter))
        losses.append(runner([batch])["loss"])
        return batch

    size = _examples(advance())
    # A CUDA graph takes its memory as it is captured, on the second step.
    peak = peak_bytes(advance, device) + sum(x.nbytes for x in tree.leaves(state))
    advance()
    synchronize(device)
    warm_up, each = time.perf_counter() - start, seconds_per_call(advance, device, steps, seconds)
    return {
        "num_params": job.num_params or tree.size(job.params),
        "batch_size": size,
        "steps_per_second": 1 / each,
        "examples_per_second": size / each,
        "peak_gib": peak / 2**30,
        "finite": bool(torch.stack(losses).isfinite().all()),
        "warmup_seconds": warm_up,
    }


def _examples(batch: Tree) -> int:
    return next((len(x) for x in tree.split_tensors(batch)[0] if x.ndim), 1)
