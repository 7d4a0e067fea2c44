"""`train_model` and `load_model` do what the commands do, with data in memory too."""

import inspect
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fnlab
from fnlab.cli.parsing import parse_given
from fnlab.data.series import demand
from fnlab.train.iris.in_memory import write_images
from fnlab.train.lookup import find_system
from fnlab.train.nova.in_memory import write_data
from fnlab.train.text.options import SampleText
from fnlab.train.text.trained import TextModel
from fnlab.train.values import converted
from tests.train import trainers


def in_memory(system, path):
    if system == "iris":
        files = sorted(Path(path).rglob("*.png"))
        return [(np.asarray(Image.open(file)), file.parent.name) for file in files]
    if system == "forecast":
        return pd.read_csv(path, index_col=0, parse_dates=True)
    return Path(path).read_text().split() if system == "sudoku" else Path(path).read_text()


def keywords(system):
    name, *args = trainers.OPTIONS[system].split()
    return name, parse_given(find_system(name).options, name, args) | {"num_steps": 2}


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_a_call_with_data_in_memory_equals_the_command(command, system, capsys):
    name, *args = trainers.arguments(system)
    path, options = args[-1], keywords(system)[1]
    printed = command(name, *args, "--num_steps", 2, "--output_dir", "typed")
    opening = printed.partition("parameters,")[0]
    assert "to validate on" in opening or "validation" in opening
    data, generator = in_memory(system, path), torch.get_rng_state()
    model = fnlab.train_model(name, data, output_dir="called", **options)
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.params, fnlab.load_model("typed").params)
    assert model.evaluate() == pytest.approx(command(name, "evaluate", "typed"))
    assert model.evaluate(data) == pytest.approx(command(name, "evaluate", "typed", "--data", path))

    if system == "iris":
        command(name, "sample", "typed", "--prompt", "red", "--steps", 1, "--out", "drawn")
        drawn = [np.asarray(Image.open(file)) for file in sorted(Path("drawn").iterdir())]
        assert np.array_equal(drawn, model.sample("red", steps=1))
    elif system == "sudoku":
        answers = command(name, "solve", "typed", "--data", path).split()
        assert model.solve(data) == model.solve(path) == answers
        assert model.solve(data[0]) == model.solve(np.array([*data[0]], int)) == answers[:1]
    elif system == "forecast":
        table = pd.read_csv(io.StringIO(command(name, "predict", "typed")), parse_dates=["time"])
        for given in (data, data.reset_index(), data.iloc[:, 0], None):
            pd.testing.assert_frame_equal(model.predict(given), table, check_dtype=False)
    else:
        texts = model.sample("the", num=2, max_tokens=5)
        typed = command(name, "sample", "typed", "--prompt", "the", "--num", 2, "--max_tokens", 5)
        assert "\n---\n".join(texts) + "\n" == typed

    resumed = fnlab.train_model(name, output_dir="called", resume=True, num_steps=3)
    assert resumed.summary["step"] == 3


def test_an_export_loads_as_its_run_does(command):
    name, options = keywords("ternary")
    model = fnlab.train_model(name, ["the quick brown fox. " * i for i in range(1, 30)], **options)
    exported = fnlab.load_model(model.export("small.msgpack"))
    assert exported.sample("the", max_tokens=5) == model.sample("the", max_tokens=5)
    assert exported.evaluate() == model.evaluate()
    with pytest.raises(ValueError, match="is not an export"):
        fnlab.load_model(model.path / model.summary["checkpoint"])


def test_a_frame_keeps_its_time_zone_and_an_array_counts_steps(command):
    name, options = keywords("forecast")
    frame = demand(300).iloc[:, :2].bfill()
    frame.index = pd.date_range("2024-03-18 12:00", periods=300, freq="h", tz="Europe/Berlin")
    times = fnlab.train_model(name, frame, **options).predict(frame)["time"]
    assert list(times[:4]) == list(pd.date_range(frame.index[-1], periods=5, freq="h")[1:])
    values = frame.to_numpy()
    table = fnlab.train_model(name, values, **options).predict(values)
    assert list(table["time"]) == [300, 301, 302, 303] * 2


def test_images_and_puzzles_in_every_form_give_the_same_files(tmp_path):
    def written(write, data):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        write(data, folder)
        return [file.read_bytes() for file in sorted(folder.rglob("*.*"))]

    pixels = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    expected = written(write_images, [(Image.fromarray(pixels), "a")])
    for image in (pixels, pixels / 255, tensor, tensor / 255, tensor.numpy()):
        assert written(write_images, [(image, "a")]) == expected
    with pytest.raises(ValueError, match=r"image 0 has values from -.* or floats from 0 to 1"):
        written(write_images, [(pixels / 128 - 1, "a")])

    grids = fnlab.data.sudoku.load_puzzles().grids[:81]
    lines = fnlab.data.sudoku.to_lines(grids).split()
    expected = written(write_data, lines)
    for data in (grids, grids.reshape(-1, 9, 9).tolist(), torch.tensor(grids), pd.DataFrame(lines)):
        assert written(write_data, data) == expected


@pytest.mark.parametrize(
    ("system", "given", "message"),
    [
        ("gpt", {}, "there is no system gpt: there are agent, forecast"),
        ("agent", {"num_step": 3}, "there is no option num_step: did you mean num_steps"),
        ("agent", {"num_steps": 2.5}, "--num_steps takes a whole number, got 2.5"),
        ("agent", {"lr": None}, "--lr takes a number, got None"),
        ("agent", {"precision": "half"}, "--precision takes one of auto, fp32, bf16, fp16"),
        ("agent", {"betas": 0.9}, "--betas takes 2 values"),
        ("agent", {"data": ["short"]}, "^the given data is too short"),
        ("agent", {"data": {"text": ["a"]}}, "not a dict"),
        ("agent", {"data": pd.DataFrame({"size": [1]})}, "text"),
        ("agent", {"sweep": {"lr": 0.1}}, "lr must be a list"),
        ("agent", {"sweep": ["lr=0.1"]}, "sweep takes a dict"),
        ("agent", {"sweep": {"engram_layers": [(), (0,)]}}, "cannot be empty"),
        ("agent", {"sweep": {"data": ["a\nb"]}}, "as paths, and not in memory"),
        ("agent", {"sweep": {"lr": torch.tensor([-1.0])}}, "--lr must be above 0"),
        ("agent", {"data": ""}, "--data takes a path, got an empty string"),
        ("ternary", {"optimizer": "muon"}, "ternary takes no --optimizer"),
        (pd.DataFrame(), {}, "give a system by its name"),
        ("iris", {"data": [Image.new("L", (4, 4))]}, r"\(image, caption\) pairs"),
        ("nova", {"data": [[1, 2, 3]]}, "give each puzzle as a string of 81 cells"),
    ],
)
def test_bad_arguments_raise_and_write_no_run(command, tmp_path, system, given, message):
    with pytest.raises(ValueError, match=message):
        fnlab.train_model(system, **given)
    assert not list(tmp_path.iterdir())


def test_python_values_become_the_types_of_the_options():
    given = {"split": (0.8, 0.1, 0.1), "targets": "Total sales", "num_steps": 1e3, "lr": 1}
    expected = {"split": "0.8,0.1,0.1", "targets": ("Total sales",), "num_steps": 1000, "lr": 1.0}
    assert repr(converted(find_system("forecast").options, given)) == repr(expected)
    assert converted(find_system("ternary").options, {"context": np.int64(8)}) == {"ctx": 8}


def test_sampling_has_the_same_defaults_as_its_command():
    parameters = inspect.signature(TextModel.stream).parameters
    defaults = vars(SampleText(run=Path()))
    shared = defaults.keys() - {"run", "device", "out"}
    assert {name: parameters[name].default for name in shared} == {n: defaults[n] for n in shared}


def test_a_tilde_is_the_home_folder(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    (home / "text.txt").write_text("the quick brown fox. " * 100)
    model = fnlab.train_model("agent", "~/text.txt", output_dir="~/run", **keywords("agent")[1])
    assert (model.path, model.config["data"]) == (home / "run", str(home / "text.txt"))
    command("agent", "sample", "~/run", "--max_tokens", 1, "--out=~/sample.txt")
    assert (home / "sample.txt").exists() and not Path("~").exists()

    assert fnlab.load_model(model, system="agent").path == model.path
    with pytest.raises(SystemExit, match="--data takes a path, got an empty string"):
        command("agent", "evaluate", "~/run", "--data", "")
    with pytest.raises(ValueError, match="got an empty string"):
        model.evaluate("")
    with pytest.raises(ValueError, match="must be one string"):
        model.sample(["a", "b"])
    with pytest.raises(ValueError, match="has no option max_new_tokens"):
        model.sample(max_new_tokens=1)


def test_a_task_of_none_is_found_from_the_data(command):
    options = keywords("sudoku")[1] | {"task": None}
    assert (
        fnlab.train_model("nova", trainers.write_data("sudoku"), **options).config["task"]
        == "sudoku"
    )
