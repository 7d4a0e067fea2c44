"""`--init_from` starts every system from an earlier run's weights, on other data."""

import shutil

import pytest
import torch
from PIL import Image

import fnlab
from fnlab.data.series import demand
from fnlab.train.lookup import find_system
from fnlab.train.resolving import resolve_options
from fnlab.train.running import make_job
from tests.train import trainers


def initial_params(name, **given):
    system = find_system(name)
    return make_job(system, resolve_options(system, given | {"batch_size": 2})).params


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_a_new_run_starts_from_the_weights_and_resumes_without_them(command, system):
    name, *args = trainers.arguments(system)
    command(name, *args, "--num_steps", 2, "--output_dir", "base")
    base, other = fnlab.load_model("base").params, trainers.write_data(system, 1)
    base = base["params"] if system == "ternary" else base
    started = initial_params(name, init_from="base", data=other)
    network = [key for key in base if not key.startswith("linear.")]
    torch.testing.assert_close(*({key: x[key] for key in network} for x in (started, base)))

    new = name, "--init_from", "base", "--data", other, "--batch_size", 2, "--output_dir", "new"
    with pytest.raises(SystemExit, match=r"whose --width is \d+, not 24: leave out --width"):
        command(*new, "--width", 24)
    with pytest.raises(SystemExit, match="did not start from another run"):
        command(name, "--init_from", "base", "--output_dir", "base", "--resume")
    command(*new, "--num_steps", 2, "--save_every", 1)
    run = fnlab.Run("new")
    last = run.path(2).read_bytes()
    run.path(2).unlink()
    run.best.unlink()
    shutil.rmtree("base")
    command(name, "--output_dir", "new", "--resume")
    assert run.path(2).read_bytes() == last


def test_a_run_of_another_system_is_refused(command):
    command(*trainers.arguments("nova"), "--num_steps", 1, "--output_dir", "base")
    with pytest.raises(SystemExit, match="base is a run of nova, not of agent"):
        command("agent", "--init_from", "base")


def test_the_tokenizer_is_the_earlier_runs(command):
    bpe = "--tokenizer", "bpe", "--vocab_size", 262
    command(*trainers.arguments("agent"), *bpe, "--num_steps", 1, "--output_dir", "base")
    model = fnlab.train_model("agent", "zebras, zebus. " * 200, init_from="base", num_steps=1)
    assert model.tokenizer == fnlab.load_model("base").tokenizer


def test_iris_learns_new_words_and_keeps_the_ids_of_old_ones(command):
    command(*trainers.arguments("iris"), "--num_steps", 1, "--output_dir", "base")
    colours = [(i * 25, 255 - i * 25, 7 * i) for i in range(10)]
    pairs = [(Image.new("RGB", (8, 8), x), "a very large and very green ball") for x in colours]
    base = fnlab.load_model("base")
    model = fnlab.train_model("iris", pairs, init_from="base", num_steps=1, lr=1e-9, num_workers=0)
    old, new = (x.config["encoders"]["words"] for x in (base, model))
    assert new[: len(old)] == old and "green" in new[len(old) :]
    for name in ("text.embed.weight", "text.positions"):
        torch.testing.assert_close(model.params[name][: len(base.params[name])], base.params[name])
    assert model.sample("green", num=1, steps=1)[0].size == (4, 4)


def test_the_forecaster_fits_its_window_to_data_that_is_too_short_for_the_old_one(command, capsys):
    command(*trainers.arguments("forecast"), "--num_steps", 1, "--output_dir", "base")
    frame = demand(60).iloc[:, :1].bfill()
    model = fnlab.train_model("forecast", frame, init_from="base", num_steps=1, lr=1e-9)
    assert model.framing.context < 48 and "start afresh" in capsys.readouterr().out
    name = "blocks.0.q.weight"
    torch.testing.assert_close(model.params[name], fnlab.load_model("base").params[name])


def test_the_summary_has_the_loss_that_the_run_started_from(command):
    command(*trainers.arguments("agent"), "--num_steps", 2, "--output_dir", "base")
    base = fnlab.load_model("base")
    model = fnlab.train_model("agent", base.config["data"], init_from="base", num_steps=2)
    assert model.summary["initial_val_loss"] == pytest.approx(base.summary["best_val_loss"])


def test_a_model_of_text_does_not_learn_puzzles_as_text(command):
    command(*trainers.arguments("nova"), "--num_steps", 1, "--output_dir", "base")
    with pytest.raises(ValueError, match="base was trained on text"):
        fnlab.train_model("nova", trainers.write_data("sudoku"), init_from="base")


def test_an_export_fixes_its_parts_and_its_tokenizer(command):
    command(*trainers.arguments("ternary"), "--num_steps", 1, "--output_dir", "base")
    export, ternary = fnlab.load_model("base").export(), find_system("ternary")
    for name, value in {"parts": "none", "tokenizer": "bpe"}.items():
        with pytest.raises(ValueError, match=f"leave out --{name}"):
            resolve_options(ternary, {"init_from": export, name: value})
    assert resolve_options(ternary, {"init_from": export, "parts": "all"}).width == 16


def test_covariates_stay_covariates_where_the_new_data_has_them(command):
    frame = demand(200).iloc[:, :2].bfill().set_axis(["sales", "rain"], axis=1)
    small = {"width": 12, "layers": 1, "context": 24, "horizon": 4, "num_steps": 1}
    base = fnlab.train_model("forecast", frame, past_covariates="rain", **small)
    model = fnlab.train_model("forecast", frame + 1, init_from=base, num_steps=1)
    assert set(model.predict(quantiles=0.5)["series"]) == {"sales"}
    resumed = fnlab.train_model("forecast", output_dir=model.path, resume=True)
    assert resumed.layout.past_covariates == ("rain",)
    with pytest.raises(ValueError, match="past_covariates is fixed by training"):
        model.predict(past_covariates=())
    alone = fnlab.train_model("forecast", frame["sales"], init_from=base, num_steps=1)
    assert alone.layout.covariates == ()


def test_resuming_needs_no_earlier_weights_and_takes_no_others(command):
    command(*trainers.arguments("agent"), "--num_steps", 1, "--output_dir", "base")
    data = fnlab.Run("base").config()["data"]
    command("agent", "--data", data, "--init_from", "base", "--num_steps", 1, "--output_dir", "new")
    shutil.copytree("base", "other")
    shutil.rmtree("base/checkpoints")
    resume = "agent", "--output_dir", "new", "--resume", "--num_steps", 2
    with pytest.raises(SystemExit, match=r"started from .*base, not from other"):
        command(*resume, "--init_from", "other")
    command(*resume, "--init_from", "base")
    assert fnlab.Run("new").summary()["step"] == 2
