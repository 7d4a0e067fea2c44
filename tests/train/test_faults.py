"""What can go wrong around a run, for every trainer."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import fnlab
from tests.train import trainers

RUN = "mes résultats"
READERS = {
    "sudoku": ["solve", "--data"],
    "forecast": ["predict", "--data"],
    "iris": ["sample", "--prompt", "red", "--num", 1, "--steps", 1],
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_a_run_survives(command, system, monkeypatch, capsys):
    name, *args = trainers.arguments(system)
    command(name, *args, "--output_dir", RUN, "--num_steps", 2, "--save_every", 1)
    run, before = fnlab.Run(RUN), contents(RUN)
    resume = name, "--output_dir", RUN, "--resume"

    def refused(message, *args):
        with pytest.raises(SystemExit, match=message):
            command(*args)

    refused("already holds a run", name, *args, "--output_dir", RUN)
    refused(
        f"data is not the same .* --init_from {RUN}$",
        *resume,
        "--data",
        trainers.write_data(system, 1),
    )
    refused("width was", *resume, "--width", 24)
    with run.writing():
        refused("another process is training", *resume)
    assert contents(RUN) == before

    # A full disk shows as a checkpoint is synced, and a read-only folder as a file is opened.
    def full(descriptor, sync=os.fsync):
        if any(run.folder.glob("checkpoints/.*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    def read_only(path, mode="r", *args, open=Path.open, **options):
        if run.folder in path.parents and "r" not in mode:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return open(path, mode, *args, **options)

    for fault, message in [
        ((os, "fsync", full), "No space"),
        ((Path, "open", read_only), "Read-only"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            refused(f"{RUN}.*{message}", *resume, "--num_steps", 3)
        assert run.load()["step"] == 2 and not list(run.folder.rglob("*.partial"))

    assert "Resuming from step 2" in command(*resume, "--num_steps", 3)
    good = run.path(3).read_bytes()
    for damaged in (good[:-30], good[:-30] + bytes([good[-30] ^ 1]) + good[-29:]):
        run.path(3).write_bytes(damaged)
        for file in Path(os.environ["FNLAB_CACHE"]).glob("*/*/*.npy"):
            file.write_bytes(b"damaged")
        assert "Resuming from step 2" in command(*resume)
        assert run.path(3).read_bytes() == good

    reader = READERS.get(system, ["sample", "--max_tokens", 5])
    other = [shutil.move(trainers.write_data(system, 1), "new.csv")] * (reader[-1] == "--data")
    shutil.move(RUN, "moved")
    shutil.rmtree(trainers.DATA)
    assert command(name, reader[0], "moved", *reader[1:], *other).strip()


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_options_out_of_range_end_at_once(command, system):
    args = trainers.arguments(system)
    for option, value, message in [
        ("num_steps", 0, "--num_steps must be at least 1"),
        ("lr", -1, "--lr must be above 0"),
        ("lr", "nan", "--lr must be above 0"),
        ("batch_size", 10**6, "batch_size is 1,000,000, but there are only"),
        ("device", "cuda:99", "there is no device cuda:99"),
        ("config", "huge", "there is no preset huge"),
        ("data", "absent.csv", "absent.csv"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(*args, f"--{option}={value}", "--output_dir", "run")
        assert not Path("run").exists()


def test_an_export_of_version_1_always_opens(command):
    export = Path(__file__).with_name("export_1.msgpack")
    greedy = "--prompt", "the", "--temperature", 0, "--max_tokens", 16
    assert command("ternary", "sample", export, *greedy) == "the quick brown fox\n"
