"""One mechanism for every system."""

import json

import pytest
from torch.testing import assert_close

import fnlab
from fnlab.cli.parsing import parse_given
from fnlab.train.lookup import find_system
from fnlab.train.resolving import resolve_options
from fnlab.train.running import make_job
from tests.train import trainers

AXES = {
    "agent": "dropout=0.1,0.2",
    "ternary": "accum_threshold=20,50",
    "nova": "exploration=0.1,0.9",
    "sudoku": "confidence=0.6,0.9",
    "iris": "caption_dropout=0.1,0.6",
    "forecast": "dropout=0.1,0.2",
}


@pytest.mark.parametrize("system", AXES)
def test_a_vmapped_member_matches_its_solo_run(command, system):
    (name, *args), axis = (
        [*trainers.arguments(system), "--num_steps", 3, "--chunk", 2, "--precision", "fp32"],
        AXES[system],
    )
    printed = command(name, *args, "--output_dir", "all", "--sweep", axis, "seed=1")
    assert printed.count("Training ") == 1 and "rank" in printed
    option, value = axis.partition("=")[0], axis.rpartition(",")[2]
    command(name, *args, "--output_dir", "solo", f"--{option}", value, "--seed", 1)
    member, solo = fnlab.Run(f"all/{option}={value},seed=1"), fnlab.Run("solo")
    assert member.config() == solo.config()
    assert_close(member.metrics()[0]["loss"], solo.metrics()[0]["loss"], rtol=1e-4, atol=0)
    assert_close(member.summary()["val_loss"], solo.summary()["val_loss"], rtol=2e-3, atol=0)


def test_a_sweep_resumes_and_its_members_are_ordinary_runs(command, tmp_path, monkeypatch):
    args = *trainers.arguments("agent"), "--num_steps", 2, "--output_dir", "all"
    command(*args, "--sweep", "lr=1e-3,", "1e-2", "engram=true,false")
    monkeypatch.chdir(tmp_path / "all")
    command("agent", "--output_dir", ".", "--resume", "--num_steps", 3)
    members = fnlab.Run(".").summary()["members"]
    assert [x["step"] for x in members] == [3] * 4
    best = members[0]["name"]
    assert command("agent", "evaluate", best)["val_loss"] == members[0]["val_loss"]
    assert command("agent", "sample", best, "--prompt", "the", "--max_tokens", 3).startswith("the")
    command("agent", "--output_dir", best, "--resume", "--num_steps", 4)
    for refused, message in [("--batch_size=2", "batch_size was"), ("--sweep=lr=1", "only grow")]:
        with pytest.raises(SystemExit, match=message):
            command("agent", "--output_dir", ".", "--resume", refused)
    command("agent", "--output_dir", ".", "--resume")
    assert sorted(x["step"] for x in fnlab.Run(".").summary()["members"]) == [3, 3, 3, 4]
    with pytest.raises(SystemExit, match="is a sweep: name one of its members"):
        command("agent", "evaluate", ".")


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("rate=1,2", "cannot vary rate"),
        ("lr=0.1,-1", "--lr must be above 0"),
        ("lr", "takes NAME=VALUE"),
        ("lr=", "must be a list"),
        ("engram=maybe", "true or false"),
    ],
)
def test_a_bad_grid_trains_nothing(command, tmp_path, axis, message):
    with pytest.raises(SystemExit, match=message):
        command("agent", "--output_dir", "all", "--sweep", axis)
    assert not (tmp_path / "all").exists()


def test_a_sweep_that_stored_its_command_line_resumes(command, tmp_path):
    """Release 0.1.0 recorded a sweep's options as the words that were typed."""
    name, *args = trainers.arguments("agent")
    args += ["--num-steps=1", "--betas", "0.5", "0.9", "--no_remat", "--sweep", "lr=1e-3,", "1e-2"]
    command(name, *args, "--output_dir", "all")
    config = fnlab.Run("all").config()
    old = {"sweep": config["sweep"], "system": name, "arguments": [*args, "--output_dir", "all"]}
    (tmp_path / "all/config.json").write_text(json.dumps(old))
    command(name, "--output_dir", "all", "--resume")
    assert fnlab.Run("all").config() == config


def test_a_second_sweep_option_adds_to_the_first():
    args = ["--sweep", "lr=1,2", "--num_steps", "1", "--sweep=seed=1,2"]
    assert parse_given(find_system("agent").options, "", args)["sweep"] == ("lr=1,2", "seed=1,2")


def test_a_sweep_over_data_resumes_from_another_folder(command, tmp_path, monkeypatch):
    *args, _, data = trainers.arguments("agent")
    command(*args, "--num_steps", 1, "--output_dir", "all", "--sweep", f"data={data}")
    monkeypatch.chdir(tmp_path / "all")
    command("agent", "--output_dir", ".", "--resume", "--num_steps", 2)
    assert fnlab.Run(".").summary()["members"][0]["step"] == 2


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_every_seed_has_the_same_validation(command, system):
    """The same weights get the same score, so the ranking of seeds is fair."""
    name, *args = trainers.arguments(system)
    system = find_system(name)
    given = parse_given(system.options, name, args)
    jobs = [make_job(system, resolve_options(system, given | {"seed": seed})) for seed in (0, 1)]
    state = jobs[0].initial_state()
    jobs[0].output_dir.mkdir(parents=True)
    first, second = (float(job.evaluate(*state)["val_loss"]) for job in jobs)
    assert first == second
