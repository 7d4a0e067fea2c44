"""Jobs that must train alike in one process and in several. `torchrun` runs this module."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import fnlab
from fnlab import optim, random
from fnlab.compile import cuda_graphs
from fnlab.compile.stepper import Stepper
from fnlab.distributed import ranks
from fnlab.loop import fallback
from fnlab.loop.fitting import Interrupted, run
from fnlab.methods import deep_supervision as ds, mean_loss, ternary, token_losses
from tests.loop.compiled_steps import STEPS, compared


def batch(step):
    """A batch that is padded so unevenly that sometimes a rank has no targets."""
    x = random.randint(random.key(step), 0, 21, (12, 5))
    return {"x": x, "y": (x % 3).where(torch.arange(12)[:, None] < 3 + 2 * (step % 5), -1)}


def job(kind="adamw", seed=0, **options):
    torch.manual_seed(seed)
    layers = nn.Embedding(21, 17), nn.Dropout(0.2), nn.Linear(17, 31), nn.Tanh(), nn.Linear(31, 3)
    params, apply = fnlab.functional(nn.Sequential(*layers))

    def loss_fn(params, batch, key):
        return mean_loss(token_losses(apply(params, batch["x"], key=key), batch["y"]), batch["y"])

    def segment(params, carry, batch):
        logits = carry + apply(params, batch["x"], train=False)
        return logits, logits, logits[:, 0, :1]

    rules = {"muon": optim.muon(0.02, quick=True), "rest": optim.adamw(0.01)}
    adamw = optim.chain(optim.clip_by_global_norm(0.5), rules["rest"], optim.track_ema(0.9))
    if kind == "ternary":
        params, pair = ternary.pack(params), ternary.make_step(loss_fn, ternary.updater())
    elif kind == "slots":
        model = ds.Recurrence(segment, lambda batch: torch.zeros(*batch["x"].shape, 3))
        pair = ds.make_step(
            model,
            lambda logits, batch: ds.classification(logits, batch["y"]),
            adamw,
            max_segments=3,
            schedule="per_segment",
            example=batch(0),
            exploration=0.5,
        )
    elif kind == "rows":
        rules["table"] = optim.on_rows(rules["rest"])
        groups = {"0.weight": "table", "2.weight": "muon"}
        pair = fnlab.make_step(
            loss_fn,
            optim.partition(rules, lambda name, p: groups.get(name, "rest")),
            gradient=fnlab.touched_rows(lambda b: {"0.weight": b["x"]}, fnlab.accumulate(2)),
        )
    elif kind == "nested":
        init, step = fnlab.make_step(
            lambda p, x, key: (apply(p, x).square().mean(), {}), optim.sgd(0.1)
        )

        def adapted(params):
            return step(params, init(params, random.key(0)), batch(0)["x"])[0]

        pair = fnlab.make_step(lambda p, batch, key: loss_fn(adapted(p), batch, key), adamw)
        options |= {"evaluate": lambda p, _: {"val_loss": adapted(p)["4.bias"].sum()}}
    else:
        pair = fnlab.make_step(loss_fn, adamw)
    return fnlab.Job(*pair, params, batch, **{"num_steps": 6, "log_every": 1} | options, seed=seed)


KINDS = ("adamw", "rows", "slots", "ternary", "nested")


class Shrinking(fnlab.Callback):
    def on_log(self, event):
        assert os.environ.get("RANK", "0") == "0"
        event.memory["calls"] = event.memory.get("calls", 0) + 1
        factor = 1 - 0.01 * event.memory["calls"]
        return fnlab.tree.map(lambda x: factor * x, event.params), event.opt_state


def controlled(patience, **options):
    """A job whose score never improves, so that it stops at step `patience + 1`."""
    callbacks = [Shrinking(), fnlab.ReduceLROnPlateau(1, factor=0.5), fnlab.EarlyStopping(patience)]
    options |= {"evaluate": lambda *_: {"val_loss": 1}, "eval_every": 1}
    return job(callbacks=callbacks, **options)


def with_callbacks(out):
    options = {"output_dir": out / "callbacks", "shard": True, "resume": True}
    results = [run(controlled(patience, **options)) for patience in (2, 2, 4)]
    results.append(run(controlled(4, shard=True)))
    fnlab.save(out / f"callbacks-{os.environ['RANK']}.msgpack", [vars(x) for x in results])


def compare(out):
    """Run every scenario that needs two ranks in one launch, and save the results under `out`."""
    for kind in KINDS:
        for shard in (False, True):
            result = run(job(kind, output_dir=out / f"{kind}-{shard}", shard=shard, save_every=3))
            fnlab.save(out / f"{kind}-{shard}-{os.environ['RANK']}.msgpack", vars(result))
    with_callbacks(out)
    fnlab.sweep(job, {"seed": [0, 1, 2]}, output_dir=out / "sweep")
    for bad in (
        replace(job(), step=lambda p, s, b: (p, s, {"loss": torch.zeros(())})),
        replace(job(), data=lambda step: batch(int(os.environ["RANK"]))),
        job(seed=int(os.environ["RANK"])),
    ):
        try:
            run(bad)
        except ValueError as error:
            print(error)
    with ranks.spread():
        rank = ranks.index()
    results = {
        "graphs": graph_decisions(rank),
        "stopped": interrupted_on_one_rank(rank, out / "stopped"),
    }
    results |= {
        "checked": compiled_step_wrong_on_one_rank(rank),
        "own group": in_a_group_without_a_cpu(rank, out),
    }
    fnlab.save(out / f"results-{rank}.msgpack", results)


def graph_decisions(rank):
    """Record what happens when rank 1's state moves and its second capture fails.

    In the result, p is a plain run, C is a capture and r is a replay.
    """
    events, states = [], torch.zeros(2, 4)

    def capture(*args):
        events.append("C")
        return None if rank and events.count("C") == 2 else lambda tensors: events.append("r")

    graphed = cuda_graphs.Graphed(
        lambda tensors: (ranks.ALL_REDUCE(tensors[0]), events.append("p")), has_collectives=True
    )
    with ranks.spread(), mock.patch.object(cuda_graphs, "_capture", capture):
        for i in range(7):
            graphed([states[int(rank and i >= 3)]])
    return "".join(events)


def interrupted_on_one_rank(rank, folder):
    def data(step):
        if (step, rank) == (2, 1):
            signal.raise_signal(signal.SIGINT)
        return batch(step)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run(replace(job(output_dir=folder, shard=True), data=data))
    except Interrupted as stop:
        return vars(stop.result)


def compiled_step_wrong_on_one_rank(rank):
    """The compiled step corrupts only rank 1's state, so both must go on eagerly."""
    call, calls = Stepper.__call__, []

    def corrupting(self, batch, *described):
        calls.append(metrics := call(self, batch, *described))
        self.tensors[0].add_(rank)
        return metrics

    with (
        mock.patch.object(fallback, "needs_checking", lambda device: True),
        mock.patch.object(Stepper, "__call__", corrupting),
    ):
        return vars(run(job(shard=True))) | {"compiled_steps": len(calls)}


def in_a_group_without_a_cpu(rank, out):
    """Like an NCCL group, this one has a back end only for CUDA tensors."""
    dist.destroy_process_group()
    store = dist.FileStore(str(out / "store"), 2)
    dist.init_process_group("cuda:gloo", store=store, rank=rank, world_size=2)
    with ranks.spread():
        return [
            ranks.broadcast_object(rank),
            ranks.all_gather_object(rank),
            ranks.on_any(rank == 1),
        ]


def compiled(out):
    for shard in (False, True):
        with compared("fp32"):
            result = run(job(num_steps=STEPS, shard=shard))
        fnlab.save(out / f"{shard}-{os.environ['RANK']}.msgpack", vars(result))


def killed(out):
    def data(step):
        if (step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, "1", "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        return batch(step)

    run(replace(job(output_dir=out, save_every=2), data=data))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
