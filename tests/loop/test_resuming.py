"""What a resume takes from the checkpoint, and what it says when it is refused."""

import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.loop.resuming import DataChangedError

CONFIG = {
    "width": 8,
    "model": {"width": 8, "words": ["cat"] * 90},
    "spreads": dict.fromkeys("abcde", 1.0),
    "tokenizer": "x" * 500,
    "data_digest": "0123456789abcdef" * 2,
    "val_digest": "fedcba9876543210" * 2,
}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")


def train(folder, rule=None, params=None, data=lambda i: (), **options):
    def loss_fn(params, batch, key):
        return sum((x - 1) ** 2 for x in fnlab.tree.leaves(params)), {}

    init, step = fnlab.make_step(loss_fn, rule or optim.adamw(0.1))
    options = {"num_steps": 2, "resume": True} | options
    return fnlab.fit(
        init, step, params or {"w": torch.zeros(())}, data, output_dir=folder, **options
    )


def test_a_refusal_names_its_cause_in_words(tmp_path):
    train(tmp_path, config=CONFIG)
    other_data = "data is not the same as when the run started"
    new_words = {"model": {"width": 8, "words": ["dog"] * 99}}
    for changes, kind, cause in [
        ({"data_digest": "a" * 32} | new_words, DataChangedError, f"the training {other_data}"),
        ({"val_digest": None}, DataChangedError, f"the validation {other_data}"),
        ({"width": 9, "model": {"width": 9}}, ValueError, "width was 8 and is now 9"),
        (new_words, ValueError, "model/words had 90 entries and now has 99"),
        ({"tokenizer": "y" * 500}, ValueError, "tokenizer has changed"),
        ({"spreads": {}}, ValueError, "5 entries of spreads have changed"),
        ({"depth": 2}, ValueError, "depth was unset and is now 2"),
    ]:
        with pytest.raises(ValueError) as refusal:
            train(tmp_path, config=CONFIG | changes)
        assert (refusal.type, str(refusal.value)) == (kind, f"cannot resume {tmp_path}: {cause}")


@pytest.mark.parametrize("params", [{"hyper": torch.zeros(())}, {"hyper": {"w": torch.zeros(())}}])
def test_a_parameter_or_a_group_named_hyper_keeps_its_moments(tmp_path, params):
    for name, rule in {
        "plain": optim.adamw(0.1),
        "group": optim.partition({"hyper": optim.adamw(0.1)}, lambda name, p: "hyper"),
    }.items():
        train(tmp_path / name, rule, params)
        resumed = train(tmp_path / name, rule, params, num_steps=4)
        whole = train(None, rule, params, num_steps=4, resume=False)
        assert_close(resumed.opt_state, whole.opt_state, atol=0, rtol=0)


def test_a_branch_that_died_before_its_first_save_resumes_from_where_it_branched(tmp_path, capsys):
    train(tmp_path / "a")
    with pytest.raises(ZeroDivisionError):
        start = fnlab.Run(tmp_path / "a").path(2)
        train(tmp_path / "b", data=lambda i: 1 / 0, resume=start, num_steps=4)
    capsys.readouterr()
    train(tmp_path / "b", num_steps=4)
    assert "Resuming from step 2" in capsys.readouterr().out


def test_a_sweep_is_not_resumed_as_a_single_run(tmp_path):
    fnlab.Run(tmp_path).write("config.json", {"sweep": {"lr": [0.1]}})
    with pytest.raises(ValueError, match="it holds a sweep"):
        train(tmp_path)
