"""Compares each compiled step of a run with the eager step from the same state.

Starting both from one state keeps rounding from growing over the steps, so the limits can be tight.
"""

import os
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from fnlab import tree
from fnlab.compile.stepper import Stepper
from fnlab.loop import fallback
from fnlab.loop.step_check import Expected

STEPS = 4
# On the error's norm over the norm of the eager change: of each moment, and of all parameters.
LIMITS = {"fp32": (1e-3, 0.02), "bf16": (0.1, 0.3)}


@contextmanager
def compared(precision):
    """Inside, `STEPS` steps must run compiled, and each must equal the eager step."""
    call, problems, steps = Stepper.__call__, [], []

    def comparing(self, batch, *described):
        expected = Expected(self.state, self.eager(batch))
        steps.append(metrics := call(self, batch, *described))
        found = differences(expected, self.state, metrics, *LIMITS[precision])
        problems.extend(f"step {len(steps)}: {x}" for x in found)
        return metrics

    with (
        mock.patch.object(Stepper, "__call__", comparing),
        # The check that accelerators get must not give up a step that is right.
        mock.patch.object(fallback, "needs_checking", lambda device: True),
    ):
        yield
    assert len(steps) == STEPS, "the run fell back on eager steps"
    assert not any(x["skipped"].any() for x in steps)
    assert not problems, "\n".join(problems)


def libraries():
    """The kernels that the compiler has built so far."""
    return {*Path(os.environ["FNLAB_CACHE"]).rglob("*.so")}


def differences(expected, state, metrics, leaf_limit, parameter_limit):
    for name in ("loss", "grad_norm"):
        if not torch.allclose(metrics[name], expected.metrics[name], rtol=leaf_limit / 4):
            yield f"{name} is {metrics[name]} instead of {expected.metrics[name]}"
    by_role = defaultdict(dict)
    for name, x in tree.named_leaves({"params": state[0], "opt_state": state[1]}).items():
        by_role[expected.roles[name]][name] = x
    for role, leaves in by_role.items():
        floats = {name: x for name, x in leaves.items() if x.is_floating_point()}
        errors = {name: (x - expected.leaves[name]).norm().item() for name, x in floats.items()}
        changes = {name: expected.changes[name] for name in floats}
        # Adam turns a gradient that is only noise into a full step, so parameters are pooled.
        if role and (role == "params" or "ema" in role):
            yield from too_far(role, norm(errors), parameter_limit * norm(changes))
        else:
            for name, x in floats.items():
                noise = 0.01 * norm(changes) if role else 0.01 * x.norm().item()
                yield from too_far(name, errors[name], leaf_limit * (changes[name] + noise))
        integers = {name: x for name, x in leaves.items() if name not in floats}
        yield from integer_differences(expected, role, integers, leaf_limit)


def integer_differences(expected, role, leaves, limit):
    """Trits and votes are rounded at random, so a few may differ. Counts and keys may not."""
    differing = moved = 0
    for name, x in leaves.items():
        wanted = expected.leaves[name]
        if role:
            slack = 1 if name.endswith("log_scale") or role != "params" else 0
            differing += int(((x.int() - wanted.int()).abs() > slack).sum())
            moved += int((wanted != expected.old_integers[name]).sum())
        elif not name.endswith("flips") and not torch.equal(x, wanted):
            yield f"{name} is {x} instead of {wanted}"
    yield from too_far(f"the integers of {role}", differing, max(0.01, 2 * limit) * moved)


def norm(norms):
    return sum(x**2 for x in norms.values()) ** 0.5


def too_far(name, error, limit):
    if not error <= limit:
        yield f"{name} is off by {error:.3g}, and may be by {limit:.3g}"
