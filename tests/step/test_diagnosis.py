"""A run that stops on steps that are not finite says what failed, and where."""

import pytest
import torch

import fnlab
from fnlab import optim
from fnlab.train import DivergedError

PARAMS = {"a": torch.ones(2), "b": {"c": torch.zeros(2)}, "d": torch.zeros(2)}


def parts(loss, rule=None):
    return fnlab.make_step(lambda p, batch, key: (loss(p, batch["x"]), {}), rule or optim.sgd(0.1))


def message(loss, x=1.0, rule=None, **options):
    with pytest.raises(DivergedError) as caught:
        batches = [{"x": torch.full((2,), x), "name": "a.png"}]
        fnlab.fit(*parts(loss, rule), PARAMS, batches, num_steps=4, **options)
    return str(caught.value)


def root_at_zero(params, x):
    return (params["a"] * x).sum() + params["b"]["c"].square().sum().sqrt()


def test_a_gradient_that_fails_names_its_leaf_and_the_line(tmp_path):
    line = root_at_zero.__code__.co_firstlineno + 1
    for resume in (False, True):
        text = message(root_at_zero, output_dir=tmp_path, resume=resume)
        assert "The loss is finite, but the gradient is NaN at b/c." in text
        assert f"{__file__}:{line}" in text and "data" not in text.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "loss, x, expected",
    [
        (lambda p, x: (p["a"] * x).sum(), torch.nan, "The loss is nan, and the batch is NaN at x"),
        (lambda p, x: -p["d"].log().sum(), 1.0, "The loss is inf on a finite batch"),
        (
            lambda p, x: (p["b"]["c"] + p["d"]).sqrt().sum(),
            1.0,
            "infinite at b/c (the first of 2 such leaves; the last is d)",
        ),
        (lambda p, x: (p["a"] * x).nansum(), torch.nan, "NaN at a, and the batch is NaN at x"),
        (lambda p, x: (p["d"] * x).sum(), 1e30, "the gradient or the update is huge"),
    ],
)
def test_the_cause(loss, x, expected):
    assert expected in message(loss, x)


def test_an_update_that_fails():
    def normalize(grads, state, params):
        return fnlab.tree.map(lambda g: g / g.norm(), grads), state

    text = message(lambda p, x: p["a"].sum() + p["d"].sum(), rule=(lambda params: (), normalize))
    assert "the gradient are finite, but the update is NaN at b/c" in text


def test_a_member_of_a_sweep_gets_its_own_cause():
    def make_job(shift):
        pair = parts(lambda p, x: (p["d"] + fnlab.knob("shift", shift)).sqrt().sum())
        return fnlab.Job(*pair, PARAMS, [{"x": torch.ones(2)}], num_steps=4)

    errors = [member.error for member in fnlab.sweep(make_job, {"shift": [1.0, 0.0, -1.0]})]
    text = " ".join(filter(None, errors))
    assert None in errors and "The loss is nan" in text and "gradient is infinite at d" in text


def test_a_batch_that_is_one_tensor_has_no_leaf_to_name():
    init, step = fnlab.make_step(lambda w, x, key: (w * x, {}), fnlab.optim.sgd(0.1))
    with pytest.raises(ValueError, match="the batch is NaN: check the data"):
        fnlab.fit(init, step, torch.ones(()), lambda i: torch.tensor(torch.nan), num_steps=2)
