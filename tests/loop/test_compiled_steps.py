"""The comparison that the tests marked `compiled` rest on must itself be able to fail."""

from dataclasses import replace

import pytest

import fnlab
from fnlab import optim
from fnlab.core import private
from fnlab.loop.fitting import run
from tests.loop.compiled_steps import STEPS, compared
from tests.loop.test_sweeps import make


def job(traced_gain):
    """The gradient of one bias is multiplied by a gain, but only in the traced step."""

    def loss_fn(params, batch, key):
        bias = params["0.bias"]
        bias = bias.detach().lerp(bias, traced_gain if private.is_tracing() else 1.0)
        hidden = (batch[0] @ params["0.weight"].T + bias).tanh()
        return (hidden @ params["3.weight"].T + params["3.bias"] - batch[1]).square().mean(), {}

    init, step = fnlab.make_step(loss_fn, optim.adamw(0.01))
    return replace(make(steps=STEPS), init=init, step=step)


@pytest.mark.parametrize(("precision", "gain"), [("fp32", 1.005), ("bf16", 1.15)])
def test_one_slightly_wrong_gradient_is_caught(precision, gain):
    with pytest.raises(AssertionError, match=r"0\.bias is off"), compared(precision):
        run(job(gain))


def test_a_run_that_was_not_compiled_is_caught(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")
    with pytest.raises(AssertionError, match="fell back"), compared("fp32"):
        run(job(1.0))
