"""Training on two real processes, which `torchrun` starts and connects over loopback."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

import fnlab
from fnlab.loop.fitting import run
from tests.distributed import on_ranks
from tests.loop.compiled_steps import STEPS, libraries

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(*args):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run(
        [*command, "--local-addr=127.0.0.1", *map(str, args)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=600,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder that two ranks have written their results to, and what they printed."""
    out = tmp_path_factory.mktemp("ranks")
    return SimpleNamespace(folder=out, printed=torchrun("-m", on_ranks.__name__, "compare", out))


def state(result):
    result = result if isinstance(result, dict) else vars(result)
    return result["params"], result["opt_state"]


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("kind", on_ranks.KINDS)
def test_two_ranks_match_one_process_and_each_other(two_ranks, kind, shard, tmp_path):
    first, second = (
        fnlab.load(two_ranks.folder / f"{kind}-{shard}-{rank}.msgpack") for rank in range(2)
    )
    assert_close(state(first), state(second), rtol=0, atol=0)
    assert first["summary"] == second["summary"]
    alone = run(on_ranks.job(kind, output_dir=tmp_path))
    losses = [
        [x["loss"] for x in fnlab.Run(f).metrics()]
        for f in (tmp_path, two_ranks.folder / f"{kind}-{shard}")
    ]
    assert_close(*losses, rtol=0.05 if kind == "ternary" else 1e-4, atol=0)  # Rounding flips trits.
    if kind != "ternary":
        assert_close(state(first), state(alone), rtol=1e-3, atol=1e-4)


def test_a_sharded_checkpoint_resumes_in_one_process(two_ranks, tmp_path):
    start = fnlab.Run(two_ranks.folder / "slots-True").path(3)
    resumed = run(on_ranks.job("slots", output_dir=tmp_path, resume=start))
    assert_close(state(resumed), state(run(on_ranks.job("slots"))), rtol=1e-3, atol=1e-4)


def test_callbacks_change_stop_and_resume_all_ranks_together(two_ranks):
    alone = run(on_ranks.controlled(4))
    for rank in range(2):
        results = fnlab.load(two_ranks.folder / f"callbacks-{rank}.msgpack")
        assert [x["summary"]["step"] for x in results] == [3, 3, 5, 5]
        assert_close(state(results[2]), state(results[3]), rtol=0, atol=0)
        assert_close(state(results[2]), state(alone), rtol=1e-3, atol=1e-4)
        assert_close(results[2]["best_params"], alone.best_params, rtol=1e-3, atol=1e-4)


def test_ranks_divide_a_sweep_and_refuse_inconsistent_jobs(two_ranks):
    members = fnlab.Run(two_ranks.folder / "sweep").summary()["members"]
    assert len(members) == 3
    for member in members:
        saved = fnlab.Run(two_ranks.folder / "sweep" / member["name"]).load()
        solo = run(on_ranks.job(**member["values"]))
        assert_close(saved["params"], solo.params, rtol=1e-3, atol=1e-4)
    assert "only a step from make_step" in two_ranks.printed
    assert "the ranks start from different parameters" in two_ranks.printed
    assert "the ranks got different batches" in two_ranks.printed


@pytest.fixture(params=[0, 1])
def rank_results(two_ranks, request):
    return fnlab.load(two_ranks.folder / f"results-{request.param}.msgpack")


def test_ranks_capture_and_replay_a_graph_together(rank_results):
    assert rank_results["graphs"] == "pCrrppCpp"


def test_ctrl_c_on_one_rank_stops_both_with_the_whole_state(two_ranks, rank_results):
    folder = fnlab.Run(two_ranks.folder / "stopped")
    assert rank_results["stopped"]["summary"]["step"] == 3
    assert_close(state(rank_results["stopped"]), state(folder.load()), rtol=0, atol=0)
    assert not (folder.folder / "summary.json").exists()


def test_both_ranks_run_eagerly_if_the_compiled_step_is_wrong_on_one(rank_results):
    assert rank_results["checked"]["compiled_steps"] == 1
    assert_close(state(rank_results["checked"]), state(run(on_ranks.job())), rtol=1e-3, atol=1e-4)


def test_python_values_are_sent_even_if_the_users_group_has_no_cpu_back_end(rank_results):
    assert rank_results["own group"] == [0, [0, 1], True]


def test_a_killed_rank_is_restarted_from_the_last_checkpoint(two_ranks, tmp_path):
    printed = torchrun("--max-restarts=1", "-m", on_ranks.__name__, "killed", tmp_path)
    assert "Resuming from step 4" in printed
    whole = fnlab.Run(two_ranks.folder / "adamw-False")
    assert fnlab.Run(tmp_path).path(6).read_bytes() == whole.path(6).read_bytes()


@pytest.mark.compiled
def test_compiled_steps_on_two_ranks_equal_eager_ones(tmp_path, monkeypatch):
    before = libraries()
    torchrun("-m", on_ranks.__name__, "compiled", tmp_path)
    assert libraries() > before
    monkeypatch.setenv("FNLAB_JIT", "off")
    alone = run(on_ranks.job(num_steps=STEPS))
    for shard in (False, True):
        first, second = (fnlab.load(tmp_path / f"{shard}-{rank}.msgpack") for rank in range(2))
        assert_close(state(first), state(second), rtol=0, atol=0)
        assert_close(state(first), state(alone), rtol=1e-3, atol=1e-4)


def test_a_command_resumes_on_two_sharded_ranks(tmp_path, monkeypatch):
    from experiments.agent import main

    monkeypatch.setenv("FNLAB_JIT", "off")
    (tmp_path / "t.txt").write_text("the quick brown fox jumps. " * 100)
    options = f"--data {tmp_path}/t.txt --width 16 --layers 1 --heads 2 --context 16 --num_steps 4"
    main([*options.split(), "--save_every=2", f"--output_dir={tmp_path}/one"])
    one, more = fnlab.Run(tmp_path / "one"), ("--shard", "--output_dir", tmp_path / "two")
    printed = torchrun("-m", "experiments.agent", "--resume", one.path(2), *more)
    assert printed.count("Trained for") == 1 and "Each rank keeps 50." in printed
    assert_close(
        fnlab.Run(tmp_path / "two").load()["params"], one.load()["params"], rtol=0, atol=1e-3
    )
