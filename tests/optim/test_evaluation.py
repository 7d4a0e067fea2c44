"""A schedule-free run is validated, returned and loaded with its evaluation weights."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim
from fnlab.loop.fitting import run


def test_fit_evaluates_returns_and_loads_the_average_and_resumes_exactly(tmp_path):
    rule = optim.partition(
        {"w": optim.schedule_free_adamw(0.1), "b": optim.sgd(0.1)}, lambda name, p: name
    )
    init, step = fnlab.make_step(lambda p, x, key: ((p["w"] + p["b"] - x).square(), {}), rule)
    params = {"w": torch.zeros(()), "b": torch.zeros(())}

    def fit(num_steps, resume):
        return fnlab.fit(
            *(init, step, params, lambda i: torch.tensor(5.0)),
            num_steps=num_steps,
            output_dir=tmp_path,
            resume=resume,
            evaluate=lambda params, opt_state: {"val_loss": -params["w"]},
        )

    trained, opt_state = params, init(params, fnlab.random.key(0))
    for _ in range(6):
        trained, opt_state, _ = step(trained, opt_state, torch.tensor(5.0))
    expected = optim.eval_params(trained, opt_state)
    assert expected["w"] < trained["w"] - 0.01 and expected["b"] == trained["b"]
    fit(3, resume=False)
    result = fit(6, resume=True)
    assert_close(result.params, expected)
    assert result.summary["val_loss"] == pytest.approx(-float(expected["w"]))
    assert_close(fnlab.Run(tmp_path).load_healthy(best=True)["params"], expected)


def test_the_average_takes_the_place_of_an_ema():
    rule = optim.chain(optim.schedule_free_adamw(0.1), optim.track_ema(0.9, warmup=False))
    params = torch.zeros(1)
    _, state = rule.update(torch.ones(1), rule.init(params), params)
    assert_close(optim.ema_params(state), torch.tensor([-0.1]))


def schedule_free_job(dtype=torch.float32, **options):
    def loss_fn(params, x, key):
        return (params["w"].float() - x).square().sum(), {}

    def evaluate(params, opt_state):
        return {"val_loss": -params["w"].sum()}

    init, step = fnlab.make_step(loss_fn, optim.schedule_free_adamw(0.1))
    params, data = {"w": torch.zeros(2, dtype=dtype)}, lambda i: torch.tensor(5.0)
    return fnlab.Job(init, step, params, data, num_steps=8, evaluate=evaluate, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_callback_sees_the_scored_weights_and_returning_them_changes_nothing(dtype):
    class Looking(fnlab.Callback):
        def on_validation(self, event):
            assert event.metrics["val_loss"] == -event.params["w"].sum()
            return event.params, event.opt_state

    result = run(schedule_free_job(dtype, eval_every=2, callbacks=[Looking()]))
    assert_close(result.opt_state, run(schedule_free_job(dtype)).opt_state, atol=0, rtol=0)


def test_the_weights_that_on_end_returns_are_the_result(tmp_path):
    weights = {"w": torch.tensor([3.0, -1.0])}

    class Replacing(fnlab.Callback):
        def on_end(self, event):
            return weights, event.opt_state

    result = run(schedule_free_job(output_dir=tmp_path, callbacks=[Replacing()]))
    assert_close([result.params, fnlab.Run(tmp_path).load_healthy()["params"]], [weights] * 2)
    assert result.summary["val_loss"] == -2


def test_a_callback_that_rolls_back_repeats_the_run_from_there():
    class RollingBack(fnlab.Callback):
        def on_log(self, event):
            if event.step == 3:
                event.memory["state"] = event.params, event.opt_state
            return event.memory["state"] if event.step == 5 else None

    result = run(schedule_free_job(log_every=1, callbacks=[RollingBack()]))
    assert_close(result.params, run(replace(schedule_free_job(), num_steps=6)).params)


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_member_of_a_sweep_loads_the_weights_that_ranked_it(tmp_path, has_folder):
    folder = tmp_path if has_folder else None
    [member] = fnlab.sweep(lambda seed: schedule_free_job(), {"seed": [0]}, output_dir=folder)
    for best in (False, True):
        assert -member.load(best=best)["params"]["w"].sum() == member.summary["val_loss"]
