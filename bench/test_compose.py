"""Small models, alone and in sweeps, against other libraries in float32; and several processes."""

import gc
import re
import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import pytest

import fnlab
from bench import peers, small
from fnlab import optim
from fnlab.compile.compiler import source_hash
from fnlab.loop import sweeps
from fnlab.loop.console import quiet
from fnlab.loop.fitting import run
from fnlab.loop.probe import Probe

MODELS = ["mlp", pytest.param("transformer", marks=pytest.mark.long)]
STEPS = {1: 2000, 16: 300}


def job(name, seed=0, members=1):
    params, apply = fnlab.functional(small.MODELS[name]())
    pair = fnlab.make_step(
        lambda params, batch, key: (small.loss(apply(params, batch[0]), batch[1]), {}),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3)),
        precision="fp32",
    )
    data = fnlab.data.batches(small.examples(name, 4096), small.BATCH[name], seed)
    key = name + source_hash(Path(__file__).parent)
    return fnlab.Job(*pair, params, data, num_steps=STEPS[members], compile=True, cache_key=key)


def through_the_loop(name, members):
    """Seconds a step of one model, as the training loop takes it, with its data and its log."""
    with quiet():
        if members == 1:
            return run(job(name)).summary["train_seconds"] / STEPS[1]
        ended = fnlab.sweep(partial(job, name, members=members), {"seed": range(members)})
    width = sweeps.suitable_width(Probe(job(name)), members)
    return statistics.fmean(x.summary["train_seconds"] for x in ended) / width / STEPS[members]


def scanned_steps(name, batch, repeats):
    """A function that takes several steps on one batch in one call, as the JAX rival does."""
    one = job(name)
    state = one.initial_state()

    @fnlab.jit
    def steps(state, batch):
        return fnlab.scan(lambda old, _: (one.step(*old, batch)[:2], None), state, length=repeats)

    return partial(steps, state, batch)


def contest(name, members, rivals, once, report):
    """Seconds a model-step of fnlab and of each rival that is installed, in turns."""
    steps = {}
    for rival, (make, count) in rivals.items():
        try:
            steps[rival] = make(), count
        except pytest.skip.Exception as absent:
            report(rival, f"skipped: {absent}")

    def turn():
        theirs = {rival: seconds_per_call(step) / count for rival, (step, count) in steps.items()}
        return theirs | {"fnlab": through_the_loop(name, members)}

    turns = once(lambda: [turn() for _ in range(4)])[1:]  # The first compiles.
    times = {rival: statistics.median(x[rival] for x in turns) for rival in turns[0]}
    for rival, seconds in times.items():
        report(f"{rival}, ms a model-step", 1e3 * seconds)
    return times.pop("fnlab"), times


def seconds_per_call(step):
    count, seconds = timeit.Timer(step, "gc.enable()", globals={"gc": gc}).autorange()
    return seconds / count


@pytest.mark.parametrize("name", MODELS)
def test_one_model(name, once, report):
    batch, model = small.examples(name, small.BATCH[name]), small.MODELS[name]
    rivals = {
        "eager": (partial(peers.torch_loop, model(), batch), 1),
        "torch.compile": (partial(peers.torch_loop, model(), batch, compile=True), 1),
        "JAX": (partial(peers.jax_steps, name, [model()], batch, repeats=25), 25),
        "fnlab with scan": (partial(scanned_steps, name, batch, repeats=25), 25),
    }
    ours, theirs = contest(name, 1, rivals, once, report)
    del theirs["fnlab with scan"]
    targets = {"eager": ">= 3", "torch.compile": ">= 1", "JAX": "> 1"}
    for rival, seconds in theirs.items():
        report(f"speed over {rival}", seconds / ours, targets[rival])


@pytest.mark.long
@pytest.mark.parametrize("name", small.MODELS)
def test_sixteen_models(name, once, report):
    batch = small.examples(name, small.BATCH[name])

    def models():
        return [small.MODELS[name]() for _ in range(16)]

    rivals = {
        "torch.compile": lambda: peers.looped([peers.torch_loop(m, batch, True) for m in models()]),
        "torchopt vmapped": lambda: peers.torchopt_vmapped(models(), batch),
        "JAX looped": lambda: peers.jax_steps(name, models(), batch),
        "JAX vmapped": lambda: peers.jax_steps(name, models(), batch, vmapped=True),
    }
    ours, theirs = contest(name, 16, {n: (x, 16) for n, x in rivals.items()}, once, report)
    report("speed over the best", min(theirs.values()) / ours, ">= 2")


@pytest.mark.long
def test_two_ranks(once, report, tmp_path):
    def train(ranks, *more):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        options = "--num_steps 40 --batch_size 64 --optimizer adamw --num_threads 1 --output_dir"
        command = [*launcher, "-m", "experiments.agent", *options.split(), folder, "--log_every=10"]
        printed = subprocess.run([*command, *more], check=True, capture_output=True, text=True)
        rows = fnlab.Run(folder).metrics()
        return rows[2]["seconds"] - rows[0]["seconds"], printed.stdout

    alone, (together, _), (sharded, printed) = train(1)[0], once(train, 2), train(2, "--shard")
    report("speed of two ranks over one", alone / together, ">= 1.7")
    report("the same with --shard", alone / sharded)
    kept = float(re.search(r"keeps (\S+)%", printed)[1])
    report("a rank's state with --shard, %", kept, "<= 55")
