"""A schedule-free run is validated, returned and loaded with its evaluation weights."""

import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab import optim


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
