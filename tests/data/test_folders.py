import json

import numpy as np
import pytest
import torch
from PIL import Image

import fnlab
from fnlab.data import Encoders, find_splits, load_images, load_text
from fnlab.data.folders import list_files
from fnlab.data.series.records import data_files
from fnlab.loop.outputs import write_output

RUN = [
    "config.json",
    "metrics.jsonl",
    "summary.json",
    "loss.png",
    "samples_000600.png",
    "backtest.csv",
    "checkpoints/best.msgpack",
    "set_aside_1/metrics.jsonl",
    "samples/sample_0000.png",
    "tensorboard/events.out.tfevents.1",
]
OUTPUTS = {
    "a run": [f"runs/first/{name}" for name in RUN],
    "a run that is starting": ["out/.lock", "out/config.json"],
    "a run that has only its lock": ["out/.lock"],
    "a run inside a class": [f"train/out/{name}" for name in RUN],
    "a sweep": ["grid/config.json", "grid/sweep.png", *(f"grid/lr=1/{name}" for name in RUN)],
    "a run in the folder itself": RUN,
    "a sweep in the folder itself": ["config.json", "sweep.png", *(f"lr=1/{x}" for x in RUN)],
}


def write(folder, names):
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.new("L", (4, 4), len(name)).save(path)
        else:
            is_sweep = path.name == "config.json" and any("sweep" in other for other in names)
            path.write_text(json.dumps({"sweep": {"lr": [1]}} if is_sweep else {"text": name}))


@pytest.mark.parametrize("output", OUTPUTS)
def test_what_runs_write_changes_no_reader(tmp_path, output):
    def read():
        splits = find_splits(tmp_path)
        return (
            splits,
            load_images(splits[0]).digest,
            load_text(tmp_path).digest,
            data_files(tmp_path),
        )

    write(tmp_path, ["train/a.png", "train/bb.png", "sales.csv"])
    (tmp_path / "metadata.jsonl").write_text(
        "\n".join(json.dumps({"file": f"train/{x}.png", "text": x}) for x in ("a", "bb"))
    )
    before = read()
    write(tmp_path, OUTPUTS[output])
    assert read() == before


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_pictures_of_a_run_do_not_become_a_class(tmp_path, output):
    write(tmp_path, ["car/a.png", "samples/bb.png", "train/ccc.png"])
    before = load_images(tmp_path)
    write(tmp_path, OUTPUTS[output])
    assert find_splits(tmp_path) == (tmp_path, None)
    assert load_images(tmp_path).captions == ["car", "samples", "train"]
    assert np.array_equal(load_images(tmp_path).pixels, before.pixels)


@pytest.mark.parametrize("config", ['{"name": "app"}', '{"sweep": true}', '["sweep"]', "not JSON"])
def test_a_folder_that_only_looks_like_a_run_is_read(tmp_path, config):
    names = ["app/config.json", "app/loss.png", "backtest.csv", "logs/metrics.jsonl"]
    write(tmp_path, names)
    (tmp_path / "app/config.json").write_text(config)
    assert list_files(tmp_path) == [tmp_path / name for name in names]


def test_a_file_of_the_user_with_the_name_of_a_result_stays_data(tmp_path):
    write(tmp_path, ["backtest.csv", "loss.png", "config.json", "metrics.jsonl"])
    for name in ("backtest.csv", "loss.png", "día 1.png"):
        write_output(tmp_path / name, b"a result")
    assert list_files(tmp_path) == [tmp_path / "backtest.csv", tmp_path / "loss.png"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_data_in_a_subfolder_that_also_holds_a_run_is_read(tmp_path, output):
    names = ["cats/a.png", "cats/kittens/bb.png", "cats/notes.txt", "dogs/ccc.png"]
    write(tmp_path, names)
    write(tmp_path / "cats", OUTPUTS[output])
    assert list_files(tmp_path) == [tmp_path / name for name in names]


def test_the_cache_is_not_read_as_data(tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path / "cache"))
    write(tmp_path, ["notes.txt"])
    assert load_text(tmp_path).digest == load_text(tmp_path).digest


@pytest.mark.parametrize("run", [".", "run"])
def test_generated_samples_are_skipped_and_pictures_with_such_names_are_not(tmp_path, run):
    own = [f"{run}/cats/sample_0000.png"]
    write(tmp_path, own)
    write(tmp_path / run, RUN)
    for folder in ("cats", "hearts"):
        Encoders().save([torch.zeros(2, 3, 4, 4)], tmp_path / run / folder)
    assert list_files(tmp_path) == [tmp_path / name for name in own]


def test_an_export_is_not_read_as_text(tmp_path):
    write(tmp_path, ["notes.txt"])
    before = load_text(tmp_path).digest
    fnlab.save(tmp_path / "model.msgpack", {"config": {"saved_tokenizer": "word " * 2001}})
    assert load_text(tmp_path).digest == before
